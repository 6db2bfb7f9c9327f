"""The error for columns that the example needs, with the flags that would read them."""

import shlex
from collections.abc import Iterator
from typing import Any

from varprep.encode.records.column_names import Holds, suggested_by
from varprep.encode.records.field_values import FormatString, Record, fits_format, value_of
from varprep.encode.records.keys import snake_case
from varprep.encode.records.shapes import Field, RecordSchema
from varprep.encode.records.unused_keys import ignore_flags, not_text, quoted
from varprep.errors import RecordError

_OF_THE_PROMPT = (Holds.CONTEXT, Holds.OPTIONS, Holds.UNKNOWN)


def refusal(needed: dict[str, Holds], record: Record, schema: RecordSchema) -> RecordError:
    holds = next(iter(needed.values()))
    group = _OF_THE_PROMPT if holds in _OF_THE_PROMPT else (holds,)
    names = [key for key in needed if needed[key] in group]
    if holds is Holds.MEDIA:
        return not_text(f"the column {quoted(names)}", names)
    if holds is Holds.FINISH:
        return cut_off(names[0], record.get(names[0]))
    if holds in (Holds.VERDICT, Holds.TRAIN, Holds.EXCLUDE):
        return RecordError(
            "ruled out",
            f"the column {quoted(names)} says that this record is not one to learn from. "
            f"To train it all the same, pass {ignore_flags(names)}.",
        )
    columns = f"the column {quoted(names)} seems" if len(names) == 1 else f"the columns {quoted(names)} seem"
    flags = _flags_to_read(holds, names, record, schema)
    return RecordError(
        "unused column",
        f"{columns} to hold {holds.value}, and would be left out. "
        f"{f'Pass {flags}' if flags else 'Reshape the records with --map'}, or pass {ignore_flags(names)}.",
    )


def cut_off(key: str, reason: Any) -> RecordError:
    return RecordError(
        "cut-off answer",
        f"{quoted([key])} is {str(reason)[:40]!r}, so the answer is unfinished, and would teach the model to stop "
        f"there. To train it all the same, pass {ignore_flags([key])}.",
    )


def _flags_to_read(holds: Holds, names: list[str], record: Record, schema: RecordSchema) -> str | None:
    """The flags with which these columns are read, if there are such."""
    if not all(name.isprintable() and name in record and not set(name) & set("{}:!?\\") for name in names):
        return None
    name, value = shlex.quote(names[0]), record[names[0]]
    if holds is Holds.MESSAGES and schema.kind in ("text", "supervised") and isinstance(value, list | str):
        return f"--messages-column {name}"
    if holds is Holds.WEIGHT and schema.kind in ("text", "supervised", "tokenized") and not isinstance(value, list):
        return f"--weight-column {name}"
    if not all(fits_format(record[one]) for one in names):
        return None
    if holds is Holds.ANSWER and schema.kind == "text" and not isinstance(value, list):
        prompt = shlex.quote(_as_format(schema.first) + r"\n")
        return f"--prompt-format {prompt} --completion-column {name}"
    if schema.form not in ("alpaca", "prompt-completion") or schema.first is None or schema.message_columns:
        return None
    if (
        not schema.is_chat
        and holds in (Holds.SYSTEM, Holds.TOOLS)
        and snake_case(names[0]) in ("system", "system_prompt", "tools")
    ):
        return "--as-chat"
    if holds is Holds.REJECTED and schema.kind == "supervised" and isinstance(answer := schema.answers[0], str):
        sides = f"--chosen-column {shlex.quote(answer)} --rejected-column {name}"
        return (
            f"--prompt-format {shlex.quote(_as_format(schema.first))} {sides}{' --as-chat' if schema.is_chat else ''}"
        )
    return _format_flags(holds, names, record, schema)


def _format_flags(holds: Holds, names: list[str], record: Record, schema: RecordSchema) -> str | None:
    prompt, answer = _as_format(schema.first), _as_format(schema.answers[0])
    if schema.form == "alpaca" and schema.first != "input" and value_of(record, "input") is not None:
        prompt += r"\n{input?}"
    if holds is Holds.REASONING and schema.kind != "pairs":
        answer = rf"<think>\n{{{names[0]}}}\n</think>\n\n{answer}"
    elif holds in _OF_THE_PROMPT:
        options = [name for name in names if suggested_by(name) is Holds.OPTIONS]
        prompt = "".join(rf"{{{name}?}}\n\n" for name in names if name not in options) + prompt
        if options:
            prompt = prompt.removesuffix(r"\n") + "".join(_option_lines(options)) + ("" if schema.is_chat else r"\n")
    else:
        return None
    flags = ["--prompt-format", shlex.quote(prompt)]
    if schema.kind != "pairs":
        flags += ["--completion-format", shlex.quote(answer)]
    return " ".join([*flags, "--as-chat"] if schema.is_chat else flags)


def _option_lines(names: list[str]) -> Iterator[str]:
    for name in names:
        yield rf"\n{name}. {{{name}}}" if len(name) == 1 else rf"\n{{{name}}}"


def _as_format(source: Field | None) -> str:
    """A column or a format as `--prompt-format` takes it."""
    if not isinstance(source, FormatString):
        return f"{{{source}}}"
    escapes = str.maketrans({"\\": r"\\", "\n": r"\n", "\t": r"\t", "{": "{{", "}": "}}"})
    return "".join(text.translate(escapes) + ("" if name is None else f"{{{name}}}") for text, name in source.parts)
