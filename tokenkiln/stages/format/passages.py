"""Cuts documents into a prompt and its continuation at a token boundary, keeping every character."""

import numpy as np

from tokenkiln.config.plans import FormatPlan
from tokenkiln.rows.formats.samples import Passage, Sample, exchange
from tokenkiln.tokenization.tokenizer import Tokenizer
from tokenkiln.util.errors import DroppedRow

_CHARS_PER_TOKEN = 32  # far above any real average: text past max_tokens times this is not worth tokenizing


def cut_passages(samples: list[Sample], plan: FormatPlan, tokenizer: Tokenizer) -> list[Sample]:
    limit, options = plan.format.max_tokens, plan.formatting
    instruction = plan.template.continue_instruction if options.instruction is None else options.instruction
    passages = {i: sample for i, sample in enumerate(samples) if isinstance(sample, Passage)}
    # A lone surrogate is only measured here. It stays in the text, and is reported when that is encoded.
    most_chars = limit * _CHARS_PER_TOKEN if limit else None
    raw = [passage.text[:most_chars].encode(errors="replace") for passage in passages.values()]
    ids, offsets = tokenizer.encode_flat([data.decode() for data in raw])
    sizes = np.diff(tokenizer.array("piece_offsets.bin", "<i8"))

    result = list(samples)
    for (i, passage), data, start, end in zip(passages.items(), raw, offsets, offsets[1:], strict=False):
        text, chat = passage.text, passage.chat
        if end - start < options.min_tokens:
            result[i] = DroppedRow("too short", f"{end - start} tokens")
            continue
        kept = min(end - start, limit or end - start)
        ends = np.cumsum(sizes[ids[start:end]])
        if tokenizer.spec.pieces_are_exact:
            if ends[-1] > len(data):  # SentencePiece has put a space before the text
                ends -= 1
        else:
            ends = ends * len(data) // ends[-1]
        asked = max(1, int(kept * options.prompt_fraction))
        middle = len(data[: ends[asked - 1]].decode(errors="ignore"))  # in characters, where `ends` is in bytes
        last = len(data[: ends[kept - 1]].decode(errors="ignore"))
        cut = kept < end - start or (most_chars is not None and len(text) > most_chars)
        head, rest = text[:middle], text[middle : last if cut else None]
        chat.messages += exchange(instruction, head, rest)
        chat.cut = cut
        result[i] = chat if head.strip() else DroppedRow("too short")
    return result
