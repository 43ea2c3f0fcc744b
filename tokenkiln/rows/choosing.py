"""`where` and `sample`: which of a source's rows are used."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from jinja2 import ChainableUndefined, Environment, TemplateError, Undefined, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from xxhash import xxh3_64_intdigest

from tokenkiln.config.schema import Choosing
from tokenkiln.rows.cells import NUMBER, Cell, as_cells, opened
from tokenkiln.rows.values import EXACT, Row, as_text, cell, fold, to_json_text
from tokenkiln.util.errors import DroppedRow, KilnError
from tokenkiln.util.text import quoted

BY_WHERE, BY_SAMPLE = "left out by where", "left out by sample"
_EXAMPLE = "Write it like this: lang == 'en' and stars is not none and output | length > 20"


class _Absent(ChainableUndefined):
    """A key that only some rows have."""

    def _never(self, other: object) -> bool:
        return False

    __lt__ = __le__ = __gt__ = __ge__ = _never  # type: ignore[assignment]


def _is_empty(value: object) -> bool:
    return value is None or isinstance(value, Undefined) or (isinstance(value, Cell) and not value.strip())


class _Sandbox(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """A key comes before a method, so that `meta.items` is the row's value."""
        inner = opened(obj)
        if isinstance(inner, dict) and attribute in inner:
            return as_cells(inner[attribute])
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        return self.getattr(obj, argument) if isinstance(argument, str) else super().getitem(obj, argument)


def _keys_in(tree: nodes.Node) -> Iterator[str]:
    """The names that an expression looks up inside its columns."""
    methods = {id(call.node) for call in tree.find_all(nodes.Call)}
    yield from (node.attr for node in tree.find_all(nodes.Getattr) if id(node) not in methods)
    named = [node.arg for node in tree.find_all(nodes.Getitem)]
    for used in tree.find_all(nodes.Filter):
        paths = [each.value for each in used.kwargs if each.key == "attribute"]
        paths += used.args[:1] if used.name in ("selectattr", "rejectattr") else []
        for path in paths:
            if isinstance(path, nodes.Const) and isinstance(path.value, str):
                yield from (name for name in path.value.split(".") if not name.isdigit())
    yield from (node.value for node in named if isinstance(node, nodes.Const) and isinstance(node.value, str))


def _environment() -> Environment:
    jinja = _Sandbox(undefined=_Absent)
    jinja.globals.clear()  # so that a column may be called range or namespace
    jinja.filters["from_json"] = lambda text: as_cells(EXACT.decode(text)) if isinstance(text, str) and text else text
    jinja.tests["none"] = jinja.tests["undefined"] = _is_empty
    jinja.tests["defined"] = lambda value: not _is_empty(value)
    jinja.tests["number"] = lambda value: bool(NUMBER.fullmatch(str(value)))
    jinja.tests["true"], jinja.tests["false"] = (lambda value: value == 1), (lambda value: value == 0)
    return jinja


class Chooser:
    def __init__(self, key: str, settings: Choosing, ignored: Iterable[str] = ()) -> None:
        self._ignored = set(map(fold, ignored))
        self._key, self._share = f"{key}.where", settings.sample
        self._test: Callable[..., object] | None = None
        self.columns: list[str] = []  # that `where` reads
        self.keys: list[str] = []  # and what it reads inside them
        if settings.where is not None:
            jinja, source = _environment(), settings.where.strip().removeprefix("{{").removesuffix("}}")
            try:
                self._test = jinja.compile_expression(source)
                tree = jinja.parse(f"{{{{ {source} }}}}")
                self.columns, self.keys = sorted(meta.find_undeclared_variables(tree)), sorted(set(_keys_in(tree)))
            except TemplateError as error:
                raise KilnError(f"{self._key}: not a Jinja expression ({error}). {_EXAMPLE}") from None
            if "null" in self.columns or any(isinstance(call.node, nodes.Name) for call in tree.find_all(nodes.Call)):
                raise KilnError(f"{self._key}: Jinja has no null, and no functions such as len(). {_EXAMPLE}")

    def left_out(self, row: Row, number: int) -> DroppedRow | None:
        if self._test:
            try:
                if not self._test(**{name: as_cells(cell(row, name)) for name in self.columns}):
                    return DroppedRow(BY_WHERE)
            except (TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
                raise KilnError(
                    f"{self._key}: row {number}: {quoted(error)}. Mend the row, or the expression."
                ) from None
        if self._share and _content_hash(row, self._ignored) >= self._share * 2**64:
            return DroppedRow(BY_SAMPLE)
        return None


def _content_hash(row: Row, ignored: set[str]) -> int:
    """The same in any kind of file and any order of columns, so that adding rows or raising the share moves no row."""
    texts = {
        fold(name): to_json_text(value) if as_text(value) is None else as_text(value) for name, value in row.items()
    }
    content = "\0".join(f"{name}\0{text}" for name, text in sorted(texts.items()) if text and name not in ignored)
    return xxh3_64_intdigest(content.encode(errors="surrogatepass"), seed=1)
