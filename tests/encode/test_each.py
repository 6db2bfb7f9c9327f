"""`--train-on each`. tests/trainers/test_templates.py compares it with transformers on real templates."""

import json

import pytest

import varprep
from tests.samples import IGNORE, chats, provenance, shard_bytes, table, tiny_tokenizer, write_jsonl
from varprep.encode.tokenizer.loading import load_tokenizer
from varprep.options.encoding import EncodeOptions

TURNS = "{% for m in messages %}<{{ m.role }}> CONTENT </s> {% endfor %}"
PROMPT = "{% if add_generation_prompt %}<assistant> OPENING{% endif %}"
LAST_THOUGHT = "{% if loop.last and m.reasoning_content %}{{ m.reasoning_content }} {% endif %}{{ m.content }}"
NO_THOUGHT = "{{ m.content.split('</think>')[-1] | trim }}"


def template(tmp_path, content=LAST_THOUGHT, opening=""):
    path = tmp_path / "template.jinja"
    path.write_text(TURNS.replace("CONTENT", content) + PROMPT.replace("OPENING", opening))
    return path


def chat(*rounds):
    """Each round is a question, the reasoning or None, and the answer."""
    asked = [({"content": q}, {"content": a, "reasoning_content": r}) for q, r, a in rounds]
    return {
        "messages": [{"role": role} | m for two in asked for role, m in zip(("user", "assistant"), two, strict=True)]
    }


def tokenized(tmp_path, records, **options):
    """Each example's tokens, with a star before the trained ones."""
    options = {"tokenizer": tiny_tokenizer(), "output": tmp_path / "out"} | options
    varprep.tokenize(records, **options)
    words = load_tokenizer(EncodeOptions(tokenizer=tmp_path / "out/.tokenizer")).engine.vocabulary
    return [
        " ".join("*" * (label != IGNORE) + words[i] for i, label in zip(row["input_ids"], row["labels"], strict=True))
        for row in table(tmp_path / "out").to_pylist()
    ]


def test_only_an_answer_that_the_template_rewrites_gets_an_example_of_its_own(tmp_path, caplog):
    record = chat(("w1", None, "w2"), ("w3", "w4", "w5"), ("w6", "w7", "w8"))
    assert tokenized(tmp_path, [record], chat_template=template(tmp_path)) == [
        "<user> w1 </s> <assistant> *w2 *</s> <user> w3 </s> <assistant> *w4 *w5 *</s>",
        "<user> w1 </s> <assistant> w2 </s> <user> w3 </s> <assistant> w5 </s> "
        "<user> w6 </s> <assistant> *w7 *w8 *</s>",
    ]
    assert "reasoning" not in caplog.text


def test_one_example_for_the_chat_is_refused_if_it_loses_trained_reasoning(tmp_path):
    record = chat(("w1", "w2", "w3"), ("w4", "w5", "w6"))
    with pytest.raises(varprep.VarprepError, match=r"reasoning of message 2\. Pass --train-on each"):
        tokenized(tmp_path, [record], chat_template=template(tmp_path), train_on="assistant")
    assert len(tokenized(tmp_path, [record], chat_template=template(tmp_path), train_on="last")) == 1


def test_the_summary_says_what_repeated_prompts_cost(tmp_path, caplog):
    with caplog.at_level("INFO", "varprep"):
        tokenized(tmp_path, [chat(("w1", "w2", "w3"), ("w4", "w5", "w6"))], chat_template=template(tmp_path))
    assert "repeated prompts take 4 tokens (20.0%)" in caplog.text


SWITCHED = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{{ '<think></think>\n' if enable_thinking is false }}{% endif %}"
).replace("</think>{% endif", "</think>\n{% endif")


def test_the_thinking_switch_follows_each_answer_unless_it_is_set(encode):
    records = [chat(("a", None, "one"), ("b", "hm", "two"))]
    result = encode(records, template=SWITCHED)
    assert result.all_trained() == ["one<|im_end|>", "<think>hm</think>\ntwo<|im_end|>"]
    assert result.text(0).endswith("assistant\n<think></think>\none<|im_end|>")
    on = encode(records, template=SWITCHED, template_arg=["enable_thinking=true"])
    assert on.trained(0) == ["<think></think>\none<|im_end|>"]
    for off in (
        encode(records, template=SWITCHED, template_arg=["enable_thinking=false"]),
        encode([records[0] | {"enable_thinking": False}], template=SWITCHED),
    ):
        assert off.reasons == {0: "answer can't follow its prompt"}


def test_both_sides_of_a_pair_have_one_switch(encode):
    plain = {"prompt": [{"role": "user", "content": "a"}], "chosen": "one", "rejected": "two"}
    result = encode([plain, plain | {"chosen": "<think>hm</think>one"}], template=SWITCHED)
    assert result.sides(0)[1:] == ["one<|im_end|>", "two<|im_end|>"]
    assert result.sides(1)[1:] == ["<think>hm</think>\none<|im_end|>", "<think></think>\ntwo<|im_end|>"]


@pytest.mark.parametrize("source", [None, LAST_THOUGHT])
def test_a_long_chat_is_rendered_once_if_nothing_is_rewritten(tmp_path, monkeypatch, source):
    from varprep.encode.chat.renderer import Renderer

    rendered, variables_for = [], Renderer._variables_for
    monkeypatch.setattr(
        Renderer, "_variables_for", lambda *given: rendered.append(len(given[1])) or variables_for(*given)
    )
    record = chat(*(("w1", None, f"w{turn % 300}") for turn in range(1000)))
    assert len(tokenized(tmp_path, [record], chat_template=source and template(tmp_path, source))) == 1
    assert [count for count in rendered if count > 20] == [2000]


def test_a_template_that_forgets_only_in_long_chats_loses_no_answer(tmp_path):
    forgetful = template(tmp_path, "{{ m.content if loop.revindex <= 20 }}")
    examples = tokenized(
        tmp_path, [chat(*((f"w{200 + n}", None, f"w{100 + n}") for n in range(15)))], chat_template=forgetful
    )
    assert [word for word in " ".join(examples).split() if word.startswith("*w")] == [f"*w{100 + n}" for n in range(15)]


def test_a_template_that_rewrites_nothing_gives_the_usual_examples(tmp_path):
    usual = tokenized(tmp_path, chats(30), train_on="assistant")
    assert tokenized(tmp_path, chats(30), overwrite=True) == usual


def test_an_answer_of_weight_0_gets_no_example(tmp_path):
    record = chat(("w1", "w2", "w3"), ("w4", "w5", "w6"))
    record["messages"][3]["weight"] = 0
    assert tokenized(tmp_path, [record], chat_template=template(tmp_path)) == [
        "<user> w1 </s> <assistant> *w2 *w3 *</s>"
    ]


def test_a_thought_that_the_template_always_cuts_follows_the_prompt_that_opens_it(tmp_path, caplog):
    options = {"chat_template": template(tmp_path, NO_THOUGHT, "<think> "), "add_tokens": "<think>,</think>"}
    records = [chat(("w1", None, "<think> w2 </think> w3")), chat(("w1", "w2", "w3")), chat(("w1", None, "w3"))]
    assert tokenized(tmp_path, records, on_bad_record="skip", **options) == 2 * [
        "<user> w1 </s> <assistant> <think> *w2 *</think> *w3 *</s>"
    ]
    assert "always opens a thought" in caplog.text


def reasoned(count):
    return [chat(*((f"w{n}", "w1", f"w{turn}") for turn in range(1 + n % 3))) | {"score": n} for n in range(count)]


def test_a_chats_examples_stay_on_one_side_even_if_all_chats_share_a_line(tmp_path, shell):
    (tmp_path / "a.json").write_text(json.dumps(reasoned(30)))
    tokenize = f"varprep tokenize a.json --tokenizer {tiny_tokenizer()} --chat-template {template(tmp_path)}"
    done = shell(
        f"{tokenize} --keep score -o examples && varprep sort examples"
        " | varprep split --validation 0.3 -o out && varprep verify out --source all --max-dropped 0"
    )
    assert "30 records into 60 examples" in done.stderr
    train, validation = (table(tmp_path / "out", name)["score"].to_pylist() for name in ("train", "validation"))
    assert len(validation) == 18 and not {*train} & {*validation}
    shell(f"{tokenize} --keep score | varprep sort | varprep split --validation 0.3 -o piped")
    assert shard_bytes(tmp_path / "piped") == shard_bytes(tmp_path / "out")


def test_chats_stay_whole_in_a_blend_and_a_run_verifies(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", reasoned(30))
    each = varprep.tokenize(source, tokenizer=tiny_tokenizer(), chat_template=template(tmp_path))
    plain = varprep.tokenize(write_jsonl(tmp_path / "b.jsonl", chats(30)), tokenizer=tiny_tokenizer())
    rows = varprep.pack(varprep.split(varprep.mix([plain, each]), validation=25), seq_len=128)
    run = varprep.repeat_epochs(rows, epochs=2, batch_size=2, output=tmp_path / "run")
    sides = [provenance(tmp_path / "run", name).to_pylist() for name in ("train", "validation")]
    assert not set.intersection(*({(piece["file"], piece["line"]) for piece in side} for side in sides))
    assert varprep.verify(run, source="all")["ok"]


def test_chats_that_all_share_an_example_cannot_be_split(tmp_path):
    records = [chat(("w1", "w2", "w3"), (f"w{n}", "w4", "w5")) for n in range(9)]
    each = varprep.tokenize(records, tokenizer=tiny_tokenizer(), chat_template=template(tmp_path))
    with pytest.raises(varprep.VarprepError, match="--validation-input"):
        varprep.split(each, validation=4, by="example")
