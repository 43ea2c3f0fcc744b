"""`messages`: chats in the OpenAI and transformers style, brought to the one form that templates expect."""

import json

from tokenkiln.rows.formats.samples import MALFORMED, Chat, Fields, Message, RowFormat, text_of, unwrap_json
from tokenkiln.rows.values import Row
from tokenkiln.util.errors import DroppedRow

_ROLES = {
    "system": "system",
    "developer": "developer",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "function": "tool",
    "function_response": "tool",
    "observation": "tool",
    "ipython": "tool",
}
_MAX_CALLS = 1000  # in one message


def objects(value: object, name: str) -> list[Row]:
    """A list of objects. The list or its objects may be JSON text, and a single object needs no list around it."""
    value = unwrap_json(value, name)
    if value is None:
        return []
    items = [unwrap_json(item, name) for item in (value if isinstance(value, list) else [value])]
    if not all(isinstance(item, dict) for item in items):
        raise DroppedRow(MALFORMED, f"{name} is not a list of objects")
    return items


def _call(call: Row) -> Row:
    function = call.get("function", call)
    if not isinstance(function, dict) or not isinstance(function.get("name"), str) or not function["name"]:
        raise DroppedRow(MALFORMED, "a tool call has no name")
    arguments = unwrap_json(function.get("arguments", function.get("parameters")), "a tool call's arguments")
    named = {"id": text_of(call["id"], "id", needed=False)} if call.get("id") is not None else {}
    return named | {"type": "function", "function": {"name": function["name"], "arguments": arguments or {}}}


def _join_parts(message: Message) -> None:
    texts, reasoning, calls = [], [], []
    for part in message["content"]:
        part = part if isinstance(part, dict) else {"text": part}
        kind = str(part.get("type", "text"))
        value = next((part[key] for key in ("text", "value", kind) if part.get(key) is not None), None)
        if kind in ("text", "input_text", "output_text"):
            texts.append(text_of(value, "a text part", needed=False))
        elif kind in ("reasoning", "thinking"):
            reasoning.append(text_of(value, "a reasoning part", needed=False))
        elif kind == "tool_call":
            calls += objects(value, "a tool call")
        else:
            raise DroppedRow("content that is not text", f"a part of type {kind}")
    message["content"] = "".join(texts)
    if reasoning:
        message["reasoning_content"] = "".join(reasoning)
    if calls:
        message["tool_calls"] = calls


def normalize(raw: Row, reasoning_as: str | None) -> Message:
    message = {key: value for key, value in raw.items() if value is not None}
    role = str(message.get("role", "")).strip().lower()
    if role not in _ROLES:
        raise DroppedRow("unknown role", f'"{role}"' if role else f"a message has only {', '.join(message)}")
    message["role"], content = _ROLES[role], message.get("content")
    typed = isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)
    if message["role"] == "tool" and isinstance(content, dict | list) and not typed:
        message["content"] = json.dumps(content, ensure_ascii=False)
    elif isinstance(content, list):
        _join_parts(message)
    message["content"] = text_of(message.get("content"), "content", needed=False)
    calls = objects(message.pop("tool_calls", None) or message.pop("function_call", None), "tool_calls")
    if len(calls) > _MAX_CALLS or (calls and message["role"] != "assistant"):
        raise DroppedRow(MALFORMED, f"a {role} message has {len(calls)} tool calls")
    if calls:
        message["tool_calls"] = [_call(call) for call in calls]
    for key in ("reasoning_content", "thinking", "reasoning"):
        if reasoning_as and key in message:
            message[reasoning_as] = message.pop(key)
    return message


def _convert(row: Fields) -> list[Chat]:
    messages = [normalize(raw, row.options.reasoning_as) for raw in objects(row.get("messages"), "messages")]
    return [Chat(messages, objects(row.get("tools"), "tools") or None)]


FORMAT = RowFormat(("messages", "tools"), (("messages",),), _convert)
