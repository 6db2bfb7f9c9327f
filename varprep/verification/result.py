"""The result as JSON and as text. docs/reference/verify.md describes each key."""

import bisect
from collections.abc import Mapping, Sequence
from typing import Any

from varprep.base import words
from varprep.model.manifest import Manifest
from varprep.verification.one_shard import ShardTask, tasks_of
from varprep.verification.problems import Problem

MEASURES = (
    "splits",
    "steps",
    "fill",
    "dropped",
    "cut",
    "hashed",
    "images",
    "in_both_splits",
    "prompts_in_both_splits",
    "source",
    "unchecked",
)
_PLACES = ("split", "shard", "row", "split_row", "file", "line")


def result_of(problems: Sequence[Problem], manifest: Manifest | None, measured: Mapping[str, Any]) -> dict[str, Any]:
    """The result of `verify` as JSON values. Problems in shards come first, in stored order."""
    tasks = tasks_of(manifest) if manifest else []
    starts = [task.base + task.first_row for task in tasks]

    def shard_of(problem: Problem) -> int:
        if problem.row is not None:
            return bisect.bisect_right(starts, problem.row) - 1
        return len(tasks) if problem.shard is None else problem.shard

    listed = [
        _entry(problem, tasks[shard_of(problem)] if shard_of(problem) < len(tasks) else None, manifest)
        for problem in sorted(problems, key=lambda problem: (shard_of(problem), problem.row or 0))
    ]
    result = {"ok": not listed, "problems": listed, **{name: measured.get(name) for name in MEASURES}}
    if listed and not any(problem.could_check for problem in problems):
        result["error"] = listed[0]["message"]
    return result


def _entry(problem: Problem, task: ShardTask | None, manifest: Manifest | None) -> dict[str, Any]:
    places: dict[str, Any] = dict.fromkeys(_PLACES)
    where, origin = "", ""
    if task:
        where = task.shard.data.path
        places |= {"split": task.split, "shard": where}
        if problem.row is not None:
            places |= {"row": problem.row - task.base - task.first_row, "split_row": problem.row - task.base}
            where += f" row {places['row']}"
    if manifest and problem.file is not None:
        entry = manifest.inputs[problem.file]
        places |= {"file": entry.name, "line": problem.line}
        origin = entry.name + ("" if problem.line is None else f" {entry.unit} {problem.line}")
    place = ", from ".join(filter(None, (where, origin)))
    return {"check": problem.check, "message": f"{place}{': ' if place else ''}{problem.fault}.", **places}


def summary(result: Mapping[str, Any]) -> list[str]:
    lines = []
    for name, split in (result["splits"] or {}).items():
        amounts = [words.counted(split[f"{noun}s"], noun) for noun in ("shard", "row", "piece", "token")]
        lines.append(f"{name}: {', '.join(amounts)}, {split['trained_tokens']:,} trained")
    if result["splits"]:
        shares = [
            f"{name} {words.percent(result[name], 1)}"
            for name in ("fill", "dropped", "cut")
            if result[name] is not None
        ]
        lines.append("; ".join([*([words.counted(result["steps"], "step")] if result["steps"] else []), *shares]))
        rest = "" if result["hashed"] == 1 else "; the rest are in cut or split examples, which --source checks"
        lines.append(
            f"{words.percent(result['hashed'], 1)} of the tokens were checked against their example's hash{rest}"
        )
    if result["images"]:
        lines.append(f"decoded {words.counted(result['images'], 'distinct image')}")
    if leaked := result["in_both_splits"]:
        lines.append(f"warning: {words.counted(leaked, 'validation example')} also in train. See `varprep dedup`.")
    if asked := result["prompts_in_both_splits"]:
        lines.append(
            f"warning: train has the prompt of {words.counted(asked, 'validation example')}, so the validation loss "
            "will look too good. `varprep split --by prompt` keeps each prompt on one side."
        )
    if source := result["source"]:
        lines.append(
            f"tokenized {source['tokenized']:,} of {words.counted(source['records'], 'record')} again to compare, "
            f"from {source['files_read']:,} of {words.counted(source['files'], 'input')}"
        )
    lines += [f"not checked: {what}" for what in result["unchecked"] or ()]
    failures = [f"FAILED {problem['check']}: {problem['message']}" for problem in result["problems"]]
    return lines + (failures or ["ok"])
