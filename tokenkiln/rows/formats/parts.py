"""A message's content as a list of parts: texts, reasoning, tool calls and their results."""

from dataclasses import dataclass, field

from tokenkiln.rows.formats import spellings
from tokenkiln.rows.formats.samples import MALFORMED, NOT_TEXT, Message, as_flag, is_empty, objects, take, text_of
from tokenkiln.rows.values import Row, to_json_text
from tokenkiln.util.errors import DroppedRow

PARTLY_TRAINED = "only a part of a message is marked for training"


@dataclass
class Parts:
    text: str = ""
    reasoning: str = ""
    calls: list[Row] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    flags: set[bool] = field(default_factory=set)  # whether each part is to be trained
    after_a_call: bool = False


def take_flag(holder: Row) -> bool | None:
    """Removes the keys that say whether a message or a part is trained, and gives what they say."""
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


def refuse_media(holder: Row) -> None:
    for key, value in holder.items():
        if key in spellings.MEDIA and not is_empty(value):
            raise DroppedRow(NOT_TEXT, key)


def read_parts(content: list[object], unread: set[str]) -> Parts:
    parts = Parts()
    for given in content:
        part = {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else None
        _add(parts, {"text": given} if part is None else part, unread)
    return parts


def _add(parts: Parts, part: Row, unread: set[str]) -> None:
    refuse_media(part)
    parts.flags.add(take_flag(part) is not False)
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
        parts.results.append(_result(part, unread))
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


def _result(part: Row, unread: set[str]) -> Message:
    message = {"role": "tool", "content": result_text(take(part, spellings.RESULT), unread)}
    for key, names in (("tool_call_id", spellings.CALL_ID), ("name", ["name"])):
        if (value := take(part, names)) is not None:
            message[key] = text_of(value, key, needed=False)
    return message


def result_text(content: object, unread: set[str]) -> str:
    """A tool's result is text, a list of text parts, or any other JSON value, which is written out."""
    if isinstance(content, list) and content and all(map(_is_a_part, content)):
        return read_parts(content, unread).text
    return to_json_text(content) if isinstance(content, dict | list) else text_of(content, "content", needed=False)


def _is_a_part(value: object) -> bool:
    """A result such as [{"type": "ferry"}] is data."""
    if not isinstance(value, dict):
        return False
    kind = str(value.get("type"))
    return (
        value.keys() == {"text"}
        or spellings.PARTS.get(kind) == "text"
        or kind.removeprefix("input_") in spellings.MEDIA
    )
