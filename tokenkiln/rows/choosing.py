"""`where` and `sample`: which of a source's rows are used."""

import operator
import re
from collections.abc import Callable
from decimal import Decimal

from jinja2 import ChainableUndefined, Environment, TemplateError, Undefined, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment
from xxhash import xxh3_64_intdigest

from tokenkiln.config.schema import Choosing
from tokenkiln.rows.values import EXACT, Row, as_text, cell, fold, to_json_text
from tokenkiln.util.errors import DroppedRow, KilnError
from tokenkiln.util.text import quoted

BY_WHERE, BY_SAMPLE = "left out by where", "left out by sample"
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,4})?\s*", re.ASCII)
_FLAGS = {"true": 1, "false": 0}


def _as_number(value: object) -> Decimal | None:
    text = str(value).strip().lower()
    if text in _FLAGS:
        return Decimal(_FLAGS[text])
    return Decimal(text) if _NUMBER.fullmatch(text) else None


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


def _cells(value: object) -> object:
    if isinstance(value, dict):
        return {key: _cells(item) for key, item in value.items()}
    return [_cells(item) for item in value] if isinstance(value, list) else Cell(as_text(value))


class _Absent(ChainableUndefined):
    """A key that only some rows have."""

    def _never(self, other: object) -> bool:
        return False

    __lt__ = __le__ = __gt__ = __ge__ = _never  # type: ignore[assignment]


def _is_empty(value: object) -> bool:
    return value is None or isinstance(value, Undefined) or (isinstance(value, Cell) and not value.strip())


def _environment() -> Environment:
    jinja = ImmutableSandboxedEnvironment(undefined=_Absent)
    jinja.filters["from_json"] = lambda text: _cells(EXACT.decode(text)) if isinstance(text, str) and text else text
    jinja.tests["none"] = jinja.tests["undefined"] = _is_empty
    jinja.tests["defined"] = lambda value: not _is_empty(value)
    jinja.tests["number"] = lambda value: bool(_NUMBER.fullmatch(str(value)))
    jinja.tests["true"], jinja.tests["false"] = (lambda value: value == 1), (lambda value: value == 0)
    return jinja


class Chooser:
    def __init__(self, key: str, settings: Choosing) -> None:
        self._key, self._share = f"{key}.where", settings.sample
        self._test: Callable[..., object] | None = None
        self.columns: list[str] = []  # that `where` reads
        if settings.where is not None:
            jinja, source = _environment(), settings.where.strip().removeprefix("{{").removesuffix("}}")
            try:
                self._test = jinja.compile_expression(source)
                self.columns = sorted(meta.find_undeclared_variables(jinja.parse(f"{{{{ {source} }}}}")))
            except TemplateError as error:
                raise KilnError(f'{self._key}: not a Jinja expression such as "stars >= 4": {error}') from None

    def left_out(self, row: Row, number: int) -> DroppedRow | None:
        if self._test:
            try:
                if not self._test(**{name: _cells(cell(row, name)) for name in self.columns}):
                    return DroppedRow(BY_WHERE)
            except (TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
                raise KilnError(
                    f"{self._key}: row {number}: {quoted(error)}. Mend the row, or the expression."
                ) from None
        if self._share and _content_hash(row) >= self._share * 2**64:
            return DroppedRow(BY_SAMPLE)
        return None


def _content_hash(row: Row) -> int:
    """The same in any kind of file and any order of columns, so that adding rows or raising the share moves no row."""
    texts = {
        fold(name): to_json_text(value) if as_text(value) is None else as_text(value) for name, value in row.items()
    }
    content = "\0".join(f"{name}\0{text}" for name, text in sorted(texts.items()) if text)
    return xxh3_64_intdigest(content.encode(errors="surrogatepass"), seed=1)
