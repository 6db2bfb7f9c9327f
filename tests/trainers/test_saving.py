"""What a trainer saves is a model that answers and stops. One that couldn't learn the dataset's ids is refused."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model

import varprep
from tests import samples
from tests.trainers import handing, tiny
from varprep.integrations.transformers import check_trainer, trainer_inputs

QUESTION, ANSWER = [{"role": "user", "content": "w1 w2"}], "w7 w8 w9"
CHAT = {"messages": [*QUESTION, {"role": "assistant", "content": ANSWER}]}
LEARNING = {"learning_rate": 0.03, "lr_scheduler_type": "constant", "save_strategy": "steps", "save_steps": 12}
OTHER_STOP = samples.TEMPLATE.replace("</s>", "<system>")
"""As in Gemma's template, a turn ends in a token that is not the EOS."""
EMBEDDINGS = {"modules_to_save": ["embed_tokens", "lm_head"]}


@pytest.fixture(autouse=True)
def _in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_of(records=(CHAT,), template="chatml", steps=24, **options):
    if template not in ("chatml", None):
        Path("template.jinja").write_text(template)
        template = "template.jinja"
    examples = varprep.tokenize(
        list(records) * 2, tokenizer=samples.tiny_tokenizer(), chat_template=template, **options
    )
    rows = varprep.pad(examples, seq_len=32, target="trl")
    return varprep.repeat_epochs(rows, steps=steps, batch_size=2, output="run", overwrite=True).path


def base_model(model_folder, run):
    model = tiny.load(model_folder)
    model.resize_token_embeddings(samples.manifest(run)["tokenizer"]["vocab_size"])
    return model


def reply(folder):
    """All that the model says before its last token, special tokens too."""
    chat = transformers.pipeline("text-generation", str(folder))
    options = {"max_new_tokens": 12, "do_sample": False, "skip_special_tokens": False}
    *words, _stop = chat(QUESTION, **options)[0]["generated_text"][-1]["content"].split()
    return " ".join(words)


@pytest.mark.parametrize("template", ["chatml", OTHER_STOP], ids=["chatml", "another stop token"])
@pytest.mark.parametrize("way", ["Trainer", "SFT", "Trainer with LoRA", "SFT with LoRA", "DPO"])
def test_a_base_model_that_was_taught_one_answer_gives_it_and_stops(model_folder, way, template):
    name, parts, settings = way.split()[0], {}, {}
    pair = {"prompt": QUESTION, "chosen": CHAT["messages"][1:], "rejected": [{"role": "assistant", "content": "w5"}]}
    run = run_of([pair if name == "DPO" else CHAT], template)
    model, adapter = base_model(model_folder, run), LoraConfig(task_type="CAUSAL_LM", **EMBEDDINGS)
    if way == "Trainer with LoRA":
        model = get_peft_model(model, adapter)
    elif way == "SFT with LoRA":
        parts = {"peft_config": adapter}
    elif way == "DPO":
        parts, settings = {"ref_model": base_model(model_folder, run)}, {"loss_type": ["sft"]}
    trainer = handing.build(name, run, model, parts, output_dir="out", **LEARNING, **settings)
    trainer.train()
    trainer.save_model("final")
    trained = transformers.AutoTokenizer.from_pretrained(f"{run}/.tokenizer")
    for folder in ("final", "out/checkpoint-24"):
        assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == trained.chat_template
        assert reply(folder) == ANSWER


def test_an_adapter_with_a_base_of_its_own_resumes_loads_in_peft_and_holds_that_base_once(model_folder):
    run = run_of()

    def build():
        adapter = {"peft_config": LoraConfig(task_type="CAUSAL_LM", **EMBEDDINGS)}
        return handing.build("SFT", run, base_model(model_folder, run), adapter, output_dir="out", **LEARNING)

    losses = handing.train(build())["losses"]
    assert Path("out/checkpoint-12/model.base.safetensors").samefile("out/checkpoint-24/model.base.safetensors")
    resumed = handing.train(build(), resume_from_checkpoint="out/checkpoint-12")["losses"]
    assert resumed == pytest.approx(losses[12:], abs=tiny.TOLERANCE)
    merged = AutoPeftModelForCausalLM.from_pretrained("out/checkpoint-24").merge_and_unload()
    prompt = transformers.AutoTokenizer.from_pretrained("out/checkpoint-24").apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    assert merged.generate(**prompt, max_new_tokens=3)[0, -3:].tolist() == samples.ids_of(ANSWER)[1:-1]


def test_an_adapter_of_an_unchanged_base_is_saved_alone(model_folder):
    adapter = {"peft_config": LoraConfig(task_type="CAUSAL_LM")}
    handing.build("SFT", run_of(template=None), tiny.load(model_folder), adapter).save_model("final")
    assert [path.name for path in Path("final").glob("*.safetensors")] == ["adapter_model.safetensors"]
    assert isinstance(reply("final"), str)


def test_a_reward_models_adapter_gives_its_scores_in_a_pipeline(model_folder):
    run = run_of(samples.long_answers(4, most=1), template=None, steps=2)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(model_folder, num_labels=1)
    trainer = handing.build("Reward", run, model, {"peft_config": LoraConfig(task_type="SEQ_CLS")}, learning_rate=0.03)
    trainer.train()
    trainer.save_model("final")
    expected = trainer.model.eval()(**tiny.tokenizer()("w1 w2 </s>", return_tensors="pt")).logits.item()
    (found,) = transformers.pipeline("text-classification", "final", function_to_apply="none")("w1 w2 </s>")
    assert found["score"] == pytest.approx(expected, abs=tiny.TOLERANCE)


def test_the_saved_template_has_the_arguments_that_the_data_was_rendered_with(model_folder):
    run = run_of(template="{{ opening }} " + samples.TEMPLATE, template_arg={"opening": "w33"})
    handing.build("Trainer", run, tiny.load(model_folder)).save_model("final")
    tokenizer = transformers.AutoTokenizer.from_pretrained("final")
    ids = tokenizer.apply_chat_template(CHAT["messages"])["input_ids"]
    assert ids == varprep.open(run)[0]["input_ids"][: len(ids)].tolist()
    assert tokenizer.apply_chat_template(QUESTION, tokenize=False, opening="w44").startswith("w44 <s>")


def test_the_datasets_own_files_name_its_eos(model_folder):
    examples = varprep.tokenize([CHAT], tokenizer=str(model_folder), chat_template="chatml", output="examples").path
    eos = transformers.AutoTokenizer.from_pretrained(f"{examples}/.tokenizer").eos_token_id
    assert eos == tiny.VOCABULARY + 1
    assert transformers.GenerationConfig.from_pretrained(f"{examples}/.tokenizer").eos_token_id == [eos, samples.EOS]
    assert transformers.AutoConfig.from_pretrained(f"{examples}/.tokenizer").eos_token_id == eos


def test_a_tokenizer_of_the_users_own_is_refused_if_it_lacks_ids(model_folder):
    run, message = run_of(), "would save a tokenizer that lacks"
    with pytest.raises(varprep.VarprepError, match=f"{message}.* Leave processing_class out"):
        handing.build("Trainer", run, base_model(model_folder, run), {"processing_class": tiny.tokenizer()})
    trainer = handing.build("Trainer", run, base_model(model_folder, run))
    trainer.processing_class = tiny.tokenizer()
    for call in (trainer.train, lambda: check_trainer(trainer, run)):
        with pytest.raises(varprep.VarprepError, match=message):
            call()


@pytest.mark.parametrize("name", ["Trainer", "SFT"])
def test_a_tokenizer_of_the_users_own_is_saved_with_the_rows_template(model_folder, name):
    run, own = run_of(template="w33 " + samples.TEMPLATE), tiny.tokenizer()
    own.model_max_length = 77
    trainer = handing.build(name, run, tiny.load(model_folder), {"processing_class": own})
    trainer.save_model("final")
    saved = transformers.AutoTokenizer.from_pretrained("final")
    assert (saved.chat_template, saved.model_max_length) == ("w33 " + samples.TEMPLATE, 77)
    assert own.chat_template == samples.TEMPLATE
    trainer.processing_class = own
    with pytest.raises(varprep.VarprepError, match="without the rows' chat template"):
        check_trainer(trainer, run)


def test_a_tokenizer_that_splits_text_otherwise_is_not_saved_with_the_model(smollm):
    text, own = "Do this:\n\n1. Mix <new>", transformers.AutoTokenizer.from_pretrained(smollm)
    rows = varprep.pad(varprep.tokenize([CHAT] * 2, tokenizer=smollm), seq_len=64)
    run = varprep.repeat_epochs(rows, steps=1, batch_size=2, output="run").path
    trained = transformers.PreTrainedTokenizerFast.from_pretrained(smollm)
    for tokenizer in (own, trained):
        tokenizer.add_tokens(["<new>"])
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(own), **sizes))
    handing.build("Trainer", run, model, {"processing_class": own}).save_model("final")
    saved = transformers.AutoTokenizer.from_pretrained("final")
    assert saved(text).input_ids == trained(text).input_ids != own(text).input_ids


def with_adapter(model, **settings):
    """Its adapter changes the logits before any training."""
    return get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings))


@torch.no_grad()
def assert_loads_as(folder, model):
    ids = torch.tensor([samples.ids_of(ANSWER)])
    loaded = transformers.pipeline("text-generation", folder).model
    torch.testing.assert_close(loaded(ids).logits, model.eval()(ids).logits)


@pytest.mark.parametrize(
    ("template", "options"), [("w33 ", {}), ("{{ opening }} ", {"template_arg": {"opening": "w33"}})]
)
def test_an_adapter_is_served_with_the_rows_template_and_not_its_bases(model_folder, template, options):
    run, folder = run_of(template=template + samples.TEMPLATE, **options), shutil.copytree(model_folder, "base")
    if options:
        Path("base/chat_template.jinja").write_text(template + samples.TEMPLATE)
    handing.build("Trainer", run, with_adapter(tiny.load(folder))).save_model("final")
    served = transformers.pipeline("text-generation", "final").tokenizer
    assert served.apply_chat_template(QUESTION, tokenize=False).startswith("w33 <s>")


@pytest.mark.parametrize(
    ("earlier", "later"),
    [("with a copy", "adapter"), ("whole", "adapter"), ("with a copy", "whole"), ("adapter", "whole")],
)
def test_nothing_of_an_earlier_model_in_the_folder_is_loaded_with_a_later_one(model_folder, earlier, later):
    other = shutil.copytree(model_folder, "other")
    transformers.AutoModelForCausalLM.from_config(tiny.load(other).config).save_pretrained(other)
    for kind, folder in ((earlier, other), (later, model_folder)):
        run = run_of(template=OTHER_STOP if kind == "with a copy" else None)
        model = tiny.load(folder) if kind == "whole" else with_adapter(tiny.load(folder))
        handing.build("Trainer", run, model).save_model("final")
        assert Path("final/model.base.safetensors").exists() == (kind == "with a copy")
        assert_loads_as("final", model)
    assert Path("final/model.safetensors.replaced").exists() == (earlier == "whole")


def test_an_adapter_that_is_saved_into_its_bases_folder_leaves_the_base_there(model_folder):
    model = with_adapter(tiny.load(shutil.copytree(model_folder, "base")))
    handing.build("Trainer", run_of(template=None), model).save_model("base")
    assert_loads_as("base", model)


@pytest.mark.parametrize("output", ["first", "second"])
@pytest.mark.parametrize("template", ["chatml", OTHER_STOP], ids=["chatml", "another stop token"])
def test_an_adapter_that_transformers_has_loaded_trains_on_and_is_saved_whole(model_folder, template, output):
    run = run_of(template=template, steps=1)
    settings = {"modules_to_save": ["embed_tokens", "lm_head"]} if template == "chatml" else {}
    handing.build("Trainer", run, with_adapter(base_model(model_folder, run), **settings)).save_model("first")
    model = tiny.load("first")
    model.set_adapter("default")
    trainer = handing.build("Trainer", run, model, learning_rate=0.03)
    trainer.train()
    trainer.save_model(output)
    assert_loads_as(output, model)
    assert (
        transformers.pipeline("text-generation", output).tokenizer.chat_template
        == trainer.processing_class.chat_template
    )


def test_a_model_whose_tokenizer_means_other_things_by_the_ids_is_refused_unless_that_is_intended(model_folder):
    run, folder = run_of(template=None, steps=1), shutil.copytree(model_folder, "other")
    definition = json.loads(Path("other/tokenizer.json").read_text())
    definition["model"]["vocab"] |= {"w0": 7, "w1": 6}
    Path("other/tokenizer.json").write_text(json.dumps(definition))
    message = "other meanings to 2 ids: 6 is 'w1' there, and 'w0' in the rows.*new_tokenizer=True"
    with pytest.raises(varprep.VarprepError, match=message):
        trainer_inputs(run, tiny.load(folder), handing.arguments())
    trainer = transformers.Trainer(**trainer_inputs(run, tiny.load(folder), handing.arguments(), new_tokenizer=True))
    check_trainer(trainer, run)
    by_hand = handing.by_hand(run, tiny.load(folder))
    with pytest.raises(varprep.VarprepError, match=message):
        check_trainer(by_hand, run)
    check_trainer(by_hand, run, new_tokenizer=True)
    trainer.save_model("final")
    trainer_inputs(run, tiny.load("final"), handing.arguments())


def test_a_model_with_no_tokenizer_beside_it_is_judged_by_its_eos(model_folder, caplog):
    tiny.load(model_folder).save_pretrained("bare")
    config = transformers.GPT2Config(vocab_size=tiny.VOCABULARY, n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained("bare gpt2")
    run = run_of(template=None, steps=1)
    for folder in ("bare", "bare gpt2"):
        assert handing.train(handing.build("Trainer", run, tiny.load(folder)))["steps"] == 1
        assert f"{folder} has no tokenizer" in caplog.text
    config.eos_token_id = 200
    transformers.GPT2LMHeadModel(config).save_pretrained("foreign")
    with pytest.raises(varprep.VarprepError, match=r"ends a text with the id 200.*new_tokenizer=True"):
        trainer_inputs(run, tiny.load("foreign"), handing.arguments())
    trainer_inputs(run, tiny.load("foreign"), handing.arguments(), new_tokenizer=True)


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize("frozen", [{}, {"modules_to_save": ["lm_head"]}])
def test_new_tokens_on_frozen_embeddings_are_refused_with_a_setting_that_works(model_folder, is_tied, frozen):
    run, folder = run_of(), shutil.copytree(model_folder, "base")
    config = transformers.AutoConfig.from_pretrained(folder, tie_word_embeddings=is_tied, initializer_range=0.1)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)

    def build(**settings):
        adapter = {"peft_config": LoraConfig(task_type="CAUSAL_LM", **settings)}
        return handing.build("SFT", run, base_model(folder, run), adapter, output_dir="out", **LEARNING)

    with pytest.raises(varprep.VarprepError, match="never learn the dataset's 2 new tokens") as refusal:
        build(**frozen)
    if not frozen:
        build(**eval(f"dict({re.search(r'set (.*)[.]', str(refusal.value))[1].replace(' and ', ', ')})")).train()
        assert reply("out/checkpoint-24") == ANSWER
