"""Have an engine do one job on prompts: generate, or give the likelihood of continuations or of whole documents."""

import hashlib
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.core.errors import KilnError
from tokenkiln.core.files import digest
from tokenkiln.evaluation.records import Job, Prediction, Prompt
from tokenkiln.models.completions import Completion, GenerationPrompt
from tokenkiln.models.config import TokenLimit
from tokenkiln.models.endings import Endings
from tokenkiln.models.engine import Engine, GenerationSettings
from tokenkiln.models.generation import complete_all
from tokenkiln.models.inference.forest import lexical_order
from tokenkiln.models.inference.requests import NOT_FINITE, Request
from tokenkiln.models.ledger import Ledger

Numbered = Iterator[tuple[int, Prediction]]  # each with its prompt's index, in any order
_ITEMS_AT_ONCE = 256  # the most that a killed run loses
_TOKENS_AT_ONCE = 2**16  # the same for documents
_WINDOW_WITHOUT_LIMIT = 2048  # as in lm-eval


def sample_seed(seed: int, prompt: bytes, number: int) -> int:
    """Derive a sample's seed from its prompt, so that it depends neither on other items nor on a restart."""
    return int(digest([seed, hashlib.sha256(prompt).hexdigest(), number])[:15], 16)


def positions_needed(engine: Engine, job: Job, prompt: Prompt, whole_answer: bool = False) -> int:
    """Return how much context a prompt needs. With `whole_answer`, count all of `max_new_tokens` too."""
    if job.kind == "likelihood":
        return engine.positions_for(len(prompt.input_ids) + max(map(len, prompt.continuations)))
    return 0 if job.kind == "rolling" else len(prompt.input_ids) + (job.max_new_tokens if whole_answer else 0)


def _longest_sequence(engine: Engine) -> int:
    """Return the length of the longest sequence whose last token the engine can score."""
    return 2 * engine.context - engine.positions_for(engine.context)


def generations(
    engine: Engine,
    prompts: Sequence[GenerationPrompt],
    job: Job,
    limit: TokenLimit,
    endings: Endings | None,
    truncate: bool = False,
    own_keys: dict[str, str] | None = None,
    ledger: Ledger | None = None,
) -> Numbered:
    """Complete each prompt. With `truncate`, a prompt loses as much of its start as `max_new_tokens` needs.

    `own_keys` and `ledger` are as in `GenerationSettings`. Without a ledger, these prompts are the whole task.
    """
    if truncate and job.max_new_tokens >= engine.context:
        raise KilnError(f"{engine.key}: {job.max_new_tokens:,} new tokens leave no room for a prompt in its context.")
    if truncate:
        room = engine.context - job.max_new_tokens
        prompts = [prompt if prompt.ids is None else replace(prompt, ids=prompt.ids[-room:]) for prompt in prompts]
    settings = GenerationSettings(
        job.sampling, limit, job.stop, endings, own_keys or {}, ledger or Ledger(engine.key, len(prompts))
    )
    for index, completion in complete_all(engine, enumerate(prompts), settings):
        yield index, as_prediction(completion)


def as_prediction(completion: Completion) -> Prediction:
    """Return what is stored of a completion."""
    reply = completion.reply
    return Prediction(
        text=reply.text,
        ended=completion.ended,
        calls=reply.calls or None,
        reasoning=reply.reasoning or None,
        reasoning_tokens=completion.reasoning_tokens,
        fault=reply.fault,
        prompt_tokens=completion.prompt_tokens,
        written_tokens=completion.tokens,
        extra_tokens=completion.extra_tokens,
        cause=completion.cause,
        error=completion.error,
        left_out=completion.left_out,
    )


def likelihoods(engine: Engine, prompts: Sequence[Prompt], tokenizer: Tokenizer) -> Numbered:
    """Score each prompt's continuations. A prompt that is too long loses its start, so check its length first."""
    order, longest = lexical_order([prompt.input_ids for prompt in prompts]), _longest_sequence(engine)
    for start in range(0, len(order), _ITEMS_AT_ONCE):
        batch = order[start : start + _ITEMS_AT_ONCE]
        requests = [
            _request(prompts[i].input_ids, ending, longest) for i in batch for ending in prompts[i].continuations
        ]
        scores = engine.score(requests, k=1)()
        best, actual, row = scores.ids[:, 0], _finite(scores.actual), 0
        for i in batch:
            prediction = Prediction()
            for ending in prompts[i].continuations:
                rows = slice(row, row + len(ending))
                row += len(ending)
                prediction.logprobs.append(float(actual[rows].sum()))
                prediction.greedy.append(bool((best[rows] == ending).all()))
                prediction.texts.append(tokenizer.decode(best[rows][best[rows] < tokenizer.vocab_size]).strip())
            yield i, prediction


def _request(prompt: np.ndarray, ending: np.ndarray, longest: int) -> Request:
    if not len(ending):
        raise KilnError("an answer or a choice has no tokens, so its likelihood has no meaning.")
    if len(ending) >= longest:
        raise KilnError(f"an answer or a choice has {len(ending):,} tokens, which is more than the model's context.")
    tokens = np.concatenate([prompt, ending])[-longest:]
    return Request(tokens, np.arange(len(tokens) - len(ending), len(tokens)))


def _finite(logprobs: np.ndarray) -> np.ndarray:
    if not np.isfinite(logprobs).all():
        raise KilnError(NOT_FINITE)
    return logprobs.astype(np.float64)


def window_for(engine: Engine, asked: int | None, key: str) -> int:
    """Return how many tokens of a document one pass predicts: `asked`, or else as many as fit the context."""
    most = _longest_sequence(engine) - 1
    if asked and asked > most:
        raise KilnError(f"{key}: {engine.key} reads at most {most:,} tokens at once{engine.longer_context}.")
    return asked or (_WINDOW_WITHOUT_LIMIT if engine.context == sys.maxsize else most)


def rolling(engine: Engine, documents: Sequence[Prompt], window: int) -> Numbered:
    """Score whole documents in windows, so that every token but the first is predicted once."""
    totals, left = Counter[int](), Counter[int]()
    pieces = []
    for index, document in enumerate(documents):
        for request in _windows(document.input_ids, window):
            pieces.append((index, request))
            left[index] += 1
        if not left[index]:
            yield index, Prediction(logprobs=[0.0], tokens=0)
    for batch in _batches(pieces):
        actual, row = _finite(engine.score([request for _, request in batch], k=1)().actual), 0
        for index, request in batch:
            totals[index] += actual[row : row + len(request.at)].sum()
            row += len(request.at)
            left[index] -= 1
            if not left[index]:
                yield index, Prediction(logprobs=[float(totals[index])], tokens=len(documents[index].input_ids) - 1)


def _windows(tokens: np.ndarray, window: int) -> Iterator[Request]:
    """Cut a document into windows as lm-eval does. Only the last one overlaps, to be as long as the others."""
    for start in range(1, len(tokens), window):
        end = min(start + window, len(tokens))
        first = max(0, end - window - 1)
        yield Request(tokens[first:end], np.arange(start, end) - first)


def _batches(pieces: list[tuple[int, Request]]) -> Iterator[list[tuple[int, Request]]]:
    start = size = 0
    for end, (_, request) in enumerate(pieces, 1):
        size += len(request.tokens)
        if size >= _TOKENS_AT_ONCE or end == len(pieces):
            yield pieces[start:end]
            start, size = end, 0
