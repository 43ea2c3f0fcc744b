"""Decides when a generation is over, and what its text is."""

from collections.abc import Sequence

from tokenkiln.artifacts.predictions import Prediction
from tokenkiln.config.schema import Decoding
from tokenkiln.engines.base import Stopping
from tokenkiln.tokenization.tokenizer import Tokenizer


class Endings:
    def __init__(
        self, tokenizer: Tokenizer, decoding: Decoding, terminators: Sequence[str], model_ends: Sequence[int]
    ) -> None:
        self._tokenizer, self._limit = tokenizer, decoding.max_new_tokens
        self.ids = frozenset([*model_ends, *(tokenizer.controls[t].id for t in terminators if t in tokenizer.controls)])
        self._stops = [*decoding.stop, *(text for text in terminators if text not in tokenizer.controls)]
        self._window = max((len(stop.encode()) for stop in self._stops), default=0) + 1  # a token has at least a byte
        self.stopping = Stopping(self._limit, self.finished, self.ids, self._stops)

    def finished(self, tokens: list[int]) -> bool:
        if tokens[-1] in self.ids:
            return True
        recent = self._tokenizer.decode(tokens[-self._window :]) if self._stops else ""
        return any(stop in recent for stop in self._stops)

    def read(self, tokens: list[int]) -> Prediction:
        """Special tokens stay in the text, so that they cannot be skipped into a match."""
        end = next((i for i, token in enumerate(tokens) if token in self.ids), len(tokens))
        text = self._tokenizer.decode(tokens[:end])
        if found := [text.find(stop) for stop in self._stops if stop in text]:
            return Prediction(text=text[: min(found)], ended="stop")
        if end < len(tokens):
            return Prediction(text=text, ended="end_token")
        return Prediction(text=text, ended="max_new_tokens" if len(tokens) >= self._limit else "context")
