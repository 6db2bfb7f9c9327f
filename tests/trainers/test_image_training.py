"""Rows with images give the loss and the gradients of their examples one by one. The model's processor makes those."""

import copy
import json
import pickle
import sys

import datasets
import pytest
import torch
import transformers
import trl
from peft import LoraConfig

import varprep
from tests.samples import IGNORE
from tests.scale.test_s3 import bucket, front, server  # noqa: F401
from tests.trainers import handing, processes, vision_families
from tests.trainers.test_sharded import FSDP, deepspeed
from tests.trainers.tiny import LEAK, TOLERANCE
from varprep.encode.images import processor as loading
from varprep.integrations.images.positions import ImagePositions
from varprep.integrations.torch import collate, collate_flat, loader
from varprep.integrations.trainer import input_formats
from varprep.integrations.transformers import check_trainer, trainer_inputs

QUIET = {"quiet": True, "workers": 1}
COUNTS = [1, 0, 2, 1, 0, 0, 1, 0]
MOSTLY_TEXT = [0, 0, 0, 1, 0, 0, 0, 0]
WIDTH = 256
REJECTED = {"role": "assistant", "content": [{"type": "text", "text": "no square"}]}


class Family:
    """A saved model, and datasets for it."""

    def __init__(self, name, home):
        self.home, self.folder = home, vision_families.save(name, home / "model")
        self.processor = vision_families.load_processor(self.folder)
        self.records = vision_families.chats(home, COUNTS)

    def model(self, **options):
        return vision_families.load_model(self.folder, **options)

    def tokenize(self, records=None, **options):
        return varprep.tokenize(records or self.records, tokenizer=self.folder, **QUIET, **options)

    def one_step(self, stage, examples=None, *, batch_size=2, world_size=1, width=WIDTH, **options):
        """A run whose only step holds every example once."""
        rows = getattr(varprep, stage)(examples or self.tokenize(), seq_len=width, overflow="error", **options, **QUIET)
        accumulation = -(-len(varprep.open(rows)) // (batch_size * world_size))
        layout = {"batch_size": batch_size, "world_size": world_size, "grad_accum": accumulation}
        run = varprep.repeat_epochs(rows, epochs=1, **layout, **QUIET)
        assert varprep.open(run).steps == 1
        return run

    def log_probability(self, model, record, labels):
        inputs = vision_families.processed(self.processor, record)
        labels = torch.as_tensor(labels)
        assert torch.equal(inputs["input_ids"][0, : len(labels)][labels != IGNORE], labels[labels != IGNORE])
        logits = model(**inputs).logits[0, : len(labels) - 1].double()
        return -torch.nn.functional.cross_entropy(logits, labels[1:], reduction="sum")

    def one_by_one(self, records=None):
        """Only the labels are varprep's."""
        model, labels = self.model(), [example["labels"] for example in varprep.open(self.tokenize(records))]
        total = sum(self.log_probability(model, *each) for each in zip(records or self.records, labels, strict=True))
        return handing.with_gradients(-total / sum(int((each != IGNORE).sum()) for each in labels), model)


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    class Families(dict):
        def __missing__(self, name):
            return self.setdefault(name, Family(name, tmp_path_factory.mktemp(name)))

    return Families()


@pytest.fixture
def qwen(families):
    return families["qwen2_5_vl"]


def assert_same_step(found, expected):
    assert found[0] == pytest.approx(expected[0], abs=TOLERANCE)
    assert (found[1] - expected[1]).abs().max() < TOLERANCE


@pytest.mark.parametrize(("stage", "trainer"), [("pack", "SFT"), ("pad", "Trainer")])
@pytest.mark.parametrize("name", vision_families.ALL)
def test_a_step_has_the_loss_and_the_gradients_of_its_examples_one_by_one(families, name, stage, trainer):
    family = families[name]
    run = family.one_step(stage, target="trl" if trainer == "SFT" else "hf")
    assert stage == "pad" or len(varprep.open(run)) < len(COUNTS)
    built = handing.build(trainer, run, family.model(), **handing.PLAIN_DESCENT)
    assert_same_step(handing.descend(built), family.one_by_one())


def test_so_it_has_where_the_processor_counts_an_image_otherwise_beside_another(tmp_path):
    """LLaVA-OneVision cuts an image into tiles only if its example has no other."""
    family = Family("llava_next", tmp_path)
    for path in family.folder.glob("*processor_config.json"):
        settings = json.loads(path.read_text().replace("LlavaNext", "LlavaOnevision"))
        settings |= {"size": {"height": 16, "width": 16}, "num_image_tokens": 4}
        path.write_text(json.dumps(settings | {"vision_feature_select_strategy": "full"}))
    config = family.model().config.to_dict() | {"vision_feature_select_strategy": "full"}
    config["vision_config"] |= {"model_type": "siglip_vision_model", "vision_use_head": False}
    del config["model_type"]
    config = transformers.LlavaOnevisionConfig(**config)
    transformers.LlavaOnevisionForConditionalGeneration(config).save_pretrained(family.folder)
    family.processor = vision_families.load_processor(family.folder)
    family.records = vision_families.chats(tmp_path, [1, 0, 1, 1])
    trainer = handing.build("Trainer", family.one_step("pack"), family.model(), **handing.PLAIN_DESCENT)
    assert_same_step(handing.descend(trainer), family.one_by_one())


def as_pairs(records):
    return [
        {"prompt": each["messages"][:-1], "chosen": each["messages"][-1:], "rejected": [REJECTED]}
        | {"images": each["images"]}
        for each in records
    ]


def other_weights(model):
    torch.manual_seed(1)
    other = copy.deepcopy(model)
    with torch.no_grad():
        for weight in other.parameters():
            weight += 0.02 * torch.randn_like(weight)
    return other


def dpo_one_by_one(family, pairs):
    model, margins = family.model(), []
    reference = other_weights(model)
    for pair, example in zip(pairs, varprep.open(family.tokenize(pairs)), strict=True):
        ratios = []
        for side in ("chosen", "rejected"):
            answer = torch.tensor(example[f"multimodal_{side}_ids"]).where(
                torch.tensor(example[f"{side}_mask"]) != 0, IGNORE
            )
            labels = [IGNORE] * len(example["multimodal_prompt_ids"]) + answer.tolist()
            record = {"messages": pair["prompt"] + pair[side], "images": pair["images"]}
            own, theirs = (family.log_probability(scorer, record, labels) for scorer in (model, reference))
            ratios.append(own - theirs.detach())
        margins.append(ratios[0] - ratios[1])
    return handing.with_gradients(-torch.nn.functional.logsigmoid(0.1 * torch.stack(margins)).mean(), model)


@pytest.mark.parametrize("stage", ["pack", "pad"])
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_pairs_have_the_loss_and_the_gradients_of_dpo_one_by_one(families, name, stage):
    family = families[name]
    pairs, model = as_pairs(family.records), family.model()
    run = family.one_step(stage, family.tokenize(pairs), target="trl", width=2 * WIDTH)
    trainer = handing.build("DPO", run, model, {"ref_model": other_weights(model)}, **handing.PLAIN_DESCENT)
    assert_same_step(handing.descend(trainer), dpo_one_by_one(family, pairs))


@pytest.mark.parametrize("stage", ["pack", "pad"])
def test_dummy_images_leave_dpos_step_as_it_was(qwen, stage, monkeypatch):
    fit = input_formats.ModelCollator.fit
    monkeypatch.setattr(input_formats.ModelCollator, "fit", lambda *given: fit(*given, ranks=2))
    pairs, model = as_pairs(vision_families.chats(qwen.home, MOSTLY_TEXT, seed=1)), qwen.model()
    run = qwen.one_step(stage, qwen.tokenize(pairs), target="trl", batch_size=1)
    trainer = handing.build("DPO", run, model, {"ref_model": other_weights(model)}, **handing.PLAIN_DESCENT)
    assert all("pixel_values" in batch for batch in trainer.get_train_dataloader())
    assert_same_step(handing.descend(trainer), dpo_one_by_one(qwen, pairs))


def loop_step(batches, model):
    (step,) = batches.steps()
    return handing.with_gradients(sum(step.loss(model, batch) for batch in step.batches), model)


@pytest.mark.parametrize("stage", ["pack", "pad"])
def test_the_loaders_workers_make_the_pixels(qwen, stage):
    model = qwen.model()
    batches = loader(qwen.one_step(stage).save(qwen.home / stage), model=model, num_workers=1)
    assert_same_step(loop_step(batches, model), qwen.one_by_one())


@pytest.mark.parametrize("layout", ["rendered", "indexed"])
def test_pixels_are_made_of_images_in_a_bucket(qwen, layout, bucket):  # noqa: F811
    url, model, expected = f"{bucket.url}/run", qwen.model(), qwen.one_by_one()
    qwen.one_step("pack").save(url, layout=layout, **QUIET)
    assert_same_step(loop_step(loader(url, model=model, num_workers=1), model), expected)
    built = handing.build("Trainer", url, qwen.model(), dataloader_num_workers=1, **handing.PLAIN_DESCENT)
    assert_same_step(handing.descend(built), expected)


def test_a_spawned_worker_gets_the_collator_without_the_models_weights(qwen):
    run, model = qwen.one_step("pack").save(qwen.home / "pickled"), qwen.model()
    collator, rows = loader(run, model=model).collate_fn, varprep.open(run)[0:2]
    sent = pickle.dumps(collator)
    assert len(sent) < sum(weight.numel() for weight in model.parameters())
    expected, found = collator(rows), pickle.loads(sent)(rows)
    assert all(torch.equal(found[name], expected[name]) for name in ("position_ids", "pixel_values"))


@pytest.mark.parametrize("stage", ["pack", "pad"])
@pytest.mark.parametrize("name", vision_families.ALL)
def test_with_several_ranks_every_batch_has_an_image_and_the_step_stays_the_same(families, name, stage):
    family = families[name]
    records, model = vision_families.chats(family.home, MOSTLY_TEXT, seed=1), family.model()
    run = family.one_step(stage, family.tokenize(records), world_size=2, width=128)
    steps = [next(loader(run, model=model, rank=rank).steps()) for rank in range(2)]
    assert all("pixel_values" in batch for step in steps for batch in step.batches)
    loss = sum(step.loss(model, batch) for step in steps for batch in step.batches)
    assert_same_step(handing.with_gradients(loss, model), family.one_by_one(records))


ENGINES = {
    "DDP": ("qwen2_5_vl", "pack", {"ddp_find_unused_parameters": False}),
    "FSDP": ("qwen3_vl", "pack", FSDP),
    "ZeRO-3": ("gemma3", "pad", deepspeed(3)),
}


def test_two_ranks_take_the_step_of_examples_that_mostly_have_no_image(families, tmp_path):
    jobs, expected = {}, {}
    for engine, (name, stage, settings) in ENGINES.items():
        family = families[name]
        records = vision_families.chats(family.home, MOSTLY_TEXT, seed=1)
        run = family.one_step(stage, family.tokenize(records), batch_size=1, world_size=2, width=128)
        assert sum(len(row["image_ids"]) > 0 for row in varprep.open(run)) == 1
        arguments = handing.PLAIN_DESCENT | settings | {"output_dir": tmp_path / engine}
        jobs[engine] = {"folder": run.save(tmp_path / f"{engine}-run").path, "model": family.folder}
        jobs[engine] |= {"arguments": arguments, "sees_images": True}
        expected[engine] = family.one_by_one(records)
    reports = processes.reports(sys.executable, "sharded", jobs, ranks=2, cwd=tmp_path)
    for engine, (name, *_) in ENGINES.items():
        before, after = families[name].model(), vision_families.load_model(tmp_path / engine)
        step = handing.weights_of(before) - handing.weights_of(after)
        assert_same_step((reports[0][engine]["loss"], step), expected[engine])


def test_control_plain_positions_would_miss_the_oracle_and_are_refused(qwen, monkeypatch):
    run, model = qwen.one_step("pack"), qwen.model()
    batches = loader(run, model=model)
    monkeypatch.setattr(ImagePositions, "of_batch", lambda self, batch, *others: batch["position_ids"])
    assert abs(loop_step(batches, model)[0] - qwen.one_by_one()[0]) > LEAK
    with pytest.raises(varprep.VarprepError, match=r"can't train on packed rows here: .* `varprep pad"):
        trainer_inputs(run, model, handing.arguments())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_control_gemma_without_the_mask_is_refused_for_pack_in_any_precision(families, monkeypatch, dtype):
    """Given positions alone, its sliding layers take the places of images from the row's first example."""
    family = families["gemma3"]
    trainer_inputs(family.one_step("pack"), family.model(dtype=dtype), handing.arguments())
    monkeypatch.setattr(input_formats, "_candidates", lambda *given: [input_formats.TrainerFormat()])
    with pytest.raises(varprep.VarprepError, match=r"where the others have their images. Pad the examples"):
        trainer_inputs(family.one_step("pack"), family.model(dtype=dtype), handing.arguments())


def test_a_model_for_another_processor_or_for_text_is_refused(families):
    family = families["gemma3"]
    run = family.one_step("pack", family.tokenize(processor_arg={"image_seq_length": 4}))
    with pytest.raises(varprep.VarprepError, match=r"can't take what the dataset's processor makes.*do not match"):
        trainer_inputs(run, family.model(), handing.arguments())
    text_model = transformers.Gemma3ForCausalLM(family.model().config.text_config)
    with pytest.raises(varprep.VarprepError, match="Gemma3ForCausalLM takes no images"):
        trainer_inputs(family.one_step("pad"), text_model, handing.arguments())


def test_a_processor_that_disagrees_with_the_rows_is_refused_before_the_first_step(qwen, monkeypatch):
    run, smaller = qwen.one_step("pack"), vision_families.load_processor(qwen.folder, max_pixels=24 * 24)
    with pytest.raises(
        varprep.VarprepError, match=r"processing_class gives \S+\.png \(\d+ x \d+\) \d+ image tokens, and"
    ):
        handing.build("Trainer", run, qwen.model(), {"processing_class": smaller})
    assert handing.build("Trainer", run, qwen.model(), {"processing_class": qwen.processor}).processing_class

    monkeypatch.setattr(loading, "_loaded", {})  # as if transformers had changed
    monkeypatch.setattr(loading, "_from_folder", lambda *given: smaller)
    for refused in (trainer_inputs, lambda run, model: loader(run, model=model)):
        with pytest.raises(varprep.VarprepError, match=r"the processor here gives .* Tokenize again"):
            refused(run, qwen.model())


def test_nothing_trains_the_placeholders_without_their_pixels(qwen):
    run = qwen.one_step("pad")
    for collator in (collate, collate_flat):
        with pytest.raises(varprep.UsageError, match="makes no pixels"):
            collator(varprep.open(run)[0:2])
    with pytest.raises(varprep.UsageError, match="Pass model=model"):
        loader(run)
    with pytest.raises(varprep.VarprepError, match="lack the pixel_values"):
        check_trainer(handing.by_hand(run, qwen.model()), run)
    with pytest.raises(varprep.UsageError, match="RewardTrainer takes no images"):
        handing.build("Reward", qwen.one_step("pad", qwen.tokenize(as_pairs(qwen.records)), target="trl"), qwen.model())
    check_trainer(handing.build("Trainer", run, qwen.model()), run)


@pytest.mark.parametrize("trainer", ["Trainer", "SFTTrainer", "DPOTrainer"])
def test_a_trainer_that_makes_no_pixels_fails(qwen, trainer, tmp_path):
    records = as_pairs(qwen.records) if trainer == "DPOTrainer" else qwen.records
    target = "hf" if trainer == "Trainer" else "trl"
    rows = varprep.pad(qwen.tokenize(records), seq_len=WIDTH, target=target, output=tmp_path / "rows", **QUIET)
    given = {"model": qwen.model(), "train_dataset": datasets.load_from_disk(rows.path)["train"]}
    settings = {"output_dir": tmp_path / "run", "max_steps": 1, "use_cpu": True, "bf16": False, "report_to": []}
    with pytest.raises((ValueError, KeyError, TypeError), match=r"input_ids|not NoneType|text|chosen|prompt"):
        if trainer == "Trainer":
            transformers.Trainer(args=transformers.TrainingArguments(**settings), **given).train()
        else:
            args = getattr(trl, trainer.replace("Trainer", "Config"))(**settings)
            reference = {"ref_model": qwen.model()} if trainer == "DPOTrainer" else {}
            getattr(trl, trainer)(args=args, processing_class=qwen.processor, **reference, **given).train()


def test_a_collator_or_a_loss_of_ones_own_must_keep_what_images_need(qwen):
    run = qwen.one_step("pack")

    def train(change):
        inputs = trainer_inputs(run, qwen.model(), handing.arguments())
        ours = inputs.pop("data_collator")
        transformers.Trainer(**inputs, data_collator=lambda rows: change(ours(rows))).train()

    train(lambda batch: batch)
    with pytest.raises(varprep.VarprepError, match="lack the position_ids"):
        train(lambda batch: batch | {"position_ids": batch["position_ids"][:1].repeat(4, 1, 1)})

    class Blind(transformers.Trainer):
        def compute_loss(self, model, inputs, **options):
            return model(**{name: inputs[name] for name in inputs if name != "pixel_values"}).loss

    with pytest.raises(varprep.UsageError, match="doesn't give the model the batch's pixel_values"):
        Blind(**trainer_inputs(qwen.one_step("pad"), qwen.model(), handing.arguments())).train()


def test_evaluation_has_the_loss_of_the_examples_one_by_one(qwen):
    rows = varprep.pack(qwen.tokenize(), seq_len=WIDTH, **QUIET)
    trainer = handing.build("SFT", rows, qwen.model(), {"peft_config": LoraConfig(target_modules=["q_proj", "qkv"])})
    assert trainer.evaluate(trainer.train_dataset)["eval_loss"] == pytest.approx(qwen.one_by_one()[0], abs=TOLERANCE)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_vl", {"max_pixels": 24 * 24}),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8}),
    ],
)
def test_the_saved_model_has_a_processor_that_gives_the_rows_ids(families, name, settings, tmp_path):
    family = families[name]
    examples = family.tokenize(processor_arg=settings)
    trainer = handing.build("Trainer", family.one_step("pack", examples, width=2 * WIDTH), family.model())
    trainer.train()
    trainer.save_model(tmp_path)

    def ids_from(processor):
        return [vision_families.processed(processor, record)["input_ids"][0].tolist() for record in family.records]

    stored = [example["multimodal_input_ids"].tolist() for example in varprep.open(examples)]
    assert ids_from(vision_families.load_processor(tmp_path)) == stored != ids_from(family.processor)
    assert ("video_processor" in json.loads((tmp_path / "processor_config.json").read_text())) == ("qwen" in name)
