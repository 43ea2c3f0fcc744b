"""Prompts and their continuations as ids. Nothing is ever truncated."""

from dataclasses import dataclass, replace

import numpy as np

from tokenkiln.tokenization.masking import Marked, encode_all, encode_exactly, plain, with_bos
from tokenkiln.tokenization.tokenizer import Tokenizer
from tokenkiln.util.errors import DroppedRow

_BATCH = 512


@dataclass(frozen=True)
class Tokenized:
    sequences: list[np.ndarray]  # each prompt, followed by its continuations
    lossy: int  # texts with characters that the tokenizer cannot represent


def tokenize(tokenizer: Tokenizer, prompts: list[Marked], continuations: list[list[str]]) -> Tokenized:
    sequences, lossy = [], 0
    for start in range(0, len(prompts), _BATCH):
        pairs = zip(prompts[start : start + _BATCH], continuations[start : start + _BATCH], strict=True)
        texts = [
            text
            for prompt, endings in pairs
            for text in (prompt, *(_joined(tokenizer, prompt, end) for end in endings))
        ]
        for text, encoded in zip(texts, encode_all(tokenizer, texts), strict=True):
            if isinstance(encoded, DroppedRow):
                lossy += 1
                without_surrogates = replace(text, text=text.text.encode(errors="replace").decode())
                encoded = encode_exactly(tokenizer, without_surrogates, strict=False)
                encoded = with_bos(tokenizer, encoded) if text.add_bos else encoded
            ids, mask = encoded
            sequences.append(ids[mask == 1] if text.edges else ids)
    return Tokenized(sequences, lossy)


def _joined(tokenizer: Tokenizer, prompt: Marked, ending: str) -> Marked:
    start = len(prompt.text)
    literals = prompt.literals | {start + at for at in plain(tokenizer, ending).literals}
    return Marked(prompt.text + ending, (start, start + len(ending)), literals)
