"""A Python file reduced to what can shape a result, and the modules that it imports."""

import ast
from collections.abc import Iterator

from tokenkiln.util.files import digest

_ONLY_SPEAK = ("say", "warn", "progress", "KilnError", "Mistake")  # their arguments are words for the terminal


class _Reducer(ast.NodeTransformer):
    def __init__(self, docstrings_matter: bool) -> None:
        self._docstrings_matter = docstrings_matter

    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        if isinstance(node.value, ast.Constant) and not self._docstrings_matter:
            return None
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Name) and node.func.id in _ONLY_SPEAK:
            node.args = []
        return self.generic_visit(node)

    def visit_If(self, node: ast.If) -> ast.AST:
        if isinstance(node.test, ast.Name) and node.test.id == "TYPE_CHECKING":
            node.body = []
        return self.generic_visit(node)


def _plain(node: object) -> object:
    """`ast.dump` differs between releases of Python, which add empty fields. A teammate's hash must not."""
    if isinstance(node, ast.JoinedStr):
        node.values = [part for part in node.values if getattr(part, "value", None) != ""]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AST):
        return [type(node).__name__, {name: _plain(part) for name, part in ast.iter_fields(node) if part}]
    return [_plain(part) for part in node] if isinstance(node, list) else node


def _imports(tree: ast.AST) -> Iterator[str]:
    """A relative one keeps its dots. `from a import b` gives a.b, whether or not b is a module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = "." * node.level + (f"{node.module}." if node.module else "")
            yield from (base + alias.name for alias in node.names)


def reduce_source(source: bytes) -> tuple[str, list[str]]:
    """A hash that ignores layout, comments, docstrings and the wording of messages; and the imported names."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # the stage that imports it will say so
        return digest(source.hex()), []
    names = {getattr(node, "attr", None) or getattr(node, "id", None) for node in ast.walk(tree)}
    tree = _Reducer(docstrings_matter=not names.isdisjoint(("__doc__", "getdoc"))).visit(tree)
    return digest(_plain(tree)), sorted(set(_imports(tree)))
