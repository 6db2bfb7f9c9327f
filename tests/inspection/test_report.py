import re
from html.parser import HTMLParser

import pytest

import varprep
from tests.samples import IGNORE, chats, pairs, texts, tiny_tokenizer, unpaired, write_jsonl

LIMIT = 2_000_000
ALWAYS = {"ledger", "lengths", "samples", "stages"}
ROWS = {*ALWAYS, "rows", "fill", "settings"}


class Page(HTMLParser):
    """Each element with its attributes, and the text that a reader sees."""

    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)
        self.sections = {attributes["id"] for tag, attributes in self.elements if tag == "section"}
        assert not re.search(r"nan|inf", " ".join(attributes.get("d", "") for _, attributes in self.elements))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def outlines(self, style):
        return [a["d"] for tag, a in self.elements if tag == "path" and a["class"] == style]


def tokenized(path, records, tokenizer=None, **options):
    return varprep.tokenize(write_jsonl(path, records), tokenizer=tokenizer or tiny_tokenizer(), **options)


def numbers(outline):
    return [float(number) for number in re.findall(r"[\d.]+", outline)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    home = tmp_path_factory.mktemp("run")
    sources = [tokenized(home / "web.jsonl", texts(900)), tokenized(home / "chat.jsonl", chats(200))]
    rows = varprep.pack(varprep.split(varprep.mix(sources, weights=[3, 1]), validation=9), seq_len=64)
    return varprep.repeat_epochs(rows, epochs=2, world_size=4, output=home / "run").path


def test_the_report_of_a_run_has_every_part_and_the_figures_of_stats(run):
    page, figures = Page(varprep.report(run)), varprep.stats(run)
    assert page.sections == {*ROWS, "balance", "mixture", "sources", "splits", "validation"}
    for key in ("steps", "rows", "tokens", "trained_tokens", "padding"):
        assert f"{figures[key]:,}" in page.text
    assert "\n".join(figures["trainer_settings"]) in page.text
    assert re.search(r"web.jsonl line \d+", page.text) and re.search(r"chat.jsonl line \d+", page.text)


def test_the_mixture_is_drawn_at_its_shares(run):
    page = Page(varprep.report(run))
    whole, first = (numbers(page.outlines(f"s{index} area")[0])[1::2] for index in (1, 0))
    top, bottom, edge = min(whole), max(first), first[: len(first) // 2]
    assert (bottom - sum(edge) / len(edge)) / (bottom - top) == pytest.approx(0.75, abs=0.03)


def test_a_row_is_drawn_to_scale(tmp_path):
    ids = list(range(6, 36))
    rows = varprep.pad(
        tokenized(tmp_path / "t.jsonl", [{"input_ids": ids, "labels": [IGNORE] * 10 + ids[10:]}]), seq_len=40
    )
    page = Page(varprep.report(rows))
    piece, trained, padding = (numbers(page.outlines(style)[-1]) for style in ("s0 faint", "s0", "padding"))
    places = [40 * (x - piece[0]) / (padding[2] - piece[0]) for x in (trained[0], trained[2], padding[0])]
    assert places == pytest.approx([10, 30, 30], abs=0.1)


@pytest.mark.parametrize("make", [texts, chats, pairs, unpaired])
@pytest.mark.parametrize("count", [1, 30])
def test_every_kind_of_dataset_has_a_report(tmp_path, make, count):
    examples = tokenized(tmp_path / "data.jsonl", make(count))
    assert Page(varprep.report(examples)).sections == {*ALWAYS, "widths"}
    rows = varprep.pad(examples, seq_len=64)
    assert Page(varprep.report(rows)).sections == ROWS
    assert Page(varprep.report(varprep.repeat_epochs(rows, steps=3, buckets=[16, 32]))).sections == ROWS


def test_the_page_asks_for_nothing_else(run):
    html = varprep.report(run)
    page = Page(html)
    assert not {"script", "link", "img", "iframe", "object", "a"} & {tag for tag, _ in page.elements}
    assert not re.search(r"url\(|@import|src=|href=", html)


def test_text_from_the_data_stays_text(tmp_path, gpt2):
    attack = "</pre></title><script>alert(1)</script><img src=x onerror=alert(2)> &lt; {{ 7 * 7 }} <!--"
    name = "\"'><img src=x onerror=alert(3)>"
    records = [{"prompt": attack, "completion": " \x00\u202e", name: attack}]
    source = tokenized(tmp_path / f"{name}.jsonl", records, gpt2, keep=name)
    mixed = varprep.mix([source, source], output=tmp_path / name)
    for dataset in (mixed, varprep.pack(mixed, seq_len=64)):
        page = Page(varprep.report(dataset))
        assert not [tag for tag, attributes in page.elements if tag in ("script", "img") or "onerror" in attributes]
        assert attack in page.text and f"{name}.jsonl line 1" in page.text
        assert r"⟨\x00⟩⟨\u202e⟩" in page.text


def test_very_wide_rows_of_very_many_pieces_stay_under_the_limit(tmp_path):
    examples = tokenized(tmp_path / "t.jsonl", [{"input_ids": [6, 7, 8]}] * 500)
    rows = varprep.pack(varprep.mix([examples], weights=[1], tokens=32 * 2**15), seq_len=2**15)
    assert len(varprep.report(rows).encode()) < LIMIT / 4


def test_long_text_of_nothing_but_marks_and_masks_stays_under_the_limit(tmp_path, gpt2):
    escape, ids = 215, 40_000
    records = [
        {"input_ids": [escape] * ids, "labels": [escape if n // size % 2 else IGNORE for n in range(ids)]}
        for size in (1700, 58, 7000)
    ]
    html = varprep.report(varprep.pack(tokenized(tmp_path / "t.jsonl", records * 4, gpt2), seq_len=3 * ids))
    assert r"⟨\x1b⟩" in html
    assert len(html.encode()) < LIMIT / 2


def test_very_many_steps_and_sources_stay_under_the_limit(tmp_path):
    records = [record | {"origin": f"{'<' * 200}{number % 1200}"} for number, record in enumerate(texts(6000))]
    rows = varprep.pad(tokenized(tmp_path / "t.jsonl", records, source_column="origin"), seq_len=48)
    html = varprep.report(varprep.repeat_epochs(rows, steps=50_000, world_size=2))
    assert "of 1,200 sources" in html
    assert len(html.encode()) < LIMIT / 4


def test_the_command_writes_a_file_or_standard_output(tmp_path, shell):
    tokenized(tmp_path / "t.jsonl", texts(9), output=tmp_path / "examples")
    (tmp_path / "report.html").write_text("an earlier report")
    assert "wrote report.html" in shell("varprep report examples -o report.html").stderr
    assert (tmp_path / "report.html").read_text("utf-8") == varprep.report(tmp_path / "examples")
    assert Page(shell("varprep pack examples --seq-len 64 | varprep report").stdout).sections == ROWS


def test_a_report_replaces_no_other_kind_of_file(run, tmp_path):
    data = write_jsonl(tmp_path / "t.jsonl", texts(1))
    before = data.read_bytes()
    with pytest.raises(varprep.UsageError, match="replaces only"):
        varprep.report(run, output=data)
    assert data.read_bytes() == before
