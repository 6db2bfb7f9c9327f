"""The section `columns`: what `--loss-weights` and `--source-ids` add to the time that an indexed run takes."""

from measure import times_header

CORPORA = {"text": ("mixed-100mb.jsonl", "gpt2"), "chats": ("chats.jsonl", "smollm")}
RUN = "varprep repeat-epochs --epochs 3 --batch-size 2 --world-size 8 --layout indexed -o out"


def columns(bench):
    """It starts from examples, since tokenizing takes so long that it would hide the cost."""
    times_header()
    for name, (corpus, tokenizer) in CORPORA.items():
        bench.once(f"varprep tokenize {corpus} --tokenizer {tokenizer} --layout indexed --overwrite -o examples")
        plain, carrying = f"{name}: indexed run", f"{name}: with weights and source ids"
        pack = "varprep pack examples --seq-len 2048"
        bench.time({plain: f"{pack} | {RUN}", carrying: f"{pack} --loss-weights example --source-ids | {RUN}"}, 5)
        bench.ratio(carrying, plain, most=1.2)
