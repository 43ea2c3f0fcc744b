"""`text` trains a document as it is. `continuation` asks for the rest of it, given its start."""

from tokenkiln.rows.formats.samples import Chat, Document, Fields, Passage, RowFormat, exchange
from tokenkiln.util.errors import DroppedRow

# Part of the recipe that `cut: words` reproduces byte for byte.
_WORDS_INSTRUCTION = "Continue the following educational text factually and coherently."


def _continuation(row: Fields) -> list[Chat | Passage]:
    text, options = row.text("text"), row.options
    if options.cut == "tokens":
        return [Passage(text)]
    from tokenkiln.rows.formats.words import single_spaced  # it needs numpy, which `configure` does without

    data, spaces = single_spaced(text)
    if len(spaces) + 1 < options.min_words:
        raise DroppedRow("too short", f"{len(spaces) + 1} words")
    kept = min(len(spaces) + 1, options.max_words)
    asked = int(kept * options.prompt_fraction)
    # spaces[n - 1] is the space after the first n words.
    end = spaces[kept - 1] if kept <= len(spaces) else len(data)
    middle = int(spaces[asked - 1]) if asked else -1
    given = data[: max(middle, 0)].decode(errors="surrogatepass")
    answer = data[middle + 1 : end].decode(errors="surrogatepass")
    instruction = _WORDS_INSTRUCTION if options.instruction is None else options.instruction
    return [Chat(exchange(instruction, given, answer))]


CONTINUATION = RowFormat(("text",), (("text",),), _continuation)
TEXT = RowFormat(("text",), (("text",),), lambda row: [Document(row.text("text"))], makes_chats=False)
