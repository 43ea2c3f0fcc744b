"""Read messages as any API or data set writes them, and bring them into the form that chat templates expect.

That form is a mapping with `role`, `content` as text and, where they apply, `tool_calls` and a key for reasoning.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tokenkiln.chat import spellings
from tokenkiln.chat.tools import Tools, read_call, split_calls
from tokenkiln.core.errors import DroppedRow
from tokenkiln.core.json_values import MALFORMED, JsonObject, as_flag, is_empty, objects, take, text_of, to_json_text
from tokenkiln.core.settings import Options

NOT_TEXT = "content that is not text"

# Chat templates read any key that they like, so these stay the mappings that the user wrote.
Message = dict[str, Any]

_MAX_CALLS = 1000  # in one message
_PLAIN_ROLES = ("user", "assistant", "system")

PARTLY_TRAINED = "only a part of a message is marked for training"


@dataclass(frozen=True, slots=True)
class TeacherOnly:
    """The text of a conversation that its teachers and its writer get, and that a student never does."""

    system: str = ""  # follows the conversation's own system prompt
    context: str = ""  # stands before the first request


@dataclass(slots=True)
class Chat:
    """A conversation, with everything else that its template is given."""

    messages: list[Message]  # `weight: 0` on one leaves it untrained
    tools: Tools = None
    variables: Options = field(default_factory=dict)  # this row's own for the template, such as `documents`
    group: str | None = None  # examples with the same group stay in one split
    cut: bool = False  # the last answer is incomplete, so no terminator may follow it
    trained: Sequence[int] = ()  # the messages to train. A format leaves this to `choose_trained`
    teacher_only: TeacherOnly = TeacherOnly()
    pair: int = 0  # which of its row's preference pairs it is a half of, counted from 1
    is_rejected: bool = False


class SizedDrop(DroppedRow):
    """A drop that says what is lost: a chat whose text is still to be counted, or a number of tokens."""

    def __init__(self, reason: str, detail: str, lost: Chat | int) -> None:
        super().__init__(reason, detail)
        self.lost = lost


def read_messages(value: object, name: str, unread: set[str]) -> list[Message]:
    """Read the list of messages in the column `name`, and add the names of keys that get lost to `unread`.

    A message keeps keys that mean nothing here, since the template may read them.
    """
    if type(value) is list and all(map(_is_plain, value)):
        return list(value)
    messages: list[Message] = []
    for given in objects(value, name):
        if _is_plain(given):
            read, continues = [given], False
        else:
            read, continues = _read_entry({key: item for key, item in given.items() if item is not None}, unread)
        if messages and _is_one_turn(messages[-1], read[0], continues):
            _join(messages[-1], read.pop(0))
        messages += read
    return messages


def _is_plain(given: object) -> bool:
    if type(given) is not dict or len(given) != 2:
        return False
    return given.get("role") in _PLAIN_ROLES and type(given.get("content")) is str


def _read_entry(given: JsonObject, unread: set[str]) -> tuple[list[Message], bool]:
    """Return the messages that one entry stands for, and whether the first continues the assistant's last message."""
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


def _message(role: str, content: object, others: JsonObject, unread: set[str]) -> list[Message]:
    """Build a message. Tools' results among its parts become messages of their own, which go before it."""
    _refuse_media(others)
    trained, results = _take_flag(others), []
    calls = objects(take(others, spellings.CALLS), "tool_calls")
    for key in spellings.REASONING:
        if isinstance(given := others.get(key), dict | list):
            parts = read_parts(given if isinstance(given, list) else [given], unread)
            others[key] = parts.reasoning + parts.text
    if role == "tool":
        content = _result_text(content, unread)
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


@dataclass
class Parts:
    """The content of a message that was given as a list of parts, sorted by kind."""

    text: str = ""
    reasoning: str = ""
    calls: list[JsonObject] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    flags: set[bool] = field(default_factory=set)  # whether each part is to be trained
    after_a_call: bool = False


def _take_flag(holder: JsonObject) -> bool | None:
    """Remove the keys that say whether a message or a part is trained. Return what they say, or None."""
    if take(holder, spellings.TRAINED_IN_PART):
        raise DroppedRow(PARTLY_TRAINED)
    said = set()
    for key, trained in spellings.TRAINED_WHEN.items():
        if (value := take(holder, [key])) is not None:
            if (flag := as_flag(value)) is None:
                raise DroppedRow(MALFORMED, f"a message has {key} {value!r}; only 0 and 1 have a meaning")
            said.add(flag == trained)
    if len(said) > 1:
        raise DroppedRow(MALFORMED, "a message is marked both as trained and as not")
    return said.pop() if said else None


def _refuse_media(holder: JsonObject) -> None:
    for key, value in holder.items():
        if key in spellings.MEDIA and not is_empty(value):
            raise DroppedRow(NOT_TEXT, key)


def read_parts(content: list[object], unread: set[str]) -> Parts:
    """Sort a message's list of parts into text, reasoning, calls and results."""
    parts = Parts()
    for given in content:
        part = {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else None
        _add_part(parts, {"text": given} if part is None else part, unread)
    return parts


def _add_part(parts: Parts, part: JsonObject, unread: set[str]) -> None:
    _refuse_media(part)
    parts.flags.add(_take_flag(part) is not False)
    name = part.pop("type", None) or next((key for key in (*spellings.PARTS, *spellings.PART_VALUE) if key in part), "")
    if name in spellings.SEALED_PARTS:
        unread.add(f"content.{name}")
        return
    kind = "text" if name in spellings.PART_VALUE else spellings.PARTS.get(str(name))
    if kind is None:
        raise DroppedRow(NOT_TEXT, f"a part of type {name}" if name else f"a part with only {', '.join(part)}")
    if kind == "call":
        parts.after_a_call = True
        inner = take(part, [name, *spellings.PART_VALUE])
        parts.calls += [part] if inner is None else objects(inner, "a tool call")
        if inner is None:
            return  # its other keys are accounted for with the call
    elif kind == "result":
        if isinstance(part.get(name), dict):
            part = part.pop(name) | part
        parts.results.append(_read_result(part, unread))
    else:
        value = take(part, [*spellings.PART_VALUE, name])
        if isinstance(value, list):  # OpenAI's reasoning has parts of its own
            inner_parts = read_parts(value, unread)
            value = inner_parts.reasoning + inner_parts.text
        if kind == "reasoning" or take(part, ["thought"]):
            parts.reasoning += text_of(value, "a reasoning part", needed=False)
        else:
            if parts.after_a_call and parts.text and not parts.text[-1].isspace():
                parts.text += "\n\n"  # templates write all text before the calls
            parts.text += text_of(value, "a text part", needed=False)
            parts.after_a_call = False
    unread.update(f"content.{key}" for key, value in part.items() if not is_empty(value))


def _read_result(part: JsonObject, unread: set[str]) -> Message:
    message = {"role": "tool", "content": _result_text(take(part, spellings.RESULT), unread)}
    for key, names in (("tool_call_id", spellings.CALL_ID), ("name", ["name"])):
        if (value := take(part, names)) is not None:
            message[key] = text_of(value, key, needed=False)
    return message


def _result_text(content: object, unread: set[str]) -> str:
    """Return a tool's result as text. It may be given as text, as a list of text parts, or as any JSON value."""
    if isinstance(content, list) and content and all(map(_is_a_part, content)):
        return read_parts(content, unread).text
    return to_json_text(content) if isinstance(content, dict | list) else text_of(content, "content", needed=False)


def _is_a_part(value: object) -> bool:
    """Tell a part of a message from data in a tool's result, such as {"type": "ferry"}."""
    if not isinstance(value, dict):
        return False
    kind = str(value.get("type"))
    return (
        value.keys() == {"text"}
        or spellings.PARTS.get(kind) == "text"
        or kind.removeprefix("input_") in spellings.MEDIA
    )


def as_question(chat: Chat, system: str | None) -> tuple[Chat, Message | None]:
    """Split a conversation into a prompt and its last answer, if it has one. `system` is the default system prompt."""
    messages = [{key: value for key, value in message.items() if key != "weight"} for message in chat.messages]
    gold = messages.pop() if messages and messages[-1]["role"] == "assistant" else None
    if not any(message["role"] == "user" and message["content"].strip() for message in messages):
        raise DroppedRow("empty prompt")
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    if gold and not (gold["content"].strip() or "tool_calls" in gold):
        gold = None
    return replace(chat, messages=messages), gold


def as_teacher_sees(chat: Chat) -> Chat:
    """Copy a conversation, with its `teacher_only` text written into its messages."""
    messages, hidden = list(chat.messages), chat.teacher_only
    if hidden.context:
        messages = _before_first_request(messages, hidden.context)
    if hidden.system and messages[0]["role"] == "system":
        parts = [messages[0]["content"], hidden.system]
        messages[0] = messages[0] | {"content": "\n\n".join(filter(str.strip, parts))}
    elif hidden.system:
        messages.insert(0, {"role": "system", "content": hidden.system})
    return replace(_with_messages(chat, messages), teacher_only=TeacherOnly())


def without_system_role(chat: Chat) -> Chat:
    """Copy a conversation with its system prompt before its first request, for a template that has no such role."""
    first, *rest = chat.messages
    if first["role"] != "system" or not any(message["role"] == "user" for message in rest):
        return chat
    return _with_messages(chat, _before_first_request(rest, first["content"]))


def _before_first_request(messages: list[Message], text: str) -> list[Message]:
    at = next(i for i, message in enumerate(messages) if message["role"] == "user")
    joined = {key: f"{text}\n\n{messages[at][key]}" for key in ("content", "instruction") if key in messages[at]}
    return [*messages[:at], messages[at] | joined, *messages[at + 1 :]]


def _with_messages(chat: Chat, messages: list[Message]) -> Chat:
    """Give a conversation messages that have gained or lost a system prompt. The same turns stay trained."""
    shift = len(messages) - len(chat.messages)
    return replace(chat, messages=messages, trained=[i + shift for i in chat.trained])


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Give calls and their results the nine-character ids that some templates require."""
    named: list[Message] = []
    waiting: list[tuple[str | None, str]] = []
    count = 0
    for message in messages:
        message = dict(message)
        if calls := message.get("tool_calls"):
            waiting = [(call.get("id"), f"call{count + i:05d}") for i, call in enumerate(calls)]
            message["tool_calls"] = [call | {"id": new} for call, (_, new) in zip(calls, waiting, strict=True)]
            count += len(calls)
        elif message["role"] == "tool" and waiting:
            answered = next((pair for pair in waiting if pair[0] == message.get("tool_call_id")), waiting[0])
            waiting.remove(answered)
            message["tool_call_id"] = answered[1]
        named.append(message)
    return named
