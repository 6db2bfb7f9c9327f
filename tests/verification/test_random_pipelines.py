"""Whatever the stages write verifies clean, against its inputs too. So this also checks the stages."""

import random
import tempfile
from pathlib import Path
from unittest import mock

from hypothesis import assume, given, note, settings
from hypothesis import strategies as st

import varprep
from tests import samples
from varprep.model import contents
from varprep.options.stages import TARGET_NAMES

OVERFLOWS = {
    "text": ["split", "truncate", "truncate-left", "drop"],
    "supervised": ["truncate", "window", "window", "truncate-prompt", "turns", "truncate-left", "drop"],
    "preference": ["window", "truncate-prompt", "truncate", "truncate-left", "drop"],
}


def labelled(count, most, seed):
    rng = random.Random(seed)
    examples = [[rng.randrange(1, 300) for _ in range(rng.randint(2, most + 2))] for _ in range(count)]
    shares = rng.choices([0, 0.5], k=count)
    return [
        {"input_ids": ids, "labels": [-100 if rng.random() < share else token for token in ids]}
        for ids, share in zip(examples, shares, strict=True)
    ]


def completions(count, most, seed):
    return [{key: record[key] for key in ("prompt", "completion")} for record in samples.unpaired(count, most, seed)]


FAMILIES = [
    ("text", [samples.texts]),
    ("text", [samples.texts]),
    ("supervised", [samples.chats, completions, labelled]),
    ("supervised", [samples.chats, labelled, samples.texts]),
    ("preference", [samples.pairs, samples.long_answers]),
    ("preference", [samples.unpaired, samples.long_completions]),
]


class Pipeline:
    """Random stages with random options. A stage that refuses its input is left out."""

    def __init__(self, rng, folder):
        self.rng, self.folder, self.made = rng, folder, 0
        self.family, self.makers = rng.choice(FAMILIES)

    def path(self, suffix=""):
        self.made += 1
        return self.folder / f"{self.made}{suffix}"

    def records(self, make):
        rng = self.rng
        records = make(rng.randint(1, 40), rng.choice([2, 6, 30]), rng.randrange(1000))
        records += rng.choices(records, k=rng.choice([0, 3]))
        path = samples.write_jsonl(self.path(".jsonl"), records)
        if rng.random() < 0.2:
            path.write_text(path.read_text() + "{broken\n\n")
        return path

    def stage(self, name, given, **options):
        if self.rng.random() < 0.3:
            options |= {"output": self.path(), "shard_size": self.rng.choice([500, 10**6])}
        try:
            made = getattr(varprep, name)(given, workers=1, quiet=True, **options)
        except varprep.VarprepError:
            assume(name not in ("tokenize", "mix"))
            return given
        note(f"{name} {options}")
        return made

    def overflow(self):
        return self.rng.choice([None, *OVERFLOWS[self.family]])

    def examples(self, depth=0):
        rng = self.rng
        if depth < 2 and rng.random() < 0.35:
            parts = [self.examples(depth + 1) for _ in range(2)]
            by, tokens = rng.choice(["tokens", "trained-tokens", "examples"]), rng.choice([None, 150, 1500])
            weights = {"weights": [1, rng.choice([1, 3])], "by": by, "tokens": tokens} if rng.random() < 0.8 else {}
            dataset = self.stage("mix", parts, **weights)
        else:
            make = rng.choice(self.makers)
            dataset = self.stage(
                "tokenize",
                [self.records(make) for _ in range(rng.randint(1, 2))],
                tokenizer=samples.tiny_tokenizer(),
                on_bad_record="skip",
                validation_input=[self.records(make)] if rng.random() < 0.2 else [],
                limit=rng.choice([None, None, 20]),
                keep=["level"] if make is samples.texts else [],
                train_on=rng.choice(["assistant", "last", "all"]) if make is samples.chats else None,
            )
        for name in rng.choices(["truncate", "truncate", "sort", "split"], k=rng.randint(0, 3 - depth)):
            options = {
                "truncate": {"max_length": rng.randint(2, 30), "overflow": self.overflow()},
                "sort": {"by": rng.choice(["length", "level"]), "descending": rng.random() < 0.5},
                "split": {"validation": rng.choice([1, 0.2])},
            }
            dataset = self.stage(name, dataset, **options[name])
        return dataset

    def rows(self, examples):
        rng, dataset = self.rng, examples
        for _ in range(5):
            target, width = rng.choice(TARGET_NAMES), rng.choice([2, 3, 5, 8, 8, 16, 24, 64])
            shape = {"seq_len": width, "overflow": self.overflow(), "target": target}
            if self.family != "text" and rng.random() < 0.25:
                shape |= {"target": "hf", "strategy": rng.choice([None, None, "ordered"])}
                dataset = self.stage("pack", examples, **shape, share_prefixes=True)
            elif self.family == "preference" or rng.random() < 0.3:
                dataset = self.stage("pad", examples, **shape)
            else:
                packing = rng.choice([{}, {"max_per_row": 2}, {"strategy": "ordered"}, {"strategy": "concat"}])
                dataset = self.stage("pack", examples, **shape, **packing)
            if dataset is not examples:
                break
        return dataset

    def run(self, rows):
        rng = self.rng
        return self.stage(
            "repeat_epochs",
            rows,
            **rng.choice([{"epochs": e} for e in (0.5, 1, 2.5, 3)] + [{"steps": rng.randint(1, 60)}, {"tokens": 900}]),
            batch_size=rng.randint(1, 3),
            world_size=rng.randint(1, 2),
            grad_accum=rng.randint(1, 2),
            order=rng.choice([None, "keep", "shuffle"]),
            remainder=rng.choice([None, None, "repeat", "drop"]),
            buckets=rng.choice([[], [], [8]]),
            balance_steps=rng.choice([0, 1, 4]),
        )

    def dataset(self):
        dataset, stages = self.examples(), self.rng.choice([0, 1, 2, 3, 4])
        if stages:
            dataset = self.rows(dataset)
        for _ in range(stages - 1):
            dataset = self.run(dataset)
        storage = {"shard_size": self.rng.choice([2000, 10**6]), "compression": self.rng.choice(["none", "zstd"])}
        with mock.patch.object(contents, "BATCH_TOKENS", self.rng.choice([100, contents.BATCH_TOKENS])):
            try:
                return dataset.save(self.path(), workers=1, quiet=True, **storage)
            except varprep.VarprepError as error:  # a blend is drawn only now
                assume("has nothing left that counts" not in str(error))
                raise


@settings(max_examples=70)
@given(seed=st.integers(0, 2**32))
def test_a_random_pipeline_verifies_against_its_inputs(seed):
    with tempfile.TemporaryDirectory() as folder:
        rng = random.Random(seed)
        dataset = Pipeline(rng, Path(folder)).dataset()
        result = varprep.verify(dataset, source=rng.choice(["sample", "all", "all"]), workers=1)
    assert result["problems"] == []
    assert result["ok"]
