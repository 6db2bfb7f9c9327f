"""The error for a record that flags might let through. It names a flag only once `remedy_check.py` has tried it."""

import dataclasses
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from varprep.base.frozen import frozen
from varprep.encode.records.keys import snake_case
from varprep.errors import RecordError
from varprep.options.declare import flag_name
from varprep.options.encoding import EncodeOptions

RESHAPE = "reshape it with --map"
_MOST_NAMES = 12


@frozen
class Remedy:
    """A change to the flags of the command."""

    changes: Mapping[str, Any]
    """New values of options. None takes a flag away, and the names under `ignore` are added to the user's."""
    purpose: str = ""

    def applied_to(self, options: EncodeOptions) -> EncodeOptions:
        ignored = dict.fromkeys([*options.ignore, *self.changes.get("ignore", ())])
        return dataclasses.replace(options, **{**self.changes, "ignore": tuple(ignored)})

    def worded_for(self, options: EncodeOptions) -> str:
        """What to do, for a user who gave these options."""
        added, replaced = [], []
        for name, value in self.changes.items():
            if name == "ignore":
                added += [f"--ignore {shlex.quote(one)}" for one in value]
            elif value != getattr(options, name):
                if value is not None:
                    added.append(flag_name(name) if value is True else f"{flag_name(name)} {shlex.quote(value)}")
                if getattr(options, name):
                    replaced.append(flag_name(name))
        words = ["pass", *added]
        if replaced:
            words += ["instead of your", " and ".join(replaced)]
        return " ".join([*words, self.purpose]).rstrip()


class Refusal(RecordError):
    """A bad record, with its ways out: advice in words, and remedies that have yet to be tried."""

    def __init__(self, reason: str, cause: str, *ways_out: str | Remedy) -> None:
        super().__init__(reason, _message(cause, [way for way in ways_out if isinstance(way, str)]))
        self.cause, self.ways_out = cause, ways_out

    @property
    def remedies(self) -> list[Remedy]:
        return [way for way in self.ways_out if isinstance(way, Remedy)]

    def offering(self, working: Sequence[Remedy], options: EncodeOptions) -> RecordError:
        """The error whose message has the advice and these of its remedies."""
        offered = [way for way in self.ways_out if isinstance(way, str) or way in working]
        worded = [way if isinstance(way, str) else way.worded_for(options) for way in offered]
        return RecordError(self.reason, _message(self.cause, worded))


def _message(cause: str, ways_out: Sequence[str]) -> str:
    choice = ", or ".join(ways_out) or "fix or remove the record"
    return f"{cause}. {choice[0].upper()}{choice[1:]}."


def ignore_remedy(names: Iterable[str], purpose: str = "") -> Remedy:
    # The snake_case of a name matches it too, and is safe in a terminal.
    safe = [name if name.isprintable() and name[:1] != "-" else str(snake_case(name)) for name in names]
    return Remedy({"ignore": tuple(dict.fromkeys(name[:200] for name in safe[:_MOST_NAMES]))}, purpose)


def quote_names(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:80]) for name in list(names)[:_MOST_NAMES])


def not_text(what: str, names: list[str]) -> Refusal:
    cause = f"this record has {what}. Beside text, varprep takes only a chat's images, for a model with a processor"
    return Refusal("not text", cause, ignore_remedy(names, "if the text stands alone"))


def cut_off(key: str, reason: Any) -> Refusal:
    return Refusal(
        "cut-off answer",
        f"{quote_names([key])} is {str(reason)[:40]!r}, so the answer is unfinished, "
        "and would teach the model to stop there",
        ignore_remedy([key], "to train it all the same"),
    )


def prefill_refusal(column: str) -> Refusal:
    return Refusal(
        "two answers in a row",
        f"the request ends in the assistant's text, which the response in {quote_names([column])} "
        "may continue or replace",
        "make one answer of the two with --map",
    )
