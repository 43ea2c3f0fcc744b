"""Read tool definitions and tool calls, from data sets and from a model's output.

Calls in a model's output are found in these notations. The text is only parsed, and never run.

    {"name": "rain", "arguments": {"town": "Cork"}}                    Qwen, Llama, Hermes, Mistral
    <function=rain><parameter=town>Cork</parameter></function>         Qwen3.5 and Qwen3-Coder
    rain<arg_key>town</arg_key><arg_value>Cork</arg_value>             GLM
    rain[ARGS]{"town": "Cork"}, and other marks between the two        Mistral, DeepSeek, gpt-oss
    [rain(town="Cork")]                                                Llama 4, LFM
"""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from tokenkiln.chat import spellings
from tokenkiln.core.errors import DroppedRow
from tokenkiln.core.json_values import (
    EXACT_DECODER,
    MALFORMED,
    JsonObject,
    is_empty,
    objects,
    take,
    text_of,
    unwrap_json,
)

Tools = list[dict[str, Any]] | None


_CALL_TAGS = re.compile(r"</?tool_call>")
_JSON_START = re.compile(r'(?:\[\s*)?\{\s*"')
_MOST_STARTS = 20  # tried in one text
_MAY_BE_NULL = ("default", "const")  # in a JSON schema

_Found = tuple[int, str, JsonObject]  # where a call starts, its function's name and its arguments
_MOST_TRIED = 200  # places in one text
_TAGGED = re.compile(r"<function=([^<>\s]+)>(?!\s*\{)|([\w.-]{1,200})\s*(?=<arg_key>)")
_PARAMETER = re.compile(
    r"\s*(?:<parameter=([^<>]+)>\n?(.*?)\n?</parameter>|<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>)",
    re.DOTALL,
)
_MARKS = r"(?:<[^<>\s]{1,40}>|\[[A-Z_]{1,20}\]|```(?:json)?|[\s>:]|json|commentary)"
_OPENING = re.compile(rf"(?:{_MARKS}|[\[,]|assistant|function(?==|<)|<function=|to=functions\.)*\Z")


def read_call(given: JsonObject, unread: set[str]) -> JsonObject:
    """Bring a data set's tool call into the form that templates expect. Add its unused keys to `unread`."""
    call = dict(given)
    call.pop("type", None)
    function = call
    if call.get("function") is not None:
        function = dict(objects(call.pop("function"), "a tool call")[0]) if call["function"] else {}
    name = function.pop("name", None)
    if not isinstance(name, str) or not name:
        raise DroppedRow(MALFORMED, "a tool call has no name")
    arguments = unwrap_json(take(function, spellings.ARGUMENTS), "a tool call's arguments")
    arguments = unwrap_json(arguments, "a tool call's arguments")  # some files encode them twice
    if not (is_empty(arguments) or isinstance(arguments, dict)):
        raise DroppedRow(MALFORMED, "a tool call's arguments are not an object")
    identity = take(call, spellings.CALL_ID)
    left = [key for key, value in (call | function).items() if not is_empty(value)]
    unread.update(f"tool_calls.{key}" for key in left)
    named = {} if identity is None else {"id": text_of(identity, "id", needed=False)}
    return named | {"type": "function", "function": {"name": name, "arguments": arguments or {}}}


def split_calls(value: object) -> tuple[str, list[JsonObject]]:
    """Split the content of a turn that holds calls as JSON into the text before the calls, and the calls."""
    if not isinstance(value, str):
        return "", objects(value, "a tool call")
    after_reasoning = value.rfind("</think>") + 1
    for _, start in zip(range(_MOST_STARTS), _JSON_START.finditer(value, after_reasoning), strict=False):
        if calls := _json_values(_CALL_TAGS.sub("", value[start.start() :])):
            before = value[: start.start()].rstrip().removesuffix("<tool_call>").rstrip()
            return before, [call for found in calls for call in objects(found, "a tool call")]
    return "", objects(value, "a tool call")


def _json_values(text: str) -> list[object]:
    """Parse a text that is only JSON values, one after another. Return an empty list for any other text."""
    values = []
    while text := text.lstrip():
        try:
            value, end = EXACT_DECODER.raw_decode(text)
        except (ValueError, RecursionError):
            return []
        values.append(value)
        text = text[end:]
    return values


def read_tools(value: object, wrap_bare: bool) -> list[JsonObject]:
    """Read tool definitions. With `wrap_bare`, {"name": ...} becomes {"type": "function", "function": ...}."""
    tools = []
    for given in objects(value, "tools"):
        tool = {"parameters" if key in spellings.SCHEMA else key: item for key, item in given.items()}
        from_another_api = tool.keys() != given.keys() or tool.get("type") == "function"
        if tool.get("function") is None and (wrap_bare or from_another_api):
            tool = {"type": "function", "function": {key: item for key, item in tool.items() if key != "type"}}
        tools.append(tool)
    return tools


def without_padding(tools: list[JsonObject], messages: list[JsonObject]) -> list[JsonObject]:
    """Remove the null keys that Parquet and pandas add to every object, and return the cleaned tools.

    The calls in `messages` are cleaned in place. A null argument stays if its tool declares that argument.
    """
    cleaned = [_without_nulls(tool) for tool in tools]
    functions = [tool.get("function", tool) for tool in cleaned]
    schemas = {str(f.get("name")): f.get("parameters") for f in functions if isinstance(f, dict)}
    for message in messages:
        for call in message.get("tool_calls", ()):
            function = call["function"]
            function["arguments"] = _declared(function["arguments"], schemas.get(function["name"]))
    return cleaned


def _without_nulls(schema: JsonObject, names_properties: bool = False) -> JsonObject:
    kept = {}
    for key, value in schema.items():
        if key in _MAY_BE_NULL and not names_properties:
            kept[key] = value
        elif isinstance(value, dict):
            kept[key] = _without_nulls(value, key == "properties" and not names_properties)
        elif isinstance(value, list):
            kept[key] = [_without_nulls(item) if isinstance(item, dict) else item for item in value]
        elif value is not None:
            kept[key] = value
    return kept


def _declared(value: object, schema: object) -> object:
    if not isinstance(schema, dict):
        return value
    if isinstance(value, list):
        return [_declared(item, schema.get("items")) for item in value]
    properties = schema.get("properties")
    if not (isinstance(value, dict) and isinstance(properties, dict)):
        return value
    return {
        key: _declared(item, properties.get(key))
        for key, item in value.items()
        if item is not None or key in properties
    }


def _json_at(text: str, start: int) -> tuple[object, int]:
    try:
        return EXACT_DECODER.raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, start


def _as_json(text: str, schemas: dict[str, JsonObject]) -> Iterator[_Found]:
    end = 0
    for brace in islice(re.finditer(r'\{\s*"', text), _MOST_TRIED):
        if brace.start() < end:
            continue
        value, end = _json_at(text, brace.start())
        if isinstance(value, dict) and isinstance(value.get("function"), dict):
            value = value["function"]
        if not (isinstance(value, dict) and isinstance(name := value.get("name"), str)):
            continue
        arguments = next((value[key] for key in spellings.ARGUMENTS if key in value), None)
        if isinstance(arguments, str):
            arguments = _json_at(arguments.strip(), 0)[0]
        if isinstance(arguments, dict) or (value.keys() == {"name"} and name in schemas):
            yield brace.start(), name, arguments if isinstance(arguments, dict) else {}


def _as_tags(text: str, schemas: dict[str, JsonObject]) -> Iterator[_Found]:
    end = 0
    for opening in islice(_TAGGED.finditer(text), _MOST_TRIED):
        if opening.start() < end:
            continue
        name, arguments, end = opening[1] or opening[2], {}, opening.end()
        while found := _PARAMETER.match(text, end):
            key, written, end = found[1] or found[3], found[2] or found[4] or "", found.end()
            value, parsed_to = _json_at({"True": "true", "False": "false"}.get(written, written), 0)
            declared = schemas.get(name, {}).get(key)
            is_text = isinstance(declared, dict) and declared.get("type") == "string"
            arguments[key] = written if is_text or parsed_to < len(written) or not written else value
        yield opening.start(), name, arguments


def _as_name_then_json(text: str, schemas: dict[str, JsonObject]) -> Iterator[_Found]:
    names = "|".join(map(re.escape, sorted(schemas, key=len, reverse=True)))
    for found in (
        islice(re.finditer(rf"(?<![\w\"])({names}){_MARKS}{{0,12}}(?=\{{)", text), _MOST_TRIED) if names else ()
    ):
        if isinstance(arguments := _json_at(text, found.end())[0], dict):
            yield found.start(), found[1], arguments


def _as_python(text: str, schemas: dict[str, JsonObject]) -> Iterator[_Found]:
    if not (found := re.search(r"\[\s*[\w.]+\(", text)):
        return
    with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        listed = ast.parse(text[found.start() : text.rindex("]") + 1], mode="eval").body
        for call in listed.elts if isinstance(listed, ast.List) else ():
            if isinstance(call, ast.Call) and not call.args and (name := ast.unparse(call.func)) in schemas:
                yield found.start(), name, {str(word.arg): ast.literal_eval(word.value) for word in call.keywords}


def find_calls(text: str, tools: Tools) -> tuple[str, list[JsonObject]]:
    """Return the text before the calls in a model's output, and each call's `name` and `arguments`."""
    schemas = {}
    for tool in tools or ():
        function = tool.get("function") or tool
        schemas[str(function.get("name"))] = (function.get("parameters") or {}).get("properties") or {}
    # A call's own arguments may look like a call in another notation, so the one that starts first counts.
    readings = [list(notation(text, schemas)) for notation in (_as_json, _as_tags, _as_name_then_json, _as_python)]
    if not (found := min(filter(None, readings), key=lambda calls: calls[0][0], default=None)):
        return text, []
    before = text[: found[0][0]]
    marks = _OPENING.search(before, max(0, len(before) - 200))
    return before[: marks.start() if marks else None], [{"name": name, "arguments": given} for _, name, given in found]
