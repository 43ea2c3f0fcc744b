"""`text` trains a document as it is. `continuation` asks for the rest of it, given its start."""

from tokenkiln.chat.messages import Chat
from tokenkiln.core.errors import DroppedRow
from tokenkiln.data.formats.base import Document, Fields, Passage, RowFormat, exchange

# Part of the recipe that `cut: words` reproduces byte for byte.
_WORDS_INSTRUCTION = "Continue the following educational text factually and coherently."
TEXT = RowFormat(
    fields=("text",), required=(("text",),), convert=lambda row: [Document(row.text("text"))], makes_chats=False
)


def _continuation(row: Fields) -> list[Chat | Passage]:
    text, options = row.text("text"), row.options
    if options.cut == "tokens":
        return [Passage(text)]
    words = text.split()
    if len(words) < options.min_words:
        raise DroppedRow("too short", f"{len(words)} words")
    words = words[: options.max_words]
    asked = int(len(words) * options.prompt_fraction)
    instruction = _WORDS_INSTRUCTION if options.instruction is None else options.instruction
    return [Chat(exchange(instruction, " ".join(words[:asked]), " ".join(words[asked:])))]


CONTINUATION = RowFormat(fields=("text",), required=(("text",),), convert=_continuation)
