"""A list of messages as any API or data set writes it, brought to the one form that chat templates expect."""

from tokenkiln.rows.formats import spellings
from tokenkiln.rows.formats.parts import PARTLY_TRAINED, read_parts, refuse_media, result_text, take_flag
from tokenkiln.rows.formats.samples import MALFORMED, Message, is_empty, objects, take, text_of
from tokenkiln.rows.formats.tools import read_call, split_calls
from tokenkiln.rows.values import Row
from tokenkiln.util.errors import DroppedRow

_MAX_CALLS = 1000  # in one message
_PLAIN_ROLES = ("user", "assistant", "system")


def read_messages(value: object, name: str, unread: set[str]) -> list[Message]:
    """Keys that mean nothing here stay in their message, since the template may read them."""
    if type(value) is list and all(map(_is_plain, value)):
        return list(value)
    messages: list[Message] = []
    for given in objects(value, name):
        if _is_plain(given):
            read, continues = [given], False
        else:
            read, continues = _read({key: item for key, item in given.items() if item is not None}, unread)
        if messages and _is_one_turn(messages[-1], read[0], continues):
            _join(messages[-1], read.pop(0))
        messages += read
    return messages


def _is_plain(given: object) -> bool:
    if type(given) is not dict or len(given) != 2:
        return False
    return given.get("role") in _PLAIN_ROLES and type(given.get("content")) is str


def _read(given: Row, unread: set[str]) -> tuple[list[Message], bool]:
    """The messages that one entry stands for, and whether the first continues the assistant's message before it."""
    role = str(take(given, spellings.ROLE) or "").strip().lower()
    if not role and given.get("type") in spellings.PARTS:  # an item of OpenAI's Responses: a part with no message
        return _message("assistant", [given], {}, unread), spellings.PARTS[given["type"]] == "call"
    if given.get("type") == "message":
        del given["type"]
    content = take(given, spellings.CONTENT)
    if role in spellings.CALL_ROLES:
        text, given["tool_calls"] = split_calls(content)
        return _message("assistant", text, given, unread), spellings.CALL_ROLES[role]
    if role not in spellings.ROLES:
        raise DroppedRow("unknown role", f'"{role}"' if role else "a message has no role")
    return _message(spellings.ROLES[role], content, given, unread), False


def _message(role: str, content: object, others: Row, unread: set[str]) -> list[Message]:
    """Results among its parts become messages of their own, before it."""
    refuse_media(others)
    trained, results = take_flag(others), []
    calls = objects(take(others, spellings.CALLS), "tool_calls")
    if role == "tool":
        content = result_text(content, unread)
    elif isinstance(content, list):
        parts = read_parts(content, unread)
        if role == "assistant" and False in parts.flags:
            if True in parts.flags:
                raise DroppedRow(PARTLY_TRAINED)
            trained = False
        if parts.reasoning:
            others["reasoning_content"] = text_of(others.get("reasoning_content"), "reasoning", False) + parts.reasoning
        content, calls, results = parts.text, parts.calls + calls, parts.results
    if len(calls) > _MAX_CALLS or (calls and role != "assistant"):
        raise DroppedRow(MALFORMED, f"a {role} message has {len(calls)} tool calls")

    message: Message = {"role": role, "content": text_of(content, "content", needed=False)}
    message |= {key: value for key, value in others.items() if not is_empty(value) or key in spellings.REASONING}
    if calls:
        message["tool_calls"] = [read_call(call, unread) for call in calls]
    if trained is False:
        message["weight"] = 0
    elif trained and role != "assistant":
        unread.add(f"messages.weight of a {role}")
    only_results = results and not (message["content"].strip() or calls or _reasoning(message))
    if only_results:
        unread.update(f"messages.{key}" for key in message.keys() - {"role", "content", "weight"})
    return results if only_results else [*results, message]


def _reasoning(message: Message) -> bool:
    return any(message.get(key) for key in spellings.REASONING)


def _is_one_turn(earlier: Message, later: Message, continues: bool) -> bool:
    if not earlier["role"] == later["role"] == "assistant" or earlier.get("weight") != later.get("weight"):
        return False
    only_reasoning = not earlier["content"] and "tool_calls" not in earlier and _reasoning(earlier)
    return (continues or only_reasoning) and not _reasoning(later)


def _join(earlier: Message, later: Message) -> None:
    earlier["content"] += later.pop("content")
    if "tool_calls" in later:
        earlier["tool_calls"] = earlier.get("tool_calls", []) + later.pop("tool_calls")
    earlier |= later
