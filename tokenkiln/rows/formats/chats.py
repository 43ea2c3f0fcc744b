"""`messages` and `sharegpt`: whole conversations, which may end in the chosen side of a preference pair."""

from tokenkiln.rows.formats.messages import read_messages
from tokenkiln.rows.formats.pairs import answered, as_messages
from tokenkiln.rows.formats.samples import Chat, Fields, Message, RowFormat, is_empty


def _convert(row: Fields, name: str) -> list[Chat]:
    messages = read_messages(row.get(name), name, row.unread)
    if is_empty(chosen := row.get("chosen")):
        return [Chat(messages)]
    if not messages and is_empty(row.get("prompt")):
        return [Chat(read_messages(chosen, "chosen", row.unread))]
    if not messages:
        return [Chat(answered(row, as_messages(row, "prompt", "user"), as_messages(row, "chosen", "assistant")))]
    return [Chat(_with_chosen(row, messages, as_messages(row, "chosen", "assistant")))]


def _with_chosen(row: Fields, messages: list[Message], chosen: list[Message]) -> list[Message]:
    if chosen[: len(messages)] == messages:
        return chosen
    if messages[-1]["role"] != "assistant":
        return messages + chosen
    if messages[-len(chosen) :] != chosen:  # the conversation has another answer already
        row.put_back("chosen")
    return messages


def _format(name: str) -> RowFormat:
    return RowFormat(
        (name, "chosen", "prompt"), ((name,), ("chosen",)), lambda row: _convert(row, name), answer_fields=()
    )


MESSAGES, SHAREGPT = _format("messages"), _format("conversations")
