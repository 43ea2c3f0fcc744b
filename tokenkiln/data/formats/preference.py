"""`preference`: a prompt with a chosen and a rejected answer, which become two chats.

The prompt may stand apart, as text or as messages (TRL, LLaMA-Factory), inside both chats, or in both places
(UltraFeedback). Whatever the two chats start with alike is the prompt, and is not trained.
"""

import os
import re

from tokenkiln.chat.messages import Chat, Message, read_messages
from tokenkiln.core.errors import DroppedRow, KilnError
from tokenkiln.core.json_values import is_empty
from tokenkiln.data.formats.base import Fields, RowFormat, exchange
from tokenkiln.data.formats.conversations import as_messages, holds_messages, prompt_and_answer, read_history

_PROMPTS = ("prompt", "instruction", "question", "conversations", "messages")  # the first that a row has counts
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")  # as in Anthropic's HH-RLHF
_SAME = "both answers of the pair are the same"


def _pair(row: Fields) -> list[Chat]:
    answers = [as_messages(row, name, "assistant") for name in ("chosen", "rejected")]
    if not all(any(message["role"] == "assistant" for message in answer) for answer in answers):
        raise DroppedRow("empty answer")
    if prompt := _prompt(row, answers):
        chats = [_after(row, prompt, answer) for answer in answers]
    elif all(len(answer) == 1 for answer in answers):
        chats = _from_whole_texts(row, *(answer[0]["content"] for answer in answers))
    else:
        chats = answers
    if not is_empty(given := row.get("messages")):  # UltraFeedback has the chosen chat there once more
        messages = read_messages(given, "messages", row.unread)
        if messages not in answers and prompt not in (messages, messages[:-1]):
            row.put_back("messages")
    history = read_history(row)
    return _as_chats(*([*history, *chat] for chat in chats))


def _after(row: Fields, prompt: list[Message], answer: list[Message]) -> list[Message]:
    """Join an answer to its prompt. A system prompt that the answer brings along goes first."""
    if answer[0]["role"] == "system" and not any(message["role"] == "user" for message in answer):
        prompt, answer = prompt if prompt[0] == answer[0] else [answer[0], *prompt], answer[1:]
    if _SPEAKER.match(str(row.get("prompt"))):  # the space belongs to "Assistant:"
        answer = [message | {"content": message["content"].strip()} for message in answer]
    return prompt_and_answer(row, prompt, answer)


def _prompt(row: Fields, answers: list[list[Message]]) -> list[Message]:
    """Return the prompt that stands apart from the answers, or nothing."""
    name = next((name for name in _PROMPTS if row.column(name) and not is_empty(row.get(name))), None)
    if name is None or not holds_messages(row.get(name), name):
        request, given = row.text(name) if name else "", row.text("input", needed=False)
        if _SPEAKER.match(request):
            return [message for message in _transcript(request) if message["content"]]
        return exchange(request, given, "")[:1] if request or given.strip() else []
    messages = as_messages(row, name, "user")
    return messages[:-1] if messages[-1:] in [answer[-1:] for answer in answers] else messages


def _transcript(text: str) -> list[Message]:
    parts = _SPEAKER.split(text)[1:]
    roles = ("user" if speaker == "Human" else "assistant" for speaker in parts[::2])
    return [{"role": role, "content": said.strip()} for role, said in zip(roles, parts[1::2], strict=True)]


def _from_whole_texts(row: Fields, chosen: str, rejected: str) -> list[list[Message]]:
    """Find the prompt in two texts that both start with it: a transcript's turns or, as in TRL, the shared words."""
    if _SPEAKER.match(chosen) and _SPEAKER.match(rejected):
        return [_transcript(chosen), _transcript(rejected)]
    if column := row.unknown_sentence():
        raise KilnError(
            f'it has no prompt, but "{column}" may be one. Set fields: {{prompt: {column}}} or, if chosen and rejected '
            "both start with the prompt, add it to ignore_columns."
        )
    if chosen == rejected:
        raise DroppedRow(_SAME)
    shared = os.path.commonprefix([chosen, rejected])
    shared = shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)] if re.search(r"\s", shared) else shared
    if not shared.strip():
        raise DroppedRow("empty prompt", "it has no prompt, and its answers start differently")
    return [exchange(shared, "", text[len(shared) :]) for text in (chosen, rejected)]


def _as_chats(*given: list[Message]) -> list[Chat]:
    """Train what follows the messages that both conversations start with."""
    chosen, rejected = ([{k: v for k, v in message.items() if k != "weight"} for message in own] for own in given)
    if chosen == rejected:
        raise DroppedRow(_SAME)
    shared = next((i for i, (a, b) in enumerate(zip(chosen, rejected, strict=False)) if a != b), None)
    if shared is None or not chosen[shared]["role"] == rejected[shared]["role"] == "assistant":
        raise DroppedRow("the two chats do not answer the same prompt")
    if not any(message["role"] == "user" for message in chosen[:shared]):
        raise DroppedRow("empty prompt")
    prompt = [each | {"weight": 0} if each["role"] == "assistant" else each for each in chosen[:shared]]
    return [
        Chat([*map(dict, prompt), *map(dict, own[shared:])], group=repr(chosen[:shared]), pair=1, is_rejected=i == 1)
        for i, own in enumerate(given)
    ]


FORMAT = RowFormat(
    fields=("chosen", "rejected", *_PROMPTS, "input", "history"), required=(("chosen", "rejected"),), convert=_pair
)
