"""Ends a render that would not end. It counts work, never time, so a chat passes or fails alike on every machine."""

import re
from typing import Any

STEPS = 250_000
"""What any render may take. A step is one turn of a loop, one call, or `CHARACTERS` characters of text built."""
CHARACTERS = 256

_WIDTH = re.compile(r"[%:][^%{}a-zA-Z]*?(\d{5,18})")


class Namespace:
    """Jinja's `namespace`, with its values in `__dict__`, where compiled code reads them without a call."""

    def __repr__(self) -> str:
        return f"<Namespace {self.__dict__!r}>"


class OverBudget(Exception):
    pass


class Budget:
    """The steps left to one render. Compiled templates send their loops, calls and growing values through it."""

    __slots__ = ("inputs", "left")

    def __init__(self, inputs: dict[str, Any]) -> None:
        self.left = STEPS
        self.inputs: dict[str, Any] | None = inputs

    def spend(self, steps: int) -> None:
        self.left -= steps
        if self.left < 0:
            self._extend()

    def _extend(self) -> None:
        # Measuring the chat costs as much as rendering it, so only a render that runs out pays for that.
        if self.inputs is not None:
            count, size = len(self.inputs["messages"]), len(repr(self.inputs))
            self.inputs = None
            # Stock templates scan all messages for each message, and copy the text so far.
            self.left += 4 * count * count + 4 * size + 4 * count * size // CHARACTERS
        if self.left < 0:
            raise OverBudget

    def loop(self, items: Any) -> list[Any]:
        """List the items of a template's loop, and charge them to the work budget before it runs."""
        listed = items if type(items) is list else list(items)
        self.left -= len(listed) + 1
        if self.left < 0:
            self._extend()
        return listed

    def built(self, value: Any) -> Any:
        if isinstance(value, str):
            self.left -= len(value) // CHARACTERS
        elif isinstance(value, (list, tuple, range)):
            self.left -= len(value) // 8
        if self.left < 0:
            self._extend()
        return value

    def text(self, value: Any) -> Any:
        return self.built(value if type(value) is str else str(self.nested(value)))

    def nested(self, value: Any) -> Any:
        """Pay for a value at every depth. A list that holds another twice is cheap to make, but not to print."""
        waiting = [value]
        while waiting:
            item = waiting.pop()
            if isinstance(item, (list, tuple, dict)):
                self.spend(1 + len(item) // 8)
                waiting += item.values() if isinstance(item, dict) else item
            elif type(item) is Namespace:
                waiting.append(item.__dict__)
            elif type(item) is str:
                self.left -= len(item) // CHARACTERS
        return value

    def times(self, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            self.spend((left.bit_length() + right.bit_length()) // 8)
        elif isinstance(left, int) or isinstance(right, int):
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            if isinstance(repeated, (str, list, tuple)):
                self.spend(max(count, 0) * len(repeated) // (CHARACTERS if isinstance(repeated, str) else 8))
        return left * right

    def power(self, base: Any, exponent: Any) -> Any:
        if isinstance(base, int) and isinstance(exponent, int):
            self.spend(base.bit_length() * max(exponent, 0) // 8)
        return base**exponent

    def modulo(self, left: Any, right: Any) -> Any:
        return self.built(self.pattern(left) % right) if isinstance(left, str) else left % right

    def pattern(self, value: Any) -> Any:
        """Charge the budget for the widths in a format string, which could ask for a huge text."""
        if isinstance(value, str):
            self.spend(sum(map(int, _WIDTH.findall(value))) // CHARACTERS)
        return value

    def width(self, value: Any) -> Any:
        """Charge the budget for an argument that says how much to pad or fill, which could ask for a huge text."""
        if isinstance(value, int):
            self.spend(abs(value) // 8)
        return value
