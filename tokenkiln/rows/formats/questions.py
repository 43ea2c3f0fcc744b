"""A conversation as a question for a model: all but its last answer, which becomes the gold one."""

from dataclasses import replace

from tokenkiln.rows.formats.samples import Chat, Message
from tokenkiln.util.errors import DroppedRow


def as_question(chat: Chat, system: str | None) -> tuple[Chat, Message | None]:
    """`system` is for a conversation that has no system prompt."""
    messages = [{key: value for key, value in message.items() if key != "weight"} for message in chat.messages]
    gold = messages.pop() if messages and messages[-1]["role"] == "assistant" else None
    if not any(message["role"] == "user" and message["content"].strip() for message in messages):
        raise DroppedRow("empty prompt")
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    if gold and not (gold["content"].strip() or "tool_calls" in gold):
        gold = None
    return replace(chat, messages=messages), gold
