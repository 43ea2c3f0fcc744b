"""`text` trains a document as it is. `continuation` asks for the rest of it, given its start."""

from tokenkiln.errors import DroppedRow
from tokenkiln.formats.samples import Chat, Document, Fields, Passage, RowFormat, exchange

# Part of the recipe that `cut: words` reproduces byte for byte.
_WORDS_INSTRUCTION = "Continue the following educational text factually and coherently."


def _continuation(row: Fields) -> list[Chat | Passage]:
    text, options = row.text("text"), row.options
    if options.cut == "tokens":
        return [Passage(text)]
    words = text.split(None, max(options.max_words, options.min_words))
    if len(words) < options.min_words:
        raise DroppedRow("too short", f"{len(words)} words")
    del words[options.max_words :]
    middle = int(len(words) * options.prompt_fraction)
    instruction = _WORDS_INSTRUCTION if options.instruction is None else options.instruction
    return [Chat(exchange(instruction, " ".join(words[:middle]), " ".join(words[middle:])))]


CONTINUATION = RowFormat(("text",), (("text",),), _continuation)
TEXT = RowFormat(("text",), (("text",),), lambda row: [Document(row.text("text"))])
