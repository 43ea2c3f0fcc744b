"""The formats whose rows are conversations.

- `alpaca` and `prompt_answer` have one request and one answer. Either may be a list of messages, as in TRL.
- `messages` and `sharegpt` have a whole conversation, which may end in the chosen answer of a preference pair.
"""

import re
from contextlib import suppress

from tokenkiln.chat import spellings
from tokenkiln.chat.messages import Chat, Message, read_messages
from tokenkiln.core.errors import DroppedRow
from tokenkiln.core.json_values import MALFORMED, is_empty, objects, text_of, unwrap_json
from tokenkiln.data.formats.base import Fields, RowFormat, exchange

_PYTHON_LIST = re.compile(r"\[\{'(role|content|from)': ['\"]")


def holds_messages(value: object, name: str) -> bool:
    """Say whether a value holds messages, and is not plain text. In a CSV file, messages are JSON text."""
    if not isinstance(value, str):
        return isinstance(value, list | dict)
    if not value.startswith("["):
        return False
    if _PYTHON_LIST.match(value):
        raise DroppedRow(MALFORMED, f"{name} is a list in Python's notation. Save it as JSON")
    with suppress(DroppedRow):
        entries = objects(value, name)
        return bool(entries) and all(map(_is_a_message, entries))
    return False


def _is_a_message(entry: Message) -> bool:
    has_role = any(str(entry.get(key)).lower() in spellings.ROLES for key in spellings.ROLE)
    return has_role and not entry.keys().isdisjoint((*spellings.CONTENT, *spellings.CALLS))


def as_messages(row: Fields, name: str, role: str) -> list[Message]:
    """Read a field that is a list of messages, or else the text of one message with this role."""
    value = row.get(name)
    if not holds_messages(value, name):
        return [{"role": role, "content": text_of(value, name, needed=role != "assistant" or not row.answer_optional)}]
    entries = value if isinstance(value, list) else objects(value, name)
    if not any(isinstance(entry, dict) and not entry.keys().isdisjoint(spellings.ROLE) for entry in entries):
        raise DroppedRow(MALFORMED, f"{name} is a list or an object, but neither text nor messages")
    return read_messages(entries, name, row.unread)


def prompt_and_answer(row: Fields, prompt: list[Message], answer: list[Message]) -> list[Message]:
    """Join a prompt and an answer, and train only the answer. It may repeat the prompt, as `chosen` often does."""
    asked = [message for message in prompt if message["role"] != "system"]
    if len(answer) > len(asked) and any(message["role"] == "user" for message in answer):
        starts = [at for at in range(len(answer)) if answer[at : at + len(asked)] == asked]
        if starts:
            own_system = prompt[: len(prompt) - len(asked)] if answer[0]["role"] != "system" else []
            prompt, answer = own_system + answer[: starts[-1] + len(asked)], answer[starts[-1] + len(asked) :]
    if row.options.train_on != "all":
        prompt = [message | {"weight": 0} if message["role"] == "assistant" else message for message in prompt]
    return prompt + answer


def read_history(row: Fields) -> list[Message]:
    """Read the `history` field, whose earlier turns are messages, or pairs of a request and its answer."""
    if is_empty(turns := unwrap_json(row.get("history"), "history")):
        return []
    if not (isinstance(turns, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in turns)):
        return read_messages(turns, "history", row.unread)
    texts = [[text_of(text, "history", needed=False) for text in turn] for turn in turns]
    return [message for asked, answer in texts for message in exchange(asked, "", answer)]


def _alpaca(row: Fields) -> list[Chat]:
    given = row.text("input", needed=False)
    instruction, answer = row.text("instruction", needed=not given.strip()), row.text("output", not row.answer_optional)
    return [Chat(read_history(row) + exchange(instruction, given, answer))]


def _prompt_answer(row: Fields) -> list[Chat]:
    prompt, answer = as_messages(row, "prompt", "user"), as_messages(row, "answer", "assistant")
    return [Chat(read_history(row) + prompt_and_answer(row, prompt, answer))]


ALPACA = RowFormat(
    fields=("instruction", "input", "output", "history"),
    required=(("instruction", "output"),),
    convert=_alpaca,
    answer_fields=("output",),
)


PROMPT_ANSWER = RowFormat(
    fields=("prompt", "answer", "history"),
    required=(("prompt", "answer"),),
    convert=_prompt_answer,
    answer_fields=("answer",),
)


def _conversation(row: Fields, name: str) -> list[Chat]:
    messages = read_messages(row.get(name), name, row.unread)
    if is_empty(chosen := row.get("chosen")):
        return [Chat(messages)]
    if not messages and is_empty(row.get("prompt")):
        return [Chat(read_messages(chosen, "chosen", row.unread))]
    if not messages:
        return [
            Chat(prompt_and_answer(row, as_messages(row, "prompt", "user"), as_messages(row, "chosen", "assistant")))
        ]
    return [Chat(_with_chosen(row, messages, as_messages(row, "chosen", "assistant")))]


def _with_chosen(row: Fields, messages: list[Message], chosen: list[Message]) -> list[Message]:
    if chosen[: len(messages)] == messages:
        return chosen
    if messages[-1]["role"] != "assistant":
        return messages + chosen
    if messages[-len(chosen) :] != chosen:  # the conversation has another answer already
        row.put_back("chosen")
    return messages


def _conversation_format(name: str) -> RowFormat:
    return RowFormat(
        fields=(name, "chosen", "prompt"),
        required=((name,), ("chosen",)),
        convert=lambda row: _conversation(row, name),
        answer_fields=(),
    )


MESSAGES, SHAREGPT = _conversation_format("messages"), _conversation_format("conversations")
