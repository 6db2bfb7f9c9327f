"""Compares a trainer that the user built with a dataset's plan. Each check raises `VarprepError`."""

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from varprep.base import words
from varprep.base.arrays import IGNORE
from varprep.errors import VarprepError
from varprep.integrations.images.pixels import Pixels
from varprep.integrations.torch.collators import IMAGE_COLUMNS
from varprep.integrations.trainer import arguments, hooks, input_formats, leaks, step_loss
from varprep.integrations.trainer.lazy_dataset import LazyDataset
from varprep.model.manifest import RowsManifest
from varprep.model.row_schema import TREE_IDS
from varprep.store.reader import Reader
from varprep.targets import advice
from varprep.targets.extra_columns import LOSS_WEIGHTS

_MICRO_BATCHES = 32
"""How many of the loader's first micro-batches are compared with the plan."""
_OR_TRAINER_INPUTS = "or build the trainer from `trainer_inputs`."


def check_steps(trainer: Any, reader: Reader) -> None:
    args, manifest, ranks = trainer.args, reader._manifest, hooks.data_parallel_ranks(trainer)
    for name, value, otherwise in arguments.order_settings(manifest, ranks):
        if getattr(args, name, value) != value:
            raise VarprepError(f"{name}={getattr(args, name)!r} {otherwise}. Set it to {value!r}.")
    has_length = hasattr(trainer.train_dataset, "__len__")
    if has_length and len(trainer.train_dataset) != len(reader):
        raise VarprepError(
            f"the trainer has {words.counted(len(trainer.train_dataset), 'row')}, and the dataset's train split has "
            f"{len(reader):,}. Pass that split as it is, with no packing or max_length, {_OR_TRAINER_INPUTS}"
        )
    if not (run := manifest.run):
        return
    size, accumulation = args.per_device_train_batch_size, args.gradient_accumulation_steps
    rows = arguments.step_rows(manifest)
    if size * accumulation * ranks != rows:
        fitting = arguments.format_settings(arguments.step_layout({}, manifest, ranks))
        raise VarprepError(
            f"a step would take {size * accumulation * ranks:,} rows (batch size {size} x accumulation {accumulation} "
            f"x {words.counted(ranks, 'rank')}), and the plan's have {rows:,}. Set {fitting}."
        )
    steps = args.max_steps
    if steps <= 0:
        steps = math.ceil(args.num_train_epochs * math.ceil(len(_train_loader(trainer)) / accumulation))
    if steps != run.steps:
        raise VarprepError(
            f"the trainer would take {words.counted(steps, 'step')}, and the whole run has {run.steps:,}. "
            f"Set max_steps={run.steps} and num_train_epochs=1."
        )


def _train_loader(trainer: Any) -> Any:
    with leaks.preserving_state(trainer.model):
        return trainer.get_train_dataloader()


def check_batches_and_loss(trainer: Any, reader: Reader, manifest: RowsManifest, pixels: Pixels | None) -> None:
    """Test the loader's batches, the model on them and the loss: now, or as soon as the model can run."""
    loader, ranks = _train_loader(trainer), hooks.data_parallel_ranks(trainer)

    def check() -> None:
        with leaks.preserving_state(trainer.model):
            if pixels:
                _check_image_inputs(trainer, loader, manifest, pixels)
            _check_batches(trainer, loader, reader, manifest, ranks)
            if manifest.sides_in_row > 1 or not manifest.is_preference:  # or else each answer has a row to itself
                batch, piece = _synthetic_batch(trainer, loader, manifest)
                _check_leaks(trainer.model, trainer.args, batch, piece, manifest)
                if manifest.rows.loss_weights:
                    step_loss.check_weights_apply(trainer.args)
                    _check_weights(trainer, batch)

    if input_formats.is_ready(trainer.model, trainer.args):
        check()
    else:
        hooks.when_training_begins(trainer, check)


def _check_image_inputs(trainer: Any, loader: Any, manifest: RowsManifest, pixels: Pixels) -> None:
    """For a row with an image, the trainer's collator must give all that varprep's does. The pixels may differ."""
    if not pixels.sample_rows:
        return
    expected_collator = input_formats.collator_for(manifest, pixels, trainer.args)
    assert expected_collator is not None
    expected_collator.fit(trainer.model, trainer.args)
    number = pixels.sample_rows[-1]
    expected = expected_collator([LazyDataset.of(pixels.reader)[number]])
    stored = loader.dataset
    batch = loader.collate_fn([stored[number] if hasattr(stored, "__len__") else pixels.reader[number]])
    for name in sorted(expected.keys() - {"use_cache"}, key=lambda name: not name.startswith("pixel")):
        is_alike = name in batch and type(batch[name]) is type(expected[name])
        if not is_alike or (name == "position_ids" and not torch.equal(batch[name], expected[name])):
            raise VarprepError(
                f"the rows have images, and the trainer's batches lack the {name} that the model needs for them. "
                "Build the trainer from `trainer_inputs`, and keep its data_collator or call it from yours."
            )


def _check_batches(trainer: Any, loader: Any, reader: Reader, manifest: RowsManifest, ranks: int) -> None:
    """The loader's first micro-batches hold the planned rows, whole, and train the planned tokens."""
    args = trainer.args
    size, limit = args.per_device_train_batch_size, getattr(args, "max_length", None)
    prepares = not (getattr(args, "dataset_kwargs", None) or {}).get("skip_prepare_dataset")
    if prepares and limit and limit < manifest.rows.width:
        raise VarprepError(f"max_length={limit} would cut or drop the longest rows. Set it to None.")
    if advice.has_order(manifest):
        rank = args.process_index // (args.world_size // ranks)
        if manifest.run or ranks == 1:
            planned = (rows for _, rows in reader._micro_batches(rank, 0, ranks, size))
        else:  # the last ones may be short, which accelerate makes up for
            planned = (slice(n, n + size) for n in range(rank * size, len(reader) - size, ranks * size))
        batches = iter(loader)
    else:  # any order is right, so only the rows and the collator are compared
        planned = (slice(n, min(n + size, len(reader))) for n in range(0, len(reader), size))
        stored = iter(loader.dataset)
        batches = (loader.collate_fn(list(itertools.islice(stored, size))) for _ in itertools.count())
    try:
        for rows, batch in zip(itertools.islice(planned, _MICRO_BATCHES), batches, strict=False):
            _check_batch(trainer, batch, [reader[number] for number in range(rows.start, rows.stop)], rows.start)
    finally:
        if hasattr(loader, "end"):
            loader.end()  # or accelerate would take this loader for one that is still being read


def _check_batch(trainer: Any, batch: Mapping[str, Any], rows: list[dict[str, Any]], first: int) -> None:
    if "input_ids" not in batch:
        raise VarprepError("the trainer's batches have no input_ids. Build the trainer from `trainer_inputs`.")
    ids, trained, place, count = batch["input_ids"].cpu().flatten().numpy(), _trained_mask(batch), 0, 0
    is_relabelled = False
    collator = getattr(trainer.data_collator, "__name__", type(trainer.data_collator).__name__)
    for tokens, mask in _planned_sequences(rows):
        if trained is None:  # `RewardTrainer` may leave out a stop token that the template didn't write
            tokens = tokens[:-1]
        found = leaks.find_ids(ids, tokens, place)
        if found is None:
            raise VarprepError(
                f"the loader does not give the planned rows from row {first:,} on. {_order_remedy(trainer)}"
            )
        place, count = found + len(tokens), count + int(mask.sum())
        if trained is not None and not np.array_equal(trained[found + 1 : place], mask[1:]):
            is_relabelled = True
            break
    if trained is not None and (is_relabelled or count != trained.sum()):
        planned = sum(int(mask.sum()) for _, mask in _planned_sequences(rows))
        raise VarprepError(
            f"{collator} changes the labels: it trains {words.counted(int(trained.sum()), 'token')} of a batch where "
            f"the plan trains {planned:,}. Pass data_collator=default_data_collator, {_OR_TRAINER_INPUTS}"
        )


def _order_remedy(trainer: Any) -> str:
    args, method = trainer.args, arguments.method_of(trainer.args)
    if method in ("DPO", "KTO", "Reward") and not hasattr(trainer, "stored_rows_method"):
        return f"TRL's own trainer drops prompts or shuffles: use varprep.integrations.trl.{method}Trainer."
    if not hasattr(trainer.train_dataset, "__len__"):
        return (
            f'Stream with accelerator_config={{"dispatch_batches": True}} and at most one worker, {_OR_TRAINER_INPUTS}'
        )
    if getattr(args, "train_sampling_strategy", "sequential") != "sequential":
        return 'Set train_sampling_strategy="sequential".'
    return f"Pass this dataset's train split, unshuffled and uncut, {_OR_TRAINER_INPUTS}"


def _planned_sequences(rows: list[dict[str, Any]]) -> Iterator[tuple[Any, Any]]:
    """What the model must see of these rows, in the order of a batch: tokens, and which of them are trained."""
    for answer in ("chosen_ids", "rejected_ids", "completion_ids"):
        if answer not in rows[0]:
            continue
        for row in rows:
            tokens = np.append(row["prompt_ids"], row[answer])
            mask = np.arange(len(tokens)) >= max(1, len(row["prompt_ids"]))
            mask[len(row["prompt_ids"]) :] &= row.get(answer.replace("_ids", "_mask"), 1) != 0
            yield tokens, mask
    if "labels" not in rows[0]:
        return
    for row in rows:
        mask = row["labels"] != IGNORE
        if used := int(np.flatnonzero(mask).max(initial=-1)) + 1:  # a collator may drop what comes after
            yield row[TREE_IDS.name if TREE_IDS.name in row else "input_ids"][:used], mask[:used]


def _trained_mask(batch: Mapping[str, Any]) -> Any:
    """Which tokens a batch trains, row after row. None for a reward model's, which has no labels."""
    if "labels" not in batch and "completion_mask" not in batch:
        return None
    mask = batch["labels"] != IGNORE if "labels" in batch else batch["completion_mask"] != 0
    mask[:, 0] = False  # nothing predicts it
    return mask.cpu().flatten().numpy()


def _synthetic_batch(trainer: Any, loader: Any, manifest: RowsManifest) -> tuple[dict[str, Any], leaks.Watched]:
    """A tiny batch from the trainer's own collator, and the piece in it to watch."""
    rows, piece = leaks.synthetic_rows(manifest, min(2, trainer.args.per_device_train_batch_size))
    real = next(iter(loader.dataset))
    batch = dict(
        loader.collate_fn([{name: _synthetic_value(value, row, name) for name, value in real.items()} for row in rows])
    )
    if arguments.method_of(trainer.args):
        batch["use_cache"] = False  # as TRL's trainers pass it
    return batch, piece


def _synthetic_value(real: Any, row: leaks.Row, name: str) -> Any:
    """A synthetic row's value for one column of the trainer's dataset."""
    if not np.ndim(real):
        return real
    if name.endswith(IMAGE_COLUMNS):
        return real[:0]
    shape = (len(row["input_ids"]), *np.shape(real)[1:])
    values = row[name] if name in row else np.resize(np.asarray(real), shape)
    return torch.from_numpy(values) if torch.is_tensor(real) else values.tolist()


def _check_leaks(model: Any, args: Any, batch: Mapping[str, Any], piece: leaks.Watched, manifest: RowsManifest) -> None:
    is_packed = manifest.rows.packed
    if not is_packed and arguments.sequence_parallelism(args):  # the model now takes only its part of a row
        return
    fault = (is_packed and input_formats.untestable_fault(model, args, manifest)) or leaks.find_leak(
        model, args, batch, piece
    )
    if not fault:
        return
    remedy = "Pass data_collator=default_data_collator,"
    if is_packed:
        fitting = input_formats.choose_format(model, args, manifest)  # it raises, if nothing but padding helps
        if fitting == input_formats.TrainerFormat(flat=True):
            remedy = "Collate with varprep.integrations.torch.collate_flat(rows, seq_idx=True),"
        elif manifest.has_trees:
            remedy = "Collate with varprep.integrations.torch.collate_tree and remove_unused_columns=False,"
        elif fitting != input_formats.TrainerFormat():
            raise VarprepError(f"{fault}. This model needs inputs of its own: build the trainer from `trainer_inputs`.")
        elif not leaks.find_leak(model, args, {**batch, "use_cache": False}, piece):
            remedy = "Set model.config.get_text_config().use_cache = False once the trainer is built,"
        elif arguments.method_of(args) == "SFT":
            remedy = "Pack with --target trl and leave the collator to SFTTrainer,"
    raise VarprepError(f"with this trainer's collator, {fault}. {remedy} {_OR_TRAINER_INPUTS}")


def _check_weights(trainer: Any, batch: Mapping[str, Any]) -> None:
    """The trainer's loss must move when the weights of a batch do."""

    def loss(weights: torch.Tensor) -> float:
        inputs = trainer._prepare_inputs({**batch, LOSS_WEIGHTS: weights * (batch["labels"] != IGNORE)})
        return float(trainer.compute_loss(trainer.model, inputs))

    even = torch.ones(batch["labels"].shape)
    with leaks.preserving_state(trainer.model), leaks.autocast(trainer.args, trainer.args.device), torch.no_grad():
        if LOSS_WEIGHTS not in batch or loss(even) == loss(even.cumsum(-1) ** 2):
            raise VarprepError(
                f"this trainer would ignore the rows' {LOSS_WEIGHTS}. Apply them in your `compute_loss`, with "
                f"remove_unused_columns=False, {_OR_TRAINER_INPUTS}"
            )
