"""Predictions from an engine."""

from collections.abc import Iterator, Sequence

import numpy as np

from tokenkiln.artifacts.predictions import Prediction
from tokenkiln.artifacts.prompts import Prompt
from tokenkiln.engines.base import Engine
from tokenkiln.engines.endings import Endings
from tokenkiln.inference.forest import lexical_order
from tokenkiln.inference.requests import NOT_FINITE, Request
from tokenkiln.tokenization.tokenizer import Tokenizer
from tokenkiln.util.errors import KilnError

Numbered = Iterator[tuple[int, Prediction]]  # each with its prompt's index, in any order
_ITEMS_AT_ONCE = 256  # the most that a killed run loses


def generations(engine: Engine, prompts: Sequence[Prompt], endings: Endings, vocab_size: int) -> Numbered:
    for index, tokens in engine.generate([prompt.input_ids for prompt in prompts], endings.stopping, vocab_size):
        yield index, endings.read(tokens)


def likelihoods(engine: Engine, prompts: Sequence[Prompt], tokenizer: Tokenizer) -> Numbered:
    order = lexical_order([prompt.input_ids for prompt in prompts])
    for start in range(0, len(order), _ITEMS_AT_ONCE):
        batch = order[start : start + _ITEMS_AT_ONCE]
        requests = [
            Request(np.concatenate([prompts[i].input_ids, ending]), len(prompts[i].input_ids) + np.arange(len(ending)))
            for i in batch
            for ending in prompts[i].continuations
            if len(ending)
        ]
        if len(requests) != sum(len(prompts[i].continuations) for i in batch):
            raise KilnError("an answer or a choice has no tokens, so its likelihood has no meaning.")
        scores = engine.score(requests, k=1)()
        best, actual, row = scores.ids[:, 0], scores.actual.astype(np.float64), 0
        for i in batch:
            prediction = Prediction()
            for ending in prompts[i].continuations:
                rows = slice(row, row + len(ending))
                row += len(ending)
                if not np.isfinite(actual[rows]).all():
                    raise KilnError(NOT_FINITE)
                prediction.logprobs.append(float(actual[rows].sum()))
                prediction.greedy.append(bool((best[rows] == ending).all()))
                prediction.texts.append(tokenizer.decode(best[rows][best[rows] < tokenizer.vocab_size]).strip())
            yield i, prediction
