"""A task's row as a conversation, read as a source's rows are."""

from dataclasses import replace

from tokenkiln.config.schema import Formatting
from tokenkiln.rows.formats.converter import Converter
from tokenkiln.rows.formats.questions import as_question
from tokenkiln.rows.formats.samples import Chat, Message, is_empty, objects
from tokenkiln.rows.formats.tools import read_call, split_calls
from tokenkiln.rows.values import Row
from tokenkiln.util.errors import DroppedRow


class ChatReader:
    def __init__(self) -> None:
        self._converters = {name: Converter(Formatting(format=name)) for name in ("messages", "sharegpt")}

    def __call__(self, messages: object, beside: Row) -> Chat:
        """`beside` has the row's system prompt, tools and variables."""
        is_sharegpt = any("from" in message for message in objects(messages, "messages"))
        name, column = ("sharegpt", "conversations") if is_sharegpt else ("messages", "messages")
        (sample,), _ = self._converters[name]({column: messages, **beside})
        if isinstance(sample, DroppedRow):
            raise sample
        assert isinstance(sample, Chat)
        return sample


def questions_in(chat: Chat, at_each_call: bool) -> list[tuple[Chat, Message | None]]:
    """Each prompt with its gold answer: the last one, or each one that calls a tool."""
    ends = [end for end, message in enumerate(chat.messages, 1) if at_each_call and "tool_calls" in message]
    if not ends or chat.messages[-1]["role"] == "user":
        ends = [len(chat.messages)]
    return [as_question(replace(chat, messages=chat.messages[:end]), None) for end in ends]


def calls_in(answer: object) -> list[Row]:
    """From a call, a list of calls or an assistant's message, or from the JSON text of any of these."""
    if is_empty(answer):
        return []
    given = split_calls(answer)[1]
    if given and all("role" in each or "tool_calls" in each for each in given):
        given = [call for message in given for call in objects(message.get("tool_calls"), "tool_calls")]
    return [read_call(call, set())["function"] for call in given]
