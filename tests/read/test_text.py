import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from varprep.errors import VarprepError

lines = st.lists(st.text("ab \té\u2028\x85", max_size=5), max_size=12)
ends = st.sampled_from(["\n", "\r\n"])
blocks = st.sampled_from([1, 5, None])


@given(lines, ends, blocks)
def test_each_line_that_is_not_blank_is_a_document_untrimmed(read, written, end, block):
    got = read("a.txt", end.join(written), block)
    expected = [(number, line) for number, line in enumerate(written, 1) if line.strip(" \t")]
    assert list(zip(got.lines, got.texts, strict=True)) == expected


@given(lines, ends, blocks)
def test_blank_lines_part_paragraphs(read, written, end, block):
    got, text = read("a.txt", end.join(written), block, text_unit="paragraph"), "\n".join(written)
    found = re.finditer(r"(?m)^.*[^ \t\n].*(\n.*[^ \t\n].*)*", text)
    assert list(zip(got.lines, got.texts, strict=True)) == [(text.count("\n", 0, m.start()) + 1, m[0]) for m in found]


def test_a_file_is_one_document_whatever_it_holds(read):
    assert read("a.py", '\ufeff{"a": 1}\r\n\r\n  x\r\n', text_unit="file").texts == ['{"a": 1}\n\n  x\n']
    assert read("a.py", "", text_unit="file").texts == [""]
    assert read("a.py", b"caf\xe9", text_unit="file").bad == [(1, "not UTF-8")]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_unicode_encodings_need_no_flag(read, encoding):
    assert read("a.txt", "a café\r\nand 😀 too\r\n".encode(encoding)).texts == ["a café", "and 😀 too"]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_with_no_mark_is_refused_until_it_is_named(read, encoding):
    with pytest.raises(VarprepError, match=f"no byte-order mark.*--encoding {encoding}"):
        read("a.txt", "a café\n".encode(encoding))
    with pytest.raises(VarprepError, match="no byte-order mark"):
        read("a.txt", "Привет мир".encode(encoding))
    assert read("a.txt", "a café\n".encode(encoding), encoding=encoding).texts == ["a café"]


def test_lines_may_end_in_a_carriage_return_alone(read):
    assert read("a.txt", "a\rb\r\rc").lines == [1, 2, 4]
    assert read("a.txt", "a b\rc d\re f\n").texts == read("a.txt", "a b\nc d\re f\r\n").texts == ["a b", "c d", "e f"]


def test_another_encoding_is_refused_until_it_is_named(read):
    content = "plain\ncafé\nthé\nété\n".encode("cp1252")
    assert read("a.txt", content).bad == [(line, "not UTF-8") for line in (2, 3, 4)]
    assert read("a.txt", content, encoding="cp1252").texts == ["plain", "café", "thé", "été"]
    with pytest.raises(VarprepError, match="line 2: this is not ascii text"):
        read("a.txt", content, encoding="ascii")


def test_one_undecodable_line_is_a_bad_record(read):
    got = read("a.txt", "é\n".encode() + b"\xe9\nb\n")
    assert (got.texts, got.bad) == (["é", "b"], [(2, "not UTF-8")])
    assert "--encoding" in got.messages[0]


@pytest.mark.parametrize(("content", "format"), [('{"text": "a"}\n', "json"), ("id\ttext\n1\ta\n", "csv")])
def test_records_named_as_text_need_the_format_said(read, content, format):
    with pytest.raises(VarprepError, match=f"--format {format} or --format text"):
        read("a.txt", content)
    assert read("a.txt", content, format=format).texts == ["a"]
    assert read("a.txt", content, format="text").texts == content.splitlines()


@pytest.mark.parametrize("content", ["[1] A note\n", "Well, yes\nNo, never\n", "{curly} prose\n", "Question, answer\n"])
def test_prose_is_not_taken_for_records(read, content):
    assert read("a.txt", content).texts == content.splitlines()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("crawl.warc.wet", "WARC/1.0\nWARC-Type: conversion\n\nA text.\n"),
        ("a.yaml", "- text: a\n"),
        ("part", '{"text": "a"}'),
    ],
)
def test_no_format_is_guessed_from_text(read, name, content):
    with pytest.raises(VarprepError, match=f"{name}: its name doesn't tell its format.*--format"):
        read(name, content)
    assert read(name, content, text_unit="file").texts == [content]
