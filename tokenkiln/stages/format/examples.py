"""Turns a run of raw rows into checked examples."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from tokenkiln.artifacts.examples import Block, Drop, token_dtype
from tokenkiln.config.plans import FormatPlan
from tokenkiln.rows.formats import FORMATS
from tokenkiln.rows.formats.samples import MALFORMED, Chat, Document, Fields, Passage, Sample
from tokenkiln.rows.values import parse
from tokenkiln.stages.format.passages import cut_passages
from tokenkiln.tokenization.chat.renderer import Renderer
from tokenkiln.tokenization.masking import Encoded, Marked, encode_all, plain
from tokenkiln.tokenization.tokenizer import Tokenizer
from tokenkiln.util.errors import DroppedRow, KilnError


@dataclass
class Formatted:
    block: Block
    n_rows: int
    dropped: list[Drop] = field(default_factory=list)
    notes: Counter[str] = field(default_factory=Counter)


class _Kept(NamedTuple):
    tokens: np.ndarray
    mask: np.ndarray
    row: int
    hash: int
    group: int


class Formatter:
    def __init__(self, plan: FormatPlan, tokenizer: Tokenizer) -> None:
        self._plan, self._options, self._tokenizer = plan, plan.formatting, tokenizer
        self._dtype = token_dtype(tokenizer.vocab_size)

    @cached_property
    def _renderer(self) -> Renderer:
        return Renderer(self._tokenizer, self._plan.template)

    def __call__(self, lines: list[bytes], first_row: int) -> Formatted:
        numbered = [(row, sample) for row, line in enumerate(lines, first_row) for sample in self._samples(line, row)]
        samples = [sample for _, sample in numbered]
        if self._options.format == "continuation" and self._options.cut == "tokens":
            samples = cut_passages(samples, self._plan, self._tokenizer)
        texts = [self._render(sample) for sample in samples]
        encoded = iter(encode_all(self._tokenizer, [text for text in texts if isinstance(text, Marked)]))

        kept: list[_Kept] = []
        dropped, notes = [], Counter[str]()
        for (row, _), sample, text in zip(numbered, samples, texts, strict=True):
            result = next(encoded) if isinstance(text, Marked) else text
            if not isinstance(result, DroppedRow):
                result = self._limit(result, sample, row, notes)
            if isinstance(result, DroppedRow):
                dropped.append(Drop(row, result.reason, result.detail))
                continue
            if isinstance(text, Marked) and text.notes:
                notes.update(text.notes)
            content = xxh3_64_intdigest(result[0].data)
            group = xxh3_64_intdigest(sample.group.encode()) if isinstance(sample, Chat) and sample.group else content
            kept.append(_Kept(result[0], result[1], row, content, group))
        return Formatted(self._block(kept), len(lines), dropped, notes)

    def _block(self, kept: list[_Kept]) -> Block:
        return Block(
            np.concatenate([np.empty(0, "<u4"), *(example.tokens for example in kept)]).astype(self._dtype),
            np.concatenate([np.empty(0, "u1"), *(example.mask for example in kept)]),
            np.array([len(example.tokens) for example in kept], "<i8"),
            np.array([example.row for example in kept], "<i8"),
            np.array([example.hash for example in kept], "<u8"),
            np.array([example.group for example in kept], "<u8"),
        )

    def _samples(self, line: bytes, row: int) -> Iterator[Sample]:
        try:
            yield from FORMATS[self._options.format].convert(Fields(parse(line), self._options))
        except DroppedRow as dropped:
            yield dropped
        except KilnError as error:
            raise KilnError(f"sources.{self._plan.source}: row {row}: {error}") from None

    def _render(self, sample: Sample) -> Marked | DroppedRow:
        if isinstance(sample, DroppedRow):
            return sample
        try:
            marked = self._chat(sample) if isinstance(sample, Chat) else self._document(sample)
        except DroppedRow as dropped:
            return dropped
        if self._options.special_tokens == "parse":
            marked.literals = frozenset()
        if self._options.train_on == "all":
            marked.edges = (0, len(marked.text))
        return marked

    def _document(self, document: Document | Passage) -> Marked:
        marked = plain(self._tokenizer, document.text, add_bos=True)
        marked.text += self._tokenizer.named_tokens["eos_token"]
        marked.edges = (0, len(marked.text))
        return marked

    def _chat(self, chat: Chat) -> Marked:
        messages = chat.messages
        if self._options.system and not (messages and messages[0]["role"] == "system"):
            messages = [{"role": "system", "content": self._options.system}, *messages]
        answers, trained = [], []
        for i, message in enumerate(messages):
            weight = message.pop("weight", 1)
            if weight not in (0, 1):
                raise DroppedRow(MALFORMED, f"message {i + 1} has weight {weight!r}; only 0 and 1 have a meaning")
            if weight == 0 and self._options.train_on == "all":
                raise DroppedRow(MALFORMED, f"message {i + 1} has weight 0, but train_on is all")
            empty = (not message["content"] or message["content"].isspace()) and "tool_calls" not in message
            if empty and weight and message["role"] in ("user", "assistant"):
                raise DroppedRow(
                    "empty answer" if message["role"] == "assistant" else "empty prompt", f"message {i + 1}"
                )
            if message["role"] == "assistant":
                answers.append(i)
                if weight:
                    trained.append(i)
        if self._options.train_on == "last":
            trained = [i for i in trained if i == answers[-1]]
        if not trained and not (messages and self._options.train_on == "all"):
            raise DroppedRow("no answer to train on")
        marked = self._renderer.conversation(messages, chat.tools, trained)
        if chat.cut:
            start, end = marked.edges[-2:]
            ends = [
                end - len(closer)
                for closer in self._renderer.habits.terminators
                if marked.text.endswith(closer, start, end)
            ]
            marked.text = marked.text[: min(ends, default=end)]
            marked.edges = (*marked.edges[:-1], len(marked.text))
        return marked

    def _limit(self, encoded: Encoded, sample: Sample, row: int, notes: Counter[str]) -> Encoded | DroppedRow:
        (ids, mask), settings = encoded, self._plan.format
        mask[:1] = 0  # nothing stands before the first token to predict it from
        cut = isinstance(sample, Chat) and sample.cut
        if settings.max_tokens and (len(ids) > settings.max_tokens or cut):
            if settings.overlong == "error":
                raise KilnError(
                    f"sources.{self._plan.source}: row {row} is longer than format.max_tokens ({settings.max_tokens}). "
                    "Raise the limit, or set format.overlong to drop or truncate."
                )
            # A document has no natural length, so cutting it to fit is part of making it an example.
            passage = self._options.format == "continuation" and self._options.cut == "tokens"
            if settings.overlong == "drop" and not passage:
                return DroppedRow("longer than format.max_tokens", f"{len(ids):,} tokens")
            ids, mask, cut = ids[: settings.max_tokens], mask[: settings.max_tokens], True
        if not np.count_nonzero(mask):
            return DroppedRow("no target left after truncating" if cut else "no answer to train on")
        if cut:
            notes["truncated"] += 1
        return ids, mask
