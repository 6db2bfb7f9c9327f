"""Reads the preference subset of nvidia/HelpSteer3.

varprep tokenize train.jsonl --map sample_configs/helpsteer3.py:pair --tokenizer MODEL -o pairs
"""


def pair(record):
    """`overall_preference` runs from -3, where the first response is much better, to 3. A tie is left out."""
    preference = int(record["overall_preference"])
    if preference == 0:
        return None
    chosen, rejected = ("response1", "response2") if preference < 0 else ("response2", "response1")
    return {"prompt": record["context"], "chosen": record[chosen], "rejected": record[rejected]}
