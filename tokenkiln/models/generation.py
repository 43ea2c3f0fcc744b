"""Drive generation on any engine, and decide where an output ends and what text it spells."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TypeVar

from tokenkiln.chat.config import TokenizerPlan
from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.core.context import RunContext
from tokenkiln.models.engine import Completion, Engine, GenerationPrompt, GenerationSettings, Stopping
from tokenkiln.models.ref import ModelRef

Tag = TypeVar("Tag")

_BLOCK = 16384  # prompts that an engine gets at once. They are many, since its batch runs empty at the end of a block


def model_end_ids(folder: Path) -> list[int]:
    """Read a model's end tokens from generation_config.json or, if that names none, from config.json."""
    files = (folder / "generation_config.json", folder / "config.json")
    for config in (json.loads(file.read_bytes()) for file in files if file.exists()):
        for part in (config, config.get("text_config") or {}):
            if (ends := part.get("eos_token_id")) is not None:
                return ends if isinstance(ends, list) else [ends]
    return []


def own_end_ids(model: ModelRef, tokenizer: TokenizerPlan | None, ctx: RunContext) -> list[int]:
    """Return a model's end tokens, or none if `tokenizer` is not the model's own and would read them otherwise."""
    origins = [origin for origin in (model.origin, model.base) if origin]
    if not tokenizer or tokenizer.origin.key not in [origin.key for origin in origins]:
        return []
    # The tokenizer's origin is the model's without the weights, which need not be on this machine.
    light = [tokenizer.origin if origin.key == tokenizer.origin.key else origin for origin in origins]
    return next(filter(None, (model_end_ids(ctx.locate_model(origin, weights=False)) for origin in light)), [])


@dataclass(frozen=True)
class _Finished:
    """A test of whether generated ids have ended. It holds no files, so it can be sent to a Ray worker."""

    ids: frozenset[int]
    stops: list[bytes]
    pieces: list[bytes]

    def __call__(self, tokens: list[int]) -> bool:
        if tokens[-1] in self.ids or not self.stops:
            return tokens[-1] in self.ids
        window = max(map(len, self.stops)) + 1  # a token has at least a byte
        recent = b"".join(self.pieces[token] for token in tokens[-window:])
        return any(stop in recent for stop in self.stops)


class Endings:
    """The `TokenReader` for one tokenizer: its end tokens, its stop strings and its limit on new tokens."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        limit: int,
        stops: Sequence[str],
        terminators: Sequence[str],
        ends: Sequence[int],
        skip_special: bool = False,
    ) -> None:
        """Combine the template's `terminators`, the model's own `ends` and the user's `stops`.

        With `skip_special`, special tokens are left out of the text, as lm-eval does.
        """
        self._tokenizer, self._limit, self._skip_special = tokenizer, limit, skip_special
        if skip_special:  # such a stop could not be found in the text
            terminators = [*terminators, *(stop for stop in stops if stop in tokenizer.controls)]
        self.ids = frozenset([*ends, *(tokenizer.controls[t].id for t in terminators if t in tokenizer.controls)])
        self._stops = [*stops, *(text for text in terminators if text not in tokenizer.controls)]
        finished = _Finished(self.ids, [stop.encode() for stop in self._stops], tokenizer.pieces if self._stops else [])
        self.vocab_size = tokenizer.vocab_size
        self.stopping = Stopping(limit, finished, self.ids, self._stops)

    def read(self, tokens: list[int]) -> Completion:
        """Cut generated ids at their first end token or stop string, and decode them."""
        end = next((i for i, token in enumerate(tokens) if token in self.ids), len(tokens))
        if self._skip_special:
            text = self._tokenizer.backend.decode([t for t in tokens[:end] if t not in self._tokenizer.control_ids])
        else:
            text = self._tokenizer.decode(tokens[:end])
        if found := [text.find(stop) for stop in self._stops if stop in text]:
            return Completion(text[: min(found)], "stop", len(tokens))
        if end < len(tokens):
            return Completion(text, "end_token", len(tokens))
        return Completion(text, "max_new_tokens" if len(tokens) >= self._limit else "context", len(tokens))


def complete_all(
    engine: Engine,
    prompts: Iterable[tuple[Tag, GenerationPrompt]],
    settings: GenerationSettings,
    start: Callable[[], object] | None = None,
) -> Iterator[tuple[Tag, Completion]]:
    """Complete any number of prompts in bounded memory, and yield each completion with its prompt's tag.

    A prompt that is longer than the engine's context ends as "too_long". `start` is called before the first prompt
    that fits, so that a model with nothing to do is never loaded.
    """
    waiting = iter(prompts)
    while block := list(islice(waiting, _BLOCK)):
        fitting = []
        for tag, prompt in block:
            if prompt.ids is not None and len(prompt.ids) > engine.context:
                yield tag, Completion("", "too_long")
            else:
                fitting.append((tag, prompt))
        if not fitting:
            continue
        if start:
            start()
            start = None
        for index, completion in engine.complete([prompt for _, prompt in fitting], settings):
            yield fitting[index][0], completion
