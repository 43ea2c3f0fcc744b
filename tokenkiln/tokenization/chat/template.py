"""Jinja as transformers sets it up, but with a fixed date and without importing transformers."""

import json
from datetime import datetime
from functools import lru_cache
from typing import NoReturn

import jinja2
import jinja2.ext
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenkiln.config.schema import Template
from tokenkiln.rows.formats.samples import Message, Tools
from tokenkiln.util.errors import DroppedRow, KilnError

REFUSED = "the template refuses it"
NO_CHAT_TEMPLATE = (
    "template: the tokenizer has no chat template. "
    "Set template to instruction, alpaca or raw, or name a file in tokenizer.chat_template."
)
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_COUNTERS = frozenset(("first", "last", "index", "index0"))


class _Generation(jinja2.ext.Extension):
    """Accepts {% generation %} blocks and ignores them: many mark the header too, and most templates have none."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    """The same rules, with a short cut for `message.role` and `loop.first`, whose checks took most of a render."""

    def getattr(self, obj: object, attribute: str) -> object:
        if type(obj) is dict and attribute in obj and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute]
        if type(obj) is LoopContext and attribute in _LOOP_COUNTERS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


@lru_cache(maxsize=32)
def compile_template(source: str) -> jinja2.Template:
    extensions = [_Generation, jinja2.ext.loopcontrols]
    environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = _to_json
    try:
        template = environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise KilnError(f"template: line {error.lineno} of the template is not valid Jinja: {error.message}") from None
    template.globals = dict(template.globals)  # a ChainMap, which every render would walk
    return template


class ChatTemplate:
    def __init__(self, settings: Template, own_templates: dict[str, str], named_tokens: dict[str, str]) -> None:
        sources = {"default": settings.jinja} if settings.jinja else own_templates
        if "default" not in sources:
            raise KilnError(NO_CHAT_TEMPLATE)
        self.source = sources["default"]
        self._plain, self._with_tools = map(compile_template, (self.source, sources.get("tool_use", self.source)))
        helpers = {"raise_exception": _refuse, "strftime_now": datetime.fromisoformat(settings.date).strftime}
        self._variables = {**self._plain.globals, **helpers, "documents": None, **named_tokens, **settings.args}

    def render(self, messages: list[Message], tools: Tools = None, ask: bool = False) -> str:
        """With `ask`, end with the header that prompts the assistant to answer."""
        template = self._with_tools if tools else self._plain
        variables = {"tools": None, **self._variables, "messages": messages, "add_generation_prompt": ask}
        if tools:
            variables["tools"] = tools
        try:
            # Template.render, less its merging of globals on every call, which is most of a short template's time.
            return "".join(template.root_render_func(template.new_context(variables, shared=True)))
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise DroppedRow(REFUSED, str(error)[:300]) from None
