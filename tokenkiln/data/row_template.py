"""Fill a user's Jinja template from a row. The row's values are data, and are never rendered as templates."""

import re
from collections.abc import Callable, ItemsView, KeysView, ValuesView

from jinja2 import StrictUndefined, TemplateError, meta

from tokenkiln.core.errors import KilnError
from tokenkiln.core.json_values import EXACT_DECODER, Row, cell
from tokenkiln.core.limits import within_limits
from tokenkiln.core.sandbox import RENDER_ERRORS, size_of_data
from tokenkiln.core.terminal import quoted
from tokenkiln.data.row_sandbox import RowSandbox

_EXPRESSION = re.compile(r"\{\{((?:(?!\{\{|\}\}).)*)\}\}", re.DOTALL)


def _from_json(value: object) -> object:
    return EXACT_DECODER.decode(value) if isinstance(value, str) else value


_JINJA = RowSandbox({"from_json": _from_json}, undefined=StrictUndefined, keep_trailing_newline=True)


def _compile(source: str) -> tuple[Callable[[Row], object], set[str]]:
    """Return a function from the template's variables to its value, and the names of those variables."""
    names = meta.find_undeclared_variables(_JINJA.parse(source))
    if not (sole := _EXPRESSION.fullmatch(source)):
        return _JINJA.from_string(source).render, names
    expression = _JINJA.compile_expression(sole[1], undefined_to_none=False)
    return lambda variables: _as_data(expression(variables)), names


def _as_data(value: object) -> object:
    """Return an expression's value with any sequence as a list. Raise an error if it is undefined, or no data."""
    if isinstance(value, StrictUndefined):
        return str(value)
    value = list(value) if isinstance(value, tuple | range | KeysView | ValuesView | ItemsView) else value
    size_of_data(value)
    return value


class RowTemplate:
    """A user's template over a row. A lone {{ expression }} gives its value as it is, so that a list stays a list."""

    def __init__(self, key: str, source: str, renamed: dict[str, str]) -> None:
        try:
            self._run, names = within_limits(key, _compile, source)
        except (TemplateError, RecursionError) as error:
            raise KilnError(f"{key}: not a valid Jinja template: {error}") from None
        self._key = key
        self.columns = {name: renamed.get(name, name) for name in sorted(names - {"subtask"})}

    def __call__(self, row: Row, subtask: str = "") -> object:
        """Fill the template from a row. `subtask` is the name of the row's file or Hub subset."""
        values = {name: cell(row, column) for name, column in self.columns.items()}
        try:
            return within_limits(self._key, self._run, {"subtask": subtask, **values})
        except RENDER_ERRORS as error:
            raise KilnError(f"cannot fill {self._key}: {quoted(error, type(error).__name__)}") from None
