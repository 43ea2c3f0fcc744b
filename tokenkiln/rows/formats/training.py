"""Which messages of a conversation are trained, and how many examples it makes."""

import dataclasses

from tokenkiln.config.schema import Formatting
from tokenkiln.rows.formats import spellings
from tokenkiln.rows.formats.samples import MALFORMED, Chat, Message
from tokenkiln.util.errors import DroppedRow

NO_ANSWER = "no answer to train on"


def examples_of(chat: Chat, options: Formatting) -> list[Chat]:
    """The conversation with its `trained` set or, with `split_turns`, its start up to each trained message."""
    messages = chat.messages
    if options.system and not (messages and messages[0]["role"] == "system"):
        messages.insert(0, {"role": "system", "content": options.system})
    answers, trained = [], []
    for i, message in enumerate(messages):
        role, content, wanted = message["role"], message["content"], message.pop("weight", 1)
        if not wanted and options.train_on == "all":
            raise DroppedRow(MALFORMED, f"message {i + 1} has weight 0, but train_on is all")
        is_blank = (not content or content.isspace()) and "tool_calls" not in message
        if is_blank and wanted and role in ("user", "assistant"):
            raise DroppedRow("empty answer" if role == "assistant" else "empty prompt", f"message {i + 1}")
        if role == "assistant":
            answers.append(i)
            if wanted:
                trained.append(i)
            if options.reasoning_as:
                _rename_reasoning(message, options.reasoning_as)
    if options.train_on == "last":
        trained = [i for i in trained if i == answers[-1]]
    if not trained and not (messages and options.train_on == "all"):
        raise DroppedRow(NO_ANSWER)
    if not options.split_turns:
        chat.trained = trained
        return [chat]
    # Conversations that open alike give one example twice. Grouping by the opening keeps all of them on one side.
    group = chat.group or repr(messages[: answers[0] + 1])
    return [
        dataclasses.replace(
            chat, messages=messages[: i + 1], trained=[i], group=group, cut=chat.cut and i == answers[-1]
        )
        for i in trained
    ]


def _rename_reasoning(message: Message, wanted: str) -> None:
    for key in spellings.REASONING:
        if key in message and not message.get(wanted):
            message[wanted] = message.pop(key)
