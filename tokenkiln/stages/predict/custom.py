"""Generation by the user's own code, named by a Hydra `_target_`."""

import math
import numbers
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tokenkiln.artifacts.predictions import Prediction
from tokenkiln.config.interpolation import literal
from tokenkiln.config.schema import Options
from tokenkiln.engines.endings import Endings
from tokenkiln.tokenization.tokenizer import Tokenizer
from tokenkiln.util.errors import KilnError
from tokenkiln.util.sampling import equal_lengths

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


def generate_with(
    key: str,
    settings: Options,
    root: Path,
    prompts: Sequence[np.ndarray],
    tokenizer: Tokenizer,
    endings: Endings,
    *,
    max_new_tokens: int,
    model_path: Path | None,
    device: str,
) -> Iterator[tuple[int, Prediction]]:
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate

    sys.path.insert(0, str(root))
    try:
        generator = instantiate(literal(settings), _convert_="all")
    except InstantiationException as error:
        raise KilnError(f"{key}.generator: {error.__cause__ or error}") from None
    finally:
        sys.path.remove(str(root))

    def encode(text: str) -> list[int]:
        return tokenizer.backend.encode_text(text, False)

    for batch in equal_lengths([len(prompt) for prompt in prompts], range(len(prompts)), lambda _: _BATCH):
        ids = np.stack([prompts[i] for i in batch]).astype(np.int64)
        request = GenerationRequest(ids, max_new_tokens, endings.ids, encode, tokenizer.decode, model_path, device)
        results = list(generator(request))
        well_formed = all(isinstance(result, Mapping) and "tokens" in result for result in results)
        if len(results) != len(batch) or not well_formed:
            raise KilnError(
                f'{key}.generator: must return one mapping with "tokens" for each of the {len(batch)} prompts.'
            )
        for index, result in zip(batch, results, strict=True):
            tokens = [int(token) for token in result["tokens"]][:max_new_tokens]
            if not all(0 <= token < tokenizer.vocab_size for token in tokens):
                raise KilnError(f"{key}.generator: returned an id outside the vocabulary of {tokenizer.vocab_size}.")
            prediction = endings.read(tokens)
            if prediction.ended == "context":  # it stopped early for a reason of its own
                prediction.ended = "generator"
            prediction.numbers = {name: _number(key, name, value) for name, value in result.items() if name != "tokens"}
            yield index, prediction


def _number(key: str, name: str, value: object) -> float:
    if not (isinstance(value, numbers.Real) and math.isfinite(value)):
        raise KilnError(f'{key}.generator: "{name}" must be a finite number.')
    return float(value)
