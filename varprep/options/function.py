"""A public function from a class of options."""

import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from varprep.options.declare import Declared

Keywords = ParamSpec("Keywords")
Given = TypeVar("Given")
Result = TypeVar("Result")


def public(
    name: str, declared: Callable[Keywords, Declared], perform: Callable[[Given, Declared], Result]
) -> Callable[Concatenate[Given, Keywords], Result]:
    """The function that calls `perform` with checked options. Its signature and its help come from their class."""
    options = cast(type[Declared], declared)
    first = next(iter(inspect.signature(perform).parameters.values()))

    def function(*given: Any, **keywords: Any) -> Result:
        arguments = (*given, *([keywords.pop(first.name)] if first.name in keywords else []))
        if len(arguments) != 1:
            raise TypeError(f"{name}() takes {first.name!r}, and everything else by keyword")
        return perform(arguments[0], options.from_keywords(keywords))

    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = "varprep", options.__doc__
    keywords = inspect.signature(options).parameters.values()
    function.__dict__["__signature__"] = inspect.Signature([first, *keywords])
    return function
