"""Preference data holds the template's whole text, and trains only the assistant's tokens of it."""

from pathlib import Path

import numpy as np
import pytest

import varprep
from tests import samples
from tests.samples import BOS, IGNORE

USER, ASSISTANT, TRAILING = 4, 5, 305
UNMASKED = Path(__file__).parents[1] / "released" / "fixtures" / "unmasked"
"""What 0.2 made of `long_answers(4)` and `long_completions(4)`."""


def written(prompt, answer):
    """The ids and the labels of a side, with a template that writes one more word after each stop token."""
    ids, labels = [BOS], [IGNORE]
    for turn in [*prompt, *answer]:
        said, is_trained = samples.ids_of(turn["content"])[1:], turn["role"] == "assistant"
        ids += [ASSISTANT if is_trained else USER, *said, TRAILING]
        labels += [IGNORE, *(said if is_trained else [IGNORE] * len(said)), IGNORE]
    return ids, labels


def tokenized(records, home):
    (home / "template.jinja").write_text(samples.TEMPLATE.replace("</s>", "</s> w299 "))
    path = samples.write_jsonl(home / "records.jsonl", records)
    return varprep.tokenize(path, tokenizer=samples.tiny_tokenizer(), chat_template=str(home / "template.jinja"))


def side_of(row, name, length):
    """The ids and the labels of one side, from the columns of any target."""
    if "prompt_ids" in row:
        ids = np.append(row["prompt_ids"], row[f"{name}_ids"])
        mask = np.append(np.zeros_like(row["prompt_ids"]), row[f"{name}_mask"])
        return ids.tolist(), np.where(mask, ids, IGNORE).tolist()
    prefix = "" if name == "completion" else f"{name}_"
    assert (row[f"{prefix}labels"][length:] == IGNORE).all()
    return row[f"{prefix}input_ids"][:length].tolist(), row[f"{prefix}labels"][:length].tolist()


@pytest.mark.parametrize("layout", ["rendered", "indexed"])
@pytest.mark.parametrize(
    ("make", "target"),
    [(samples.long_answers, target) for target in ("hf", "trl", "llama-factory", "torchtune")]
    + [(samples.long_completions, target) for target in ("hf", "trl", "llama-factory")],
)
def test_every_target_trains_the_assistants_tokens_and_no_others(tmp_path, make, target, layout):
    records = make(9)
    rows = varprep.pad(tokenized(records, tmp_path), seq_len=64, target=target, layout=layout, output=tmp_path / "rows")
    for record, row in zip(records, varprep.open(rows), strict=True):
        for name in record.keys() - {"prompt", "label"}:
            ids, labels = written(record["prompt"], record[name])
            assert side_of(row, name, len(ids)) == (ids, labels)
    assert varprep.verify(rows, source="all")["problems"] == []


def test_packed_pairs_have_the_same_labels(tmp_path):
    records = samples.long_answers(9)
    rows = varprep.pack(tokenized(records, tmp_path), seq_len=1024, strategy="ordered", output=tmp_path / "rows")
    sides = [written(pair["prompt"], pair[name]) for pair in records for name in ("chosen", "rejected")]
    labels = [label for _, own in sides for label in own]
    assert varprep.open(rows)[0]["labels"].tolist() == labels + [IGNORE] * (1024 - len(labels))


def test_a_pair_is_dropped_when_a_cut_leaves_one_side_nothing_to_train(tmp_path):
    def chat(*texts):
        return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]

    late = {"chosen": chat("w1", "w2"), "rejected": chat("w1", "w3", "w5 " * 30, "w6")}
    late["rejected"][1]["weight"] = 0
    records = [late, {"chosen": chat("w1", "w2"), "rejected": chat("w1", "w3")}]
    rows = varprep.pad(tokenized(records, tmp_path), seq_len=20, overflow="truncate", output=tmp_path / "rows")
    assert len(varprep.open(rows)) == 1
    assert list(samples.manifest(rows)["splits"]["train"]["ledger"]["dropped"]) == ["no trained token"]


@pytest.mark.parametrize("name", ["pairs", "indexed", "kto"])
def test_what_a_release_stored_without_a_mask_trains_all_of_each_answer(tmp_path, name):
    assert varprep.verify(UNMASKED / name)["problems"] == []
    if name == "kto":
        again = varprep.repeat_epochs(UNMASKED / name, epochs=1, batch_size=2, order="keep", output=tmp_path / "again")
    else:
        again = varprep.pad(UNMASKED / name, seq_len=64, output=tmp_path / "again")
    for old, new in zip(varprep.open(UNMASKED / name), varprep.open(again), strict=True):
        for side in ["completion"] if name == "kto" else ["chosen", "rejected"]:
            prompt, answer = old["prompt_ids"].tolist(), old[f"{side}_ids"].tolist()
            assert side_of(new, side, len(prompt + answer)) == (prompt + answer, [IGNORE] * len(prompt) + answer)
    assert varprep.verify(again)["problems"] == []
