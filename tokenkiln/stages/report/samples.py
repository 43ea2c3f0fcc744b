"""The examples that the page shows, token by token."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np

from tokenkiln.evaluation.overlap import Matcher
from tokenkiln.stages.report.facts import Facts
from tokenkiln.tokenization.tokenizer import Tokenizer
from tokenkiln.util.text import printable

_EACH_SOURCE, _LEAST_LIKELY, _ALTERNATIVES = 2, 5, 5
_TOKENS_SHOWN, _PROMPT_SHOWN = 400, 150


@dataclass(frozen=True)
class ShownToken:
    text: str
    target: bool
    tip: str | None  # what the teacher expected in its place


@dataclass(frozen=True)
class ShownExample:
    source: str
    row: int
    teacher: str | None
    loss: float | None
    tokens: list[ShownToken]
    skipped: int  # tokens before those shown
    remaining: int  # and after them


class Samples:
    def __init__(self, facts: Facts, tokenizer: Tokenizer, private: Matcher) -> None:
        self._facts, self._tokenizer, self._private = facts, tokenizer, private

    def first_of(self, source: str) -> list[ShownExample]:
        shown = []
        for index in islice(self._public(source, range(len(self._facts.sources[source]))), _EACH_SOURCE):
            teacher = next((name for name, covered in self._facts.logits.items() if index < len(covered[source])), None)
            shown.append(self._sample(source, index, teacher))
        return shown

    def least_likely(self, teacher: str) -> list[ShownExample]:
        worst = []
        for source, logits in self._facts.logits[teacher].items():
            if len(logits):
                losses = logits.losses()
                ranked = islice(self._public(source, np.argsort(-losses, kind="stable")), _LEAST_LIKELY)
                worst += [(-losses[index], source, index) for index in ranked]
        return [self._sample(source, index, teacher) for _, source, index in sorted(worst)[:_LEAST_LIKELY]]

    def _public(self, source: str, indices: Iterable[int]) -> Iterator[int]:
        """An example that quotes a private task would show that task's text."""
        for index in indices:
            if not self.is_private(self._tokenizer.decode(self._facts.sources[source][index].tokens)):
                yield int(index)

    def is_private(self, text: str) -> bool:
        if not self._private:
            return False
        data = text.encode(errors="replace")
        return bool(self._private.find(data, np.array([0, len(data)])))

    def _sample(self, source: str, index: int, teacher: str | None) -> ShownExample:
        example = self._facts.sources[source][index]
        start = max(0, int(example.mask.argmax()) - _PROMPT_SHOWN)
        end, tips, loss = min(len(example.tokens), start + _TOKENS_SHOWN), {}, None
        if teacher:
            logits = self._facts.logits[teacher][source]
            rows = logits[index]
            described = zip(logits.row_positions(example.mask).tolist(), rows.ids, rows.logprobs, strict=True)
            for at, ids, logprobs in described:
                if start <= at < end:
                    real = self._tokenizer.decode([example.tokens[at]])
                    tips[at] = f"{teacher}, in place of {real!r}:\n{self._tip(ids, logprobs)}"
            loss = rows.loss
        tokens = [
            ShownToken(printable(text), bool(example.mask[at]), tips.get(at))
            for at, text in enumerate(self._tokenizer.token_texts(example.tokens[start:end]), start)
        ]
        return ShownExample(source, example.row, teacher, loss, tokens, start, len(example.tokens) - end)

    def _tip(self, ids: np.ndarray, logprobs: np.ndarray) -> str:
        pairs = zip(ids[:_ALTERNATIVES], np.exp(logprobs), strict=False)
        return "\n".join(f"{probability:6.1%}  {self._tokenizer.decode([token])!r}" for token, probability in pairs)
