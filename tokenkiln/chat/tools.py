"""Read tool definitions and tool calls as data sets write them. `calls.py` reads the calls in a model's output."""

import re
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


def calls_of(message: JsonObject) -> list[JsonObject]:
    """Return the name and the arguments of each call in a message that has been read."""
    return [call["function"] for call in message.get("tool_calls", ())]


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
