import json
import shutil
import subprocess
import sys

import pytest
import tokenizers

import varprep
from tests.samples import table, tiny_tokenizer, write_jsonl
from varprep.encode.tokenizer.loading import Tokenizer, load_tokenizer
from varprep.errors import UsageError, VarprepError
from varprep.options.encoding import EncodeOptions


def load(name, **options):
    return load_tokenizer(EncodeOptions(tokenizer=name, **options))


@pytest.fixture
def folder(tokenizer_named, tmp_path):
    for name, content in tokenizer_named("first").files.items():
        (tmp_path / name).write_bytes(content)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "facts"),
    [
        ("gpt2", (50257, 50256, 50256, 50256, 1024, "decoder")),
        ("smol", (49152, 1, 2, 2, 8192, "decoder")),
        ("roberta", (50265, 0, 2, 1, 512, "encoder")),
        ("xlm", (250002, 0, 2, 1, 512, "encoder")),
        ("bert", (30522, 101, 102, 0, 512, "encoder")),
        ("t5", (32100, None, 1, 0, 512, "encoder-decoder")),
    ],
)
def test_facts_are_found_wherever_a_model_keeps_them(tokenizer_named, name, facts):
    keys = ("vocab_size", "bos_id", "eos_id", "pad_id", "model_max_length", "architecture")
    assert tuple(tokenizer_named(name).facts[key] for key in keys) == facts


def test_the_digest_follows_the_vocabulary_and_not_the_files_layout(tokenizer_named):
    tokenizer = tokenizer_named("first")
    definition = json.loads(tokenizer.files["tokenizer.json"])

    def digest():
        files = tokenizer.files | {"tokenizer.json": json.dumps(definition, indent=1).encode()}
        return Tokenizer.from_files(files, "other").facts["digest"]

    assert digest() == tokenizer.facts["digest"]
    vocab = definition["model"]["vocab"]
    vocab["x"], vocab["y"] = vocab["y"], vocab["x"]
    assert digest() != tokenizer.facts["digest"]


def test_a_folder_and_its_file_give_the_same_tokenizer(folder):
    assert load(folder).files == load(folder / "tokenizer.json").files


def test_the_files_remember_the_chosen_tokens_and_template(folder, tmp_path_factory):
    lender = tmp_path_factory.mktemp("lender")
    templates = [{"name": "default", "template": "one"}, {"name": "tool_use", "template": "two"}]
    (lender / "tokenizer_config.json").write_text(json.dumps({"chat_template": templates}))
    tokenizer = load(folder, eos_token="<|im_end|>", pad_token="<unk>", chat_template=lender)
    again = Tokenizer.from_files(tokenizer.files)
    assert (again.facts["eos_id"], again.facts["pad_id"]) == (4, 0)
    assert again.files["chat_template.jinja"] == b"one"
    assert again.files["additional_chat_templates/tool_use.jinja"] == b"two"


def test_a_missing_or_unknown_eos_names_the_flag(folder):
    with pytest.raises(UsageError, match="--eos-token '<end>' is not a token"):
        load(folder, eos_token="<end>")
    (folder / "tokenizer_config.json").unlink()
    with pytest.raises(UsageError, match=r"Pass --eos-token.*</s>"):
        load(folder)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("tokenizer.json", b"{}", "can't load it"),
        ("tokenizer.json", b"\xff\x00", "can't load it"),
        ("tokenizer.json", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("tokenizer_config.json", b"{", "not valid JSON"),
    ],
)
def test_a_broken_file_gets_one_line(folder, file, content, cause):
    (folder / file).write_bytes(content)
    with pytest.raises(VarprepError, match=cause) as raised:
        load(folder)
    assert "\n" not in str(raised.value)


def test_a_wrong_path_is_not_looked_up_on_the_hub(tmp_path):
    with pytest.raises(VarprepError, match="no such file or folder"):
        load(tmp_path / "absent")
    with pytest.raises(VarprepError, match=r"found no tokenizer\.json"):
        load(tmp_path)


def test_fetching_imports_nothing_heavy(folder):
    program = "import sys, varprep.encode.tokenizer.finding as f; "
    program += f"f.find_tokenizer({str(folder)!r}); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"numpy", "pyarrow", "tokenizers", "huggingface_hub"} & set(loaded)


def test_a_token_that_only_the_config_lists_gets_its_id(tmp_path):
    folder = shutil.copytree(tiny_tokenizer(), tmp_path / "tokenizer")
    size = load_tokenizer(EncodeOptions(tokenizer=folder)).facts["vocab_size"]
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["added_tokens_decoder"] = {str(size): {"content": "<new>", "special": True}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    assert load_tokenizer(EncodeOptions(tokenizer=folder)).engine.encode_one("<new>") == [size]


def test_a_setting_that_cannot_be_applied_is_an_error(tmp_path):
    folder = shutil.copytree(tiny_tokenizer(), tmp_path / "tokenizer")
    (folder / "tokenizer_config.json").write_text('{"fast_tokenizer_files": ["tokenizer.4.0.0.json"]}')
    with pytest.raises(VarprepError, match="sets fast_tokenizer_files"):
        load_tokenizer(EncodeOptions(tokenizer=folder))


def test_chatml_and_added_tokens_are_kept_with_the_dataset(tmp_path, gpt2, shell):
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<think>So.</think>"}]
    write_jsonl(tmp_path / "a.jsonl", [{"messages": chat}])
    flags = f"--tokenizer {gpt2} --chat-template chatml --add-tokens '<think>,</think>'"
    assert "model.resize_token_embeddings(50261)" in shell(f"varprep tokenize a.jsonl {flags} -o out").stderr
    (row,) = table(tmp_path / "out").to_pylist()
    assert [label for label in row["labels"] if label >= 0] == [50259, 2396, 13, 50260, 50258]
    shell("varprep tokenize a.jsonl --tokenizer out/.tokenizer -o again && varprep verify out --source all")
    assert table(tmp_path / "again").to_pylist() == [row]


def test_a_tokenizer_object_gives_the_ids_of_its_file(tmp_path, gpt2):
    theirs = tokenizers.Tokenizer.from_file(f"{gpt2}/tokenizer.json")
    varprep.tokenize([{"text": "Hello world"}], tokenizer=theirs, eos_token="<|endoftext|>", output=tmp_path / "out")
    assert table(tmp_path / "out")["input_ids"].to_pylist() == [[15496, 995, 50256]]


def test_the_flag_of_other_tools_for_a_model_leads_to_ours(shell):
    assert "--tokenizer" in shell("varprep tokenize a.jsonl --model gpt2", status=2).stderr


def with_model(tmp_path, **config):
    folder = shutil.copytree(tiny_tokenizer(), tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(config))
    return write_jsonl(tmp_path / "a.jsonl", [{"text": "w1 w2"}] * 3)


def test_pack_but_not_pad_warns_of_linear_attention(tmp_path, shell):
    with_model(tmp_path, text_config={"layer_types": ["linear_attention", "full_attention"]})
    stage = "varprep tokenize a.jsonl --tokenizer model | varprep {0} --seq-len 16 -q -o {0}"
    assert "`varprep pad --seq-len 16`" in shell(stage.format("pack")).stderr
    assert "warning" not in shell(stage.format("pad")).stderr


@pytest.mark.parametrize("config", [{"is_encoder_decoder": True}, {"model_type": "bert"}])
def test_no_trainer_settings_are_printed_for_a_model_that_is_no_decoder(tmp_path, shell, config):
    with_model(tmp_path, **config)
    said = shell("varprep tokenize a.jsonl --tokenizer model | varprep pad --seq-len 16 -o out").stderr
    assert "for a decoder-only one" in said and "Trainer" not in said


@pytest.mark.parametrize("key", ["bos_id", "eos_id", "pad_id"])
def test_verify_fails_a_manifest_with_another_special_id(tmp_path, key):
    varprep.tokenize([{"text": "w1"}], tokenizer=tiny_tokenizer(), output=tmp_path / "out")
    written = json.loads((tmp_path / "out/varprep.json").read_text())
    written["tokenizer"][key] = 9
    (tmp_path / "out/varprep.json").write_text(json.dumps(written))
    result = varprep.verify(tmp_path / "out")
    assert not result["ok"] and f"{key} is 9" in str(result)


def test_an_older_vocabulary_needs_its_folder_and_a_config(tmp_path):
    (tmp_path / "vocab.json").write_text('{"a": 0}')
    with pytest.raises(VarprepError, match="Pass its folder"):
        load(tmp_path / "vocab.json")
    with pytest.raises(VarprepError, match="says how to read its vocabulary"):
        load(tmp_path)
