"""`sharegpt`: turns with `from` and `value`, including `function_call` and `observation`."""

from tokenkiln.rows.formats.messages import normalize, objects
from tokenkiln.rows.formats.samples import Chat, Fields, Message, RowFormat
from tokenkiln.rows.values import Row

_KEYS = {"from": "role", "value": "content"}


def _message(turn: Row) -> Message:
    message = {_KEYS.get(key, key): value for key, value in turn.items()}
    if str(message.get("role")).strip().lower() == "function_call":
        message |= {"role": "assistant", "content": "", "tool_calls": message.get("content")}
    return message


def _convert(row: Fields) -> list[Chat]:
    turns = objects(row.get("conversations"), "conversations")
    messages = [normalize(_message(turn), row.options.reasoning_as) for turn in turns]
    system = row.text("system", needed=False)
    if system.strip() and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, {"role": "system", "content": system})
    tools = [
        tool if "function" in tool else {"type": "function", "function": tool}
        for tool in objects(row.get("tools"), "tools")
    ]
    return [Chat(messages, tools or None)]


FORMAT = RowFormat(("conversations", "system", "tools"), (("conversations",),), _convert)
