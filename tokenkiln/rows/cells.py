"""A row's values as `where` sees them: the same from a CSV file as from JSON."""

import operator
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from decimal import Decimal

from tokenkiln.rows.values import EXACT, as_text

NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,4})?\s*", re.ASCII)
_FLAGS = {"true": 1, "false": 0}


def _as_number(value: object) -> Decimal | None:
    text = str(value).strip().lower()
    if text in _FLAGS:
        return Decimal(_FLAGS[text])
    return Decimal(text) if NUMBER.fullmatch(text) else None


def _needed_number(value: object) -> Decimal:
    if (number := _as_number(value)) is None:
        raise ValueError(f'"{value!s:.40}" is not a number')
    return number


def _ordering(compare: Callable[..., bool]) -> Callable[["Cell", object], bool]:
    def method(self: "Cell", other: object) -> bool:
        if not self.strip() or other is None or other != other or (isinstance(other, Cell) and not other.strip()):
            return False
        if isinstance(other, int | float) or (isinstance(other, Cell) and _as_number(other) is not None):
            return compare(_needed_number(self), _needed_number(other))
        return compare(str(self), str(other))

    return method


def _arithmetic(combine: Callable[..., object], swapped: bool = False) -> Callable[["Cell", object], object]:
    def method(self: "Cell", other: object) -> object:
        pair = (other, self) if swapped else (self, other)
        if combine is operator.add and all(isinstance(side, str) for side in pair) and None in map(_as_number, pair):
            return "".join(map(str, pair))
        return combine(*(float(_needed_number(side)) if str(side).strip() else float("nan") for side in pair))

    return method


class Cell(str):
    """A value as written, in a CSV file or in JSON. Beside a number it acts as one. An empty one passes no test."""

    __slots__ = ()
    __hash__ = str.__hash__
    __lt__, __le__, __gt__, __ge__ = map(_ordering, (operator.lt, operator.le, operator.gt, operator.ge))
    __add__, __sub__, __mul__ = map(_arithmetic, (operator.add, operator.sub, operator.mul))  # type: ignore[assignment]
    __truediv__, __floordiv__, __mod__ = map(_arithmetic, (operator.truediv, operator.floordiv, operator.mod))  # type: ignore[assignment]
    __radd__, __rsub__ = _arithmetic(operator.add, True), _arithmetic(operator.sub, True)
    __rmul__, __rtruediv__ = _arithmetic(operator.mul, True), _arithmetic(operator.truediv, True)  # type: ignore[assignment]

    def __eq__(self, other: object) -> bool:
        if other is None:
            return not self.strip()
        if isinstance(other, int | float | Cell) and (number := _as_number(other)) is not None:
            return _as_number(self) == number
        return str(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __bool__(self) -> bool:
        return bool(self.strip()) and _as_number(self) != 0


def as_cells(value: object) -> object:
    if isinstance(value, dict):
        return {key: as_cells(item) for key, item in value.items()}
    return [as_cells(item) for item in value] if isinstance(value, list) else Cell(as_text(value))


def opened(value: object) -> object:
    """A CSV file holds an object or a list as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return EXACT.decode(value)
    return value


def nested_keys(value: object) -> Iterator[str]:
    """At any depth."""
    waiting = [value]
    while waiting:
        inner = opened(waiting.pop())
        if isinstance(inner, dict):
            yield from inner
            waiting += inner.values()
        elif isinstance(inner, list):
            waiting += inner
