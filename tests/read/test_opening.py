import bz2
import gzip
import io
import lzma
import random
import tarfile
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from varprep.errors import UsageError, VarprepError
from varprep.options.reading import ReadOptions

CODECS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.mark.parametrize("suffix", CODECS)
def test_every_member_of_a_compressed_file_is_read(read, suffix):
    texts = [random.Random(0).randbytes(100_000).hex(), "a" * 2_500_000, "b"]
    text = "".join(f'{{"text": "{text}"}}\n' for text in texts).encode()
    content = b"".join(map(CODECS[suffix], [text[:5], b"", text[5:-9], text[-9:]]))
    got = read(f"a.JSONL.{suffix.upper()}", content)
    assert (got.texts, sum(block.size for block in got.blocks)) == (texts, len(content))
    assert read("misnamed.jsonl", content).texts == texts


@pytest.mark.parametrize("suffix", CODECS)
def test_a_compressed_file_cut_within_a_member_is_an_error(read, suffix):
    member = CODECS[suffix](b'{"text": "a"}\n')
    for length in set(range(2 * len(member))) - {len(member)}:
        with pytest.raises(VarprepError, match=rf"a\.jsonl\.{suffix}: .*cut off"):
            read(f"a.jsonl.{suffix}", (member * 2)[:length])


@pytest.mark.parametrize("suffix", CODECS)
def test_a_damaged_later_member_is_not_taken_for_the_end(read, suffix):
    member = CODECS[suffix](b"a\n")
    with pytest.raises(VarprepError, match="damaged"):
        read(f"a.txt.{suffix}", member + b"?" + member[1:])


@pytest.mark.parametrize("suffix", CODECS)
def test_a_decompression_bomb_meets_the_record_limit_in_little_memory(read, suffix):
    content = CODECS[suffix](b'{"text": "a"}\n{"text": "') + CODECS[suffix](b"a" * 2_000_000) * 5000
    tracemalloc.start()
    try:
        with pytest.raises(VarprepError, match=r"line 2: a record exceeds 1,000,000 bytes.*--max-record-size"):
            read(f"a.jsonl.{suffix}", content, max_record_size="1MB")
        assert tracemalloc.get_traced_memory()[1] < 50_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("block", [8, 64, None])
@pytest.mark.parametrize(
    ("name", "frame", "options"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": "%s"}\n{"text": "c"}', {}),
        ("a.json", '[\n{"text": "a"},\n{"text":\n"%s"}, {"text": "c"}]', {}),
        ("a.csv", 'text\na\n"bbbb\n%s"\nc\n', {}),
        ("a.txt", "a\n\nbbbb%s\nc\n", {}),
        ("a.txt", "a\n\nbbbb\n%s\n\nc\n", {"text_unit": "paragraph"}),
    ],
)
def test_the_record_limit_holds_in_every_text_format(read, name, frame, options, block):
    content = frame % ("b" * 97)
    with pytest.raises(VarprepError, match="line 3: a record exceeds 100 bytes"):
        read(name, content, block, max_record_size=100, **options)
    assert len(read(name, content, block, max_record_size=120, **options).values) == 3


def test_the_record_limit_holds_in_tables(read):
    sink = io.BytesIO()
    pq.write_table(pa.table({"text": ["a", "b" * 2000, "c"]}), sink)
    with pytest.raises(VarprepError, match="row 2: a record exceeds 1,000 bytes"):
        read("a.parquet", sink.getvalue(), max_record_size=1000)


def tar():
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    return sink.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        ("a.txt", b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        ("a.xlsx", b"PK\x03\x04...", "as a workbook"),
        ("a.csv", b"PK\x03\x04...", "--format excel"),
        ("a.tar.gz", tar(), "Unpack it"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "doesn't tell its format"),
        ("a.txt", b"\x7fELF\x02\x01\x01\0", "not text"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_data_is_refused_by_name(read, name, content, message):
    with pytest.raises(VarprepError, match=f"{name}: .*{message}"):
        read(name, content)


@pytest.mark.parametrize("option", [{"encoding": "klingon"}, {"encoding": "zlib"}, {"csv_separator": ";;"}])
def test_a_wrong_option_is_a_wrong_call(option):
    with pytest.raises(UsageError):
        ReadOptions(**option)
