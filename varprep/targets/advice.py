"""What the settings of targets and exports are made of: facts about a dataset, and lines of code or YAML."""

from collections.abc import Mapping

from varprep.base import words
from varprep.model.manifest import VALIDATION, Manifest, RowsManifest


def has_order(manifest: Manifest) -> bool:
    """Whether a trainer that shuffled the rows would undo something."""
    return bool(manifest.run or manifest.sort or (manifest.rows and manifest.rows.strategy == "ordered"))


def has_validation(manifest: Manifest) -> bool:
    return VALIDATION in manifest.splits


def step_sizes(manifest: Manifest) -> list[int]:
    """The different numbers of rows that the steps of a run have."""
    return list(dict.fromkeys(phase.step_rows for phase in manifest.phases))


def has_own_tokenizer(manifest: Manifest) -> bool:
    """Whether a trainer must load the tokenizer from the dataset's folder, as its name gives another or none."""
    changes = ("add_tokens", "chat_template", "eos_token", "pad_token", "revision")
    is_changed = any(source.options.get(option) for source in manifest.sources for option in changes)
    return is_changed or manifest.tokenizer.is_renamed


def is_for_another_architecture(manifest: Manifest) -> bool:
    """Whether the rows have next-token labels, and the tokenizer's model is not decoder-only."""
    predicts_tokens = manifest.example_kind.has_token_loss or manifest.is_preference
    return predicts_tokens and manifest.tokenizer.architecture in ("encoder", "encoder-decoder")


def takes_one_call(manifest: RowsManifest) -> bool:
    """Whether `trainer_inputs` serves rows of this target and kind."""
    rows = manifest.rows
    return rows.target == "trl" or (rows.target == "hf" and (rows.packed or manifest.example_kind.has_token_loss))


def one_call(manifest: RowsManifest, folder: str) -> list[str]:
    """Python that trains through `trainer_inputs`. `folder` is source code."""
    kind, lines = manifest.example_kind, ["from varprep.integrations.transformers import trainer_inputs"]
    trainer, config = f"{kind.method}Trainer", f"{kind.method}Config"
    if kind.is_preference:
        lines.append(f"from varprep.integrations.trl import {trainer}")
    elif manifest.rows.target != "trl":
        trainer, config = "Trainer", "TrainingArguments"
    return [*lines, f"{trainer}(**trainer_inputs({folder}, model, {config}())).train()"]


def phase_shapes(manifest: Manifest) -> list[str]:
    return [
        f"{words.counted(phase.steps, 'step')} at batch size {phase.batch_size}, world size {phase.world_size} "
        f"and accumulation {phase.grad_accum}"
        for phase in manifest.phases
    ]


def own_loop(manifest: RowsManifest, folder: str) -> list[str]:
    """For a run whose step size changes, which no trainer's settings can say."""
    given = [folder]
    if manifest.has_trees:
        given.append("model=model")
    if manifest.rows.loss_weights:
        given.append("weighted=True")
    return [
        "# in a loop of your own, since the size of a step changes:",
        *(f"# {line}" for line in phase_shapes(manifest)),
        "from varprep.integrations.torch import loader",
        f"batches = loader({', '.join(given)})",
    ]


def ranks(manifest: Manifest) -> list[str]:
    """The world size, as a comment: launchers set it, not the trainer's own settings."""
    return [f"# launch on {words.counted(manifest.run.world_size, 'data-parallel rank')}"] if manifest.run else []


def run_arguments(manifest: Manifest) -> dict[str, object]:
    """The run, in the names of transformers' `TrainingArguments`. Left alone, `Trainer` makes 3 passes."""
    if not (run := manifest.run):
        return {}
    return {
        "max_steps": run.steps,
        "num_train_epochs": 1,
        "per_device_train_batch_size": run.batch_size,
        "gradient_accumulation_steps": run.grad_accum,
    }


def call(name: str, arguments: Mapping[str, object]) -> str:
    """A call in Python. Each value is written as it is, so a string is source code."""
    return f"{name}({', '.join(f'{key}={value}' for key, value in arguments.items())})"


def yaml_lines(values: Mapping[str, object]) -> list[str]:
    return [f"{key}: {str(value).lower() if isinstance(value, bool) else value}" for key, value in values.items()]
