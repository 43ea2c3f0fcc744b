"""Generate with the user's own code, which a model's `generator` key names by a Hydra `_target_`."""

import math
import numbers
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import KilnError
from tokenkiln.core.sampling import equal_lengths
from tokenkiln.core.settings import Options
from tokenkiln.core.user_code import build_object
from tokenkiln.evaluation.records import Job, Prediction
from tokenkiln.models import resident
from tokenkiln.models.generation import Endings

_BATCH = 64


@dataclass(frozen=True)
class GenerationRequest:
    """What a generator is called with. It returns one mapping for each prompt: `tokens`, and any named numbers."""

    prompts: np.ndarray  # [batch, length], int64: one call's prompts are equally long, so there is no padding
    max_new_tokens: int
    end_ids: frozenset[int]
    encode: Callable[[str], list[int]]
    decode: Callable[[Sequence[int]], str]
    model_path: Path | None  # the model's files, if it has a repo or a path
    device: str
    temperature: float = 0.0  # like the next two, the task's. For several samples a prompt comes several times
    top_p: float = 1.0
    top_k: int | None = None
    seeds: Sequence[int] = ()  # one for each prompt


UserGenerator = Callable[[GenerationRequest], Iterable[Any]]


def open_generator(key: str, settings: Options, ctx: RunContext) -> AbstractContextManager[UserGenerator]:
    """Build the user's generator. Like a model, it is built once for all tasks."""
    return resident.loaded([key, settings], lambda: nullcontext(build_object(f"{key}.generator", settings, ctx.root)))


def generate_with(
    key: str,
    generator: UserGenerator,
    ctx: RunContext,
    prompts: Sequence[np.ndarray],
    tokenizer: Tokenizer,
    endings: Endings,
    *,
    job: Job,
    seeds: Sequence[int],
    model_path: Path | None,
) -> Iterator[tuple[int, Prediction]]:
    """Yield each prompt's index with the prediction that the generator makes for it."""

    def encode(text: str) -> list[int]:
        return tokenizer.backend.encode_text(text, False)

    for batch in equal_lengths([len(prompt) for prompt in prompts], range(len(prompts)), lambda _: _BATCH):
        ids = np.stack([prompts[i] for i in batch]).astype(np.int64)
        request = GenerationRequest(
            prompts=ids,
            max_new_tokens=job.max_new_tokens,
            end_ids=endings.ids,
            encode=encode,
            decode=tokenizer.decode,
            model_path=model_path,
            device=ctx.runtime.device,
            temperature=job.sampling.temperature or 0.0,
            top_p=job.sampling.top_p,
            top_k=job.sampling.top_k,
            seeds=[seeds[i] for i in batch],
        )
        results = list(generator(request))
        well_formed = all(isinstance(result, Mapping) and "tokens" in result for result in results)
        if len(results) != len(batch) or not well_formed:
            raise KilnError(
                f'{key}.generator: must return one mapping with "tokens" for each of the {len(batch)} prompts.'
            )
        for index, result in zip(batch, results, strict=True):
            tokens = [int(token) for token in result["tokens"]][: job.max_new_tokens]
            if not all(0 <= token < tokenizer.vocab_size for token in tokens):
                raise KilnError(f"{key}.generator: returned an id outside the vocabulary of {tokenizer.vocab_size}.")
            read = endings.read(tokens)
            # If it stopped early with no end token, that was for a reason of its own.
            prediction = Prediction(text=read.text, ended="generator" if read.ended == "context" else read.ended)
            prediction.numbers = {name: _number(key, name, value) for name, value in result.items() if name != "tokens"}
            yield index, prediction


def _number(key: str, name: str, value: object) -> float:
    if not (isinstance(value, numbers.Real) and math.isfinite(value)):
        raise KilnError(f'{key}.generator: "{name}" must be a finite number.')
    return float(value)
