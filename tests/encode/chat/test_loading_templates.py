import json
import pickle
import subprocess
import sys

import pytest

from varprep.encode.chat import has_template
from varprep.errors import RecordError, VarprepError


def config(entry):
    return {"tokenizer_config.json": json.dumps({"chat_template": entry}).encode()}


def test_a_template_file_comes_before_the_config(load, chatml, chat):
    files = config("config" + chatml)
    assert load(files).render(chat("q", "a")).text.startswith("config")
    files["chat_template.jinja"] = f"file{chatml}".encode()
    assert load(files).render(chat("q", "a")).text.startswith("file")


def test_a_chat_with_tools_gets_the_tool_use_template(load, chatml, chat):
    named = {"default": "plain" + chatml, "tool_use": "{{ tools|length }} tools" + chatml, "rag": "{% broken"}
    listed = config([{"name": name, "template": source} for name, source in named.items()])
    files = {f"additional_chat_templates/{name}.jinja": named[name].encode() for name in ("tool_use", "rag")}
    for template in load(listed), load(files | {"chat_template.jinja": named["default"].encode()}):
        assert template.render(chat("q", "a")).text.startswith("plain")
        assert template.render(chat("q", "a"), [{}, {}]).text.startswith("2 tools")


def test_asking_for_a_template_does_not_import_jinja():
    assert not has_template({})
    assert not has_template(config(None))
    script = "import sys, varprep.encode.chat as t; assert t.has_template({'chat_template.jinja': b'x'})"
    subprocess.run([sys.executable, "-c", script + "; assert 'jinja2' not in sys.modules"], check=True)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ({}, "has no chat template"),
        (config([{"name": "rag", "template": ""}]), "rag but no default"),
        (config(3), "can't read chat_template"),
        ({"chat_template.jinja": b"\xff"}, "not UTF-8"),
        ("\n{% for %}", "error on line 2"),
        ("{% include 'other' %}", "not supported"),
        ("{{ messages|random }}", "random"),
        ("{{ raise_exception('Set a\npersona.') }}", "Set a persona. Give it what it needs with --template-arg"),
        ("Hello", "leaves turns"),
        ("{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}", "not a token"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "no stop token"),
        (
            "{% for m in messages %}{{ m.role }}: {{ m.content }}<|end|>{% endfor %}"
            "{{ 'AI:' if add_generation_prompt }}",
            "generation prompt is 'AI:'",
        ),
    ],
)
def test_an_unusable_template_gets_one_line_with_the_cause_and_the_flag(load, source, cause):
    with pytest.raises(VarprepError) as caught:
        load(source)
    message = str(caught.value)
    assert message.startswith("model")
    assert cause in message
    assert "--chat-template" in message
    assert "\n" not in message


def test_a_stop_marker_that_is_not_a_token_is_refused(load, chatml):
    with pytest.raises(VarprepError, match=r"'<\|end\|>', which is not a token"):
        load(chatml, eos="</s>", added=["</s>", "<|go|>"])


def test_a_stop_token_that_is_not_eos_gets_a_warning(load, chatml):
    assert load(chatml).warnings == []
    template = load(chatml, eos="</s>")
    assert template.stop == "<|end|>"
    assert "<|end|>, which is not the EOS token (</s>)" in template.warnings[0]


def test_a_chat_that_the_template_rejects_is_a_bad_record(load, chatml, chat):
    template = load("{{ raise_exception('No system role') if messages[0].role == 'system' }}" + chatml)
    with pytest.raises(RecordError, match="rejects this chat: No system role"):
        template.render(chat({"role": "system", "content": "s"}, "a"))


def test_a_records_arguments_override_the_runs_for_that_record_only(load, chatml, chat):
    template = load("{{ mood }}" + chatml, mood="calm")
    assert template.render(chat("q", "a"), arguments={"mood": "wild"}).text.startswith("wild")
    assert template.render(chat("q", "a")).text.startswith("calm")


def test_the_date_is_pinned_and_survives_pickling(load, chatml, chat, monkeypatch):
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "1000000000")
    template = load("{{ strftime_now('%d %b %Y') }}" + chatml)
    monkeypatch.delenv("SOURCE_DATE_EPOCH")
    assert template.date == "2001-09-09"
    rendered = pickle.loads(pickle.dumps(template)).render(chat("q", "a"))
    assert rendered == template.render(chat("q", "a"))
    assert rendered.text.startswith("09 Sep 2001")


def test_the_digest_follows_the_source_the_arguments_and_a_date_that_is_used(load, chatml, monkeypatch):
    def digests():
        dated = "{{ strftime_now('%Y') }}" + chatml
        return {load(chatml).digest, load(chatml, mood="calm").digest, load(dated).digest}

    today = digests()
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "0")
    assert (len(today), len(today & digests())) == (3, 2)
