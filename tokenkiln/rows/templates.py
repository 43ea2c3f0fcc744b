"""A task's Jinja templates over its rows. The row's values are data, and are never themselves rendered."""

import re
from collections.abc import Callable

from jinja2 import StrictUndefined, TemplateError, meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenkiln.config.plans import RequestKind
from tokenkiln.config.schema import Items
from tokenkiln.rows.values import EXACT, Row, as_text, cell
from tokenkiln.util.errors import KilnError
from tokenkiln.util.text import quoted

CHAT_FIELDS = ("messages", "system", "tools", "chat_template_kwargs", "documents")  # of a task's row
_EXPRESSION = re.compile(r"\{\{((?:(?!\{\{|\}\}).)*)\}\}", re.DOTALL)


def _finalize(value: object) -> object:
    """Jinja would print null as None, and true as True."""
    return as_text(value) if value is None or isinstance(value, bool) else value


_JINJA = ImmutableSandboxedEnvironment(undefined=StrictUndefined, keep_trailing_newline=True, finalize=_finalize)
_JINJA.filters["from_json"] = lambda value: EXACT.decode(value) if isinstance(value, str) else value


def _compile(source: str) -> Callable[..., object]:
    if sole := _EXPRESSION.fullmatch(source):
        return _JINJA.compile_expression(sole[1], undefined_to_none=False)
    return _JINJA.from_string(source).render


class RowTemplate:
    """Gives text or, if the template is a single {{ expression }}, that value as it is: a list stays a list."""

    def __init__(self, key: str, source: str, renamed: dict[str, str]) -> None:
        try:
            names = meta.find_undeclared_variables(_JINJA.parse(source))
            self._run = _compile(source)
        except TemplateError as error:
            raise KilnError(f"{key}: not a valid Jinja template: {error}") from None
        self._key = key
        self.columns = {name: renamed.get(name, name) for name in sorted(names - {"subtask"})}

    def __call__(self, row: Row, subtask: str) -> object:
        values = {name: cell(row, column) for name, column in self.columns.items()}
        try:
            value = self._run(subtask=subtask, **values)
            return str(value) if isinstance(value, StrictUndefined) else value
        except (TemplateError, TypeError, ValueError, LookupError, ArithmeticError, RecursionError) as error:
            raise KilnError(f"cannot fill {self._key}: {quoted(error, type(error).__name__)}") from None


def row_templates(key: str, items: Items, request: RequestKind) -> dict[str, RowTemplate]:
    names = ["text"] if request == "documents" else ["prompt", "answer", "description"]
    if request == "choices":
        names.append("choices")
    if items.family:
        names.append("family")
    if items.system and request != "documents":
        names.append("system")
    return {name: RowTemplate(f"{key}.{name}", getattr(items, name), items.fields) for name in names}


def conversation_columns(items: Items) -> list[str]:
    """Those that may hold a row's prompt as messages, if the task has no template of its own for the prompt."""
    if items.prompt != Items.prompt:
        return []
    return [items.fields["messages"]] if "messages" in items.fields else ["messages", "conversations"]


def required_columns(key: str, items: Items, request: RequestKind) -> list[list[str]]:
    """Each set of columns that is enough, the usual one first."""
    templates = row_templates(key, items, request)
    used = {name: column for template in templates.values() for name, column in template.columns.items()}
    for name in items.fields:
        if name not in {*used, "id", "family", *items.group_by, *CHAT_FIELDS}:
            raise KilnError(f"{key}.fields.{name}: no template uses it. They use: {', '.join(used)}.")

    def columns(*unneeded: str) -> list[str]:
        named = (each for name in templates if name not in unneeded for each in templates[name].columns.values())
        return list(dict.fromkeys([*named, *(items.fields.get(name, name) for name in items.group_by)]))

    # A conversation may end with its own answer.
    others = columns("prompt", "answer") if items.answer == Items.answer else columns("prompt")
    chats = [] if request == "documents" else [[column, *others] for column in conversation_columns(items)]
    return [columns(), *chats]
