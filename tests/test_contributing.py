"""The worked examples of CONTRIBUTING.md, each applied to a copy of the source."""

import json
import shlex
import sys
from collections import Counter

import pytest

from tests import manual, samples
from tests.samples import CLASSES, EOS, classified, ids_of, tiny_tokenizer, write_jsonl
from tests.verification.conftest import Copy

WIDTH, CUT = 16, 12
RECORDS = classified(40)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return manual.extended_source(tmp_path_factory.mktemp("source"))


@pytest.fixture
def extended(source, shell):
    """Like `shell`, with the extended varprep."""
    return lambda code, **options: shell(f"set -eo pipefail; export PYTHONPATH='{source}'\n{code}", **options)


@pytest.fixture
def python(extended):
    """Runs a program with the extended varprep, and gives the JSON that it prints."""

    def run(code):
        program = f"import json, varprep\nTOKENIZER = {tiny_tokenizer()!r}\n{code}"
        return json.loads(extended(f"{sys.executable} -c {shlex.quote(program)}").stdout)

    return run


def test_the_examples_print_what_the_page_shows(extended, tmp_path):
    manual.copy_samples(tmp_path)
    for block in manual.blocks("CONTRIBUTING.md"):
        if block.language == "sh":
            block.check(extended(f"exec 2>&1\n{block.code}").stdout)
    extended("varprep verify shuffled")
    assert samples.table(tmp_path / "mini").column_names == ["tokens", "targets", "segment_ids"]


def due_row(record):
    ids = ids_of(record["text"])
    ids = ids if len(ids) <= CUT else [*ids[: CUT - 1], EOS]
    padding = WIDTH - len(ids)
    return (*ids, *[EOS] * padding), (*[1] * len(ids), *[0] * padding), CLASSES.index(record["label"])


def counted(rows):
    return Counter((tuple(row["input_ids"]), tuple(row["attention_mask"]), row["labels"]) for row in rows)


def test_a_new_kind_goes_through_every_stage_layout_and_inspection(extended, python, tmp_path):
    write_jsonl(tmp_path / "records.jsonl", RECORDS)
    extended(f"""
        varprep tokenize records.jsonl --shape classified --tokenizer {tiny_tokenizer()} |
          varprep truncate --max-length {CUT} | varprep split --validation 4 | varprep pad --seq-len {WIDTH} |
          varprep repeat-epochs --epochs 2 --batch-size 4 -o rendered
    """)
    found = python("""
varprep.convert("rendered", layout="indexed", output="indexed")
varprep.convert("indexed", layout="linked", output="linked")
varprep.convert("linked", layout="rendered", output="again")
varprep.report("linked", output="report.html")
print(json.dumps({
    layout: {
        "problems": varprep.verify(layout, source="all")["problems"],
        "kind": varprep.stats(layout)["kind"],
        "shown": varprep.show(layout),
        **{
            split: [{name: value.tolist() for name, value in row.items()} for row in varprep.open(layout, split=split)]
            for split in ("train", "validation")
        },
    }
    for layout in ("rendered", "indexed", "linked")
}))
""")
    rendered = found["rendered"]
    assert rendered == found["indexed"] == found["linked"]
    assert samples.shard_bytes(tmp_path / "again") == samples.shard_bytes(tmp_path / "rendered")
    assert (rendered["problems"], rendered["kind"]) == ([], "classified")
    assert f"label {CLASSES[rendered['train'][0]['labels']]}" in rendered["shown"]
    assert rendered["train"] == samples.table(tmp_path / "rendered").to_pylist()
    assert counted(rendered["train"] + 2 * rendered["validation"]) == Counter(map(due_row, 2 * RECORDS))


def test_a_label_is_part_of_its_example(python, tmp_path):
    """`dedup` and `diff` tell labels apart, and `verify` finds a wrong one."""
    relabelled = [RECORDS[0] | {"label": CLASSES[CLASSES.index(RECORDS[0]["label"]) - 1]}, *RECORDS[1:]]
    write_jsonl(tmp_path / "records.jsonl", RECORDS)
    write_jsonl(tmp_path / "relabelled.jsonl", relabelled)
    found = python("""
first, second = (
    varprep.tokenize(f"{name}.jsonl", shape="classified", tokenizer=TOKENIZER, output=name)
    for name in ("records", "relabelled")
)
for name in ("column", "both"):
    varprep.pad(first, seq_len=32, output=name)
print(json.dumps({
    "distinct": varprep.stats(varprep.dedup(varprep.mix([first, second])))["examples"],
    "same": varprep.diff(first, second)["same"],
    "rows": [each["padded"]["rows"] for each in varprep.stats(first)["widths"]],
}))
""")
    assert (found["distinct"], found["same"], set(found["rows"])) == (len(RECORDS) + 1, False, {len(RECORDS)})
    wrong = CLASSES.index(relabelled[0]["label"])
    for name, parts in {"column": {"data": "labels"}, "both": {"data": "labels", "provenance": "label"}}.items():
        for part, column in parts.items():
            UncheckedCopy(tmp_path / name).edit(lambda rows, column=column: rows[0].update({column: wrong}), part=part)
    checks = python("""
results = [varprep.verify(name, source="all") for name in ("column", "both")]
print(json.dumps([[problem["check"] for problem in result["problems"]] for result in results]))
""")
    assert "labels" in checks[0] and "source" in checks[1]


class UncheckedCopy(Copy):
    def reseal(self):
        """This process can't read a manifest of the new kind, so it leaves the card as it is."""
        self.checksum()


def test_what_cannot_take_a_new_kind_refuses_it(python, tmp_path):
    write_jsonl(tmp_path / "records.jsonl", RECORDS)
    write_jsonl(tmp_path / "odd.jsonl", [*RECORDS, {"text": "w1", "label": "mixed"}])
    write_jsonl(tmp_path / "texts.jsonl", samples.texts(5))
    refusals = {
        "varprep.pack(examples, seq_len=32)": "classified texts can't be packed",
        "varprep.pad(examples, seq_len=32, target='trl')": "TRL takes no rows of classified texts. Use --target hf.",
        "varprep.pad(examples, seq_len=32, loss_weights='token')": "Drop --loss-weights",
        "varprep.export(examples, to='megatron', output='out')": "Use --to parquet or mds",
        "varprep.mix([examples, varprep.tokenize('texts.jsonl', tokenizer=TOKENIZER)])": "can't be mixed",
        "read('odd.jsonl')": "line 41: 'label' is 'mixed', not negative, neutral or positive",
        "read('texts.jsonl')": "no column 'label'",
    }
    messages = python(f"""
def read(path):
    return varprep.tokenize(path, shape="classified", tokenizer=TOKENIZER)
examples, messages = read("records.jsonl"), []
for call in {list(refusals)}:
    try:
        messages.append(f"accepted {{eval(call)}}")
    except varprep.VarprepError as error:
        messages.append(str(error))
print(json.dumps(messages))
""")
    for message, part in zip(messages, refusals.values(), strict=True):
        assert part in message
