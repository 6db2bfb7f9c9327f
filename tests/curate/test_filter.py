import pytest

import varprep
from tests.samples import chats, ids_of, texts, tiny_tokenizer, write_jsonl
from varprep.base import large


def test_it_keeps_what_the_condition_allows(tokenized, curated, monkeypatch):
    monkeypatch.setattr(large, "CHUNK", 64)
    records = texts(300)
    result = curated(varprep.filter, tokenized(records, keep="level"), where="level >= 3 and length > 20")
    wanted = [n for n, r in enumerate(records, 1) if r["level"] >= 3 and len(ids_of(r["text"])) > 20]
    assert result.lines == wanted
    assert sorted(wanted + [entry["line"] for entry in result.rejects]) == list(range(1, 301))
    assert result.dropped == {"filtered out": 300 - len(wanted)}


def test_it_knows_sources_files_lines_and_trained_tokens(tokenized, curated):
    mixed = varprep.mix([tokenized(texts(20)), tokenized(chats(20))])
    where = "source like '%data-1.jsonl' and file = source and line in (3, 17) and trained < length - 1"
    assert curated(varprep.filter, mixed, where=where).lines == [3, 17]


def test_a_missing_value_removes_its_example_with_a_warning(tokenized, curated, caplog):
    records = [{"text": "w1", "source": name} for name in ("web", None, "code", "web")]
    assert curated(varprep.filter, tokenized(records, keep="source"), where="source <> 'code'").lines == [1, 4]
    assert "removed 1 example for which --where is null" in caplog.text


@pytest.mark.parametrize(
    ("where", "said"),
    [
        ("score > 3", "no column score. The columns are level, tag, length, trained, source, file, line.*--keep score"),
        ("length >", "syntax error"),
        ("", "one SQL condition"),
        ("length > 1; select 1", "one SQL condition"),
        ("length", "not true or false"),
        ("length > avg(length)", "aggregates"),
        ("row_number() over () < 5", "window"),
        ("random() < 0.5", "random could keep other examples each time"),
        ('"random"() < 0.5', "each time"),
        ("main.RANDOM/**/() < 0.5 -- half", "each time"),
        ("list_filter([1], lambda x: random() < 0.5) = [1]", "each time"),
        ("line in (select * from range(9) using sample 3)", "a sample could"),
        ("line in (select * from range(9) tablesample 50%)", "a sample could"),
        ("(select * from query('select ran' || 'dom()')) < 0.5", "query could"),
        ("year(current_date) > level", "each time"),
        ("hour(localtime) > level", "each time"),
        ("second(get_current_timestamp()) > level", "each time"),
        ("age(date '2020-01-01') > to_days(level::int)", "each time"),
        ("tag > 3", "try_cast"),
        ("tag = 3", "Could not convert"),
        ("line in (select 1 from read_csv('{file}'))", "can't read files"),
        ("length < 0", "would remove all 5 examples of train"),
    ],
)
def test_a_bad_condition_gets_one_line(tokenized, tmp_path, where, said):
    examples = tokenized([record | {"tag": "x"} for record in texts(5)], keep=["level", "tag"])
    with pytest.raises(varprep.VarprepError, match=said) as raised:
        varprep.filter(examples, where=where.format(file=tmp_path / "data-0.jsonl"), output=tmp_path / "out")
    assert "\n" not in str(raised.value) and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "where",
    [
        "line < 3 /* not random() */ and tag <> 'now()'",
        "line < pi() - 1 and year(date '2020-01-01' + level::int) > 0",
        "line in (select * from range(3)) and nullif(tag, 'it''s') = 'x'",
        "age(date '2020-01-03', date '2020-01-01') >= to_days(line::int) and localtime = 1",
    ],
)
def test_a_condition_that_only_looks_random_is_allowed(tokenized, curated, where):
    examples = tokenized([r | {"tag": "x", "localtime": 1} for r in texts(5)], keep=["level", "tag", "localtime"])
    assert curated(varprep.filter, examples, where=where).lines == [1, 2]


def test_validation_is_filtered_too_and_never_emptied(tokenized, curated):
    examples = tokenized(texts(9), validation=texts(4, seed=1))
    assert curated(varprep.filter, examples, where="line > 2").validation == [3, 4]
    with pytest.raises(varprep.VarprepError, match="or split = 'validation'"):
        varprep.filter(examples, where="line > 4")
    assert curated(varprep.filter, examples, where="line > 4 or split = 'validation'").validation == [1, 2, 3, 4]


@pytest.mark.parametrize("rejects", ["a.jsonl", "examples/r.jsonl", "out/r.jsonl", ".", "-"])
def test_rejects_replace_no_input(shell, tmp_path, rejects):
    before = write_jsonl(tmp_path / "a.jsonl", texts(5)).read_bytes()
    varprep.tokenize(tmp_path / "a.jsonl", tokenizer=tiny_tokenizer(), output=tmp_path / "examples")
    assert (
        "--rejects" in shell(f"varprep filter examples --where 'line > 1' --rejects {rejects} -o out", status=2).stderr
    )
    assert (tmp_path / "a.jsonl").read_bytes() == before
