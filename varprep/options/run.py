"""The options of `run`."""

from collections.abc import Mapping, Sequence
from typing import Any

from varprep.base.frozen import frozen
from varprep.options.declare import SWITCH, Kind, Options, PathLike, option, path
from varprep.options.job import JobOptions


def _overrides(value: Any) -> tuple[tuple[str, Any], ...]:
    """Unlike a template's arguments, values stay as typed: the option that they are for converts them."""
    if isinstance(value, Mapping):
        return tuple(value.items())
    items = [str(item).partition("=") for item in (value if isinstance(value, list | tuple) else [value])]
    if not all(key and equals for key, equals, _ in items):
        raise ValueError("KEY=VALUE")
    return tuple((key, written) for key, _, written in items)


def _cache_dir() -> Any:
    return option(path("DIR"), "The cache of tokenized examples. Default: $VARPREP_CACHE, or ~/.cache/varprep.")


@frozen(kw_only=True)
class RunOptions(JobOptions):
    """Build the dataset that a recipe describes.

    The stages' plans are composed and the tokens written once. An output that is up to date is left alone, and inputs
    that were tokenized before are taken from the cache. Options given here override the recipe's.
    """

    output: PathLike | None = option(path("OUT"), "The folder or URL to write.", alias="o")
    set: Mapping[str, Any] | Sequence[str] = option(
        Kind("KEY=VALUE", _overrides, repeats=True),
        "Override a value, as in pack.seq-len=4096 or inputs.web.weight=2. May be repeated.",
        (),
    )
    dry_run: bool = option(SWITCH, "Estimate rows, steps and disk from a sample, and write nothing.", False)
    json: bool = option(SWITCH, "Print one JSON object: every message, and the figures of `stats`.", False)
    cache_dir: PathLike | None = _cache_dir()
    no_cache: bool = option(SWITCH, "Neither read nor fill the cache.", False)

    @classmethod
    def from_keywords(cls, given: Mapping[str, Any]) -> "RunOptions":
        options = super().from_keywords(given)
        object.__setattr__(options, "_given", {"output" if k == "o" else k for k, v in given.items() if v is not None})
        return options

    def was_given(self, name: str) -> bool:
        """A default that was spelt out still overrides the recipe."""
        return name in self.__dict__.get("_given", ())


@frozen(kw_only=True)
class CacheOptions(Options):
    """Show or clear the cache of tokenized examples.

    `run` fills it and never empties it. Clearing it loses only time: no dataset depends on it.
    """

    clear: bool = option(SWITCH, "Delete all that it holds.", False)
    cache_dir: PathLike | None = _cache_dir()
