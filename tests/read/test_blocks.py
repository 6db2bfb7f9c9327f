import gzip
import io
import json
import os
import pickle
import subprocess
import sys
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from varprep.errors import UsageError, VarprepError
from varprep.options.reading import ReadOptions
from varprep.read import find_inputs, first_records

LINES = b"".join(b'{"text": "record %d"}\n' % number for number in range(40_000))


def source_of(path, **options):
    (source,) = find_inputs([str(path)], ReadOptions(**options)).train
    return source


@pytest.mark.parametrize("count", range(7))
def test_a_limit_counts_good_and_bad_records_in_their_order(read, count):
    items = [{"n": 0}, 1, 2, {"n": 3}, 4]
    (whole,) = read("a.json", json.dumps(items)).blocks
    block, held = first_records(whole, count)
    loaded = pickle.loads(pickle.dumps(block)).load()
    records = loaded.parse()
    assert records.values == [item for item in items[:count] if isinstance(item, dict)]
    assert held == len(records.values) + len(records.bad) == min(count, 5)
    assert (loaded.digest == whole.load().digest) == (count >= 5)


def test_a_digest_follows_what_is_parsed_and_not_the_path(read):
    def digest(name, content, **options):
        loaded = read(name, content, **options).blocks[-1].load()
        return loaded.digest, loaded.parsing

    assert digest("a.jsonl", '{"a": 1}\n') == digest("b.jsonl.gz", gzip.compress(b'{"a": 1}\n'))
    different = [
        digest("a.jsonl", '{"a": 1}\n'),
        digest("a.jsonl", '{"a": 2}\n'),
        digest("a.jsonl", '{"a": 1}\n', format="text"),
        digest("a.jsonl", '{"a": 1}\n', format="text", text_unit="file"),
        digest("a.csv", "a,b\n1,2\n", block=1),
        digest("a.csv", "b,a\n1,2\n", block=1),
    ]
    assert len(set(different)) == len(different)


def test_a_plain_file_is_cut_into_small_references(tmp_path, read_sources):
    (tmp_path / "a.jsonl").write_bytes(LINES)
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(LINES, 1))
    plain, packed = (pickle.loads(pickle.dumps(source_of(path))) for path in sorted(tmp_path.iterdir()))
    assert (plain.splittable, packed.splittable, plain.unit, plain.size) == (True, False, "line", len(LINES))
    sizes = [len(pickle.dumps(block)) for block in plain.blocks()]
    assert len(sizes) > 2 and max(sizes) < 1000
    assert read_sources([plain]).values == read_sources([packed]).values == list(map(json.loads, LINES.splitlines()))


def test_a_file_that_shrinks_while_it_is_read_is_an_error(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(LINES)
    source = source_of(tmp_path / "a.jsonl")
    digest, blocks = source.digest(), list(source.blocks())
    (tmp_path / "a.jsonl").write_bytes(LINES[:-1])
    assert source.digest() != digest
    with pytest.raises(VarprepError, match="changed while it was read"):
        blocks[-1].load()


def parquet():
    sink = io.BytesIO()
    pq.write_table(pa.table({"text": ["a"]}), sink)
    return sink.getvalue()


@pytest.mark.parametrize(
    "content",
    [b'{"text": "a"}', b'[{"text": "a"}]', gzip.compress(b'{"text": "a"}'), parquet()],
    ids=["lines", "array", "gzip", "parquet"],
)
def test_standard_input_is_known_by_its_content_and_read_once(content, monkeypatch, read_sources):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    source = source_of("-")
    assert (source.is_stream, source.splittable, source.path) == (True, False, None)
    assert source.unit == ("row" if content.startswith(b"PAR1") else "line")
    assert read_sources([source]).texts == ["a"]
    with pytest.raises(UsageError, match="only once"):
        source.blocks()


@pytest.mark.parametrize(("content", "format"), [(b"id,text\n1,a\n", "csv"), (b"a\n", "text")])
def test_other_text_on_standard_input_needs_its_format(content, format, monkeypatch, read_sources):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    with pytest.raises(VarprepError, match=r"standard input: it is not JSON.*--format json, csv or text"):
        read_sources([source_of("-")])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
    assert read_sources([source_of("-", format=format)]).texts == ["a"]


def test_a_named_pipe_is_a_stream(tmp_path, read_sources):
    os.mkfifo(tmp_path / "pipe")
    source = source_of(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[LINES], daemon=True).start()
    assert source.is_stream and len(read_sources([source]).values) == 40_000


def test_finding_and_digesting_files_imports_nothing_heavy(tmp_path):
    (tmp_path / "a.jsonl").write_bytes(LINES)
    (tmp_path / "b.parquet").write_bytes(parquet())
    script = (
        "import sys; from varprep.read import find_inputs; from varprep.options.reading import ReadOptions\n"
        "print(len([source.digest() for source in find_inputs(sys.argv[1:], ReadOptions()).train]))\n"
        "print({'numpy', 'pyarrow', 'fsspec', 'datasets', 'yaml'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).split() == ["2", "set()"]
