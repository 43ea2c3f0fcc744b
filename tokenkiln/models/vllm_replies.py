"""Parse the replies of vLLM's completions endpoint.

With top_k 100, each position of a prompt is 7 kB of JSON, so only the positions that are asked for are parsed.
"""

import re
from collections.abc import Sequence
from operator import attrgetter

import msgspec
import numpy as np

from tokenkiln.models.http_errors import TransientError, as_word
from tokenkiln.models.inference.requests import Request, Scores

_MINUS_INFINITY = -9999  # as vLLM writes it
_FINISHED = ("stop", "length")
# A model may have more output ids than its tokenizer has tokens. This much probability may fall on the spare ones.
_MOST_ON_SPARE_IDS = 1e-4


class BadReply(Exception):
    """A reply cannot be used. The caller puts "the server's answer" in front of the message."""


class _Entry(msgspec.Struct, gc=False):
    logprob: float | None  # None for NaN


class _SpeltEntry(msgspec.Struct):
    decoded_token: str | None = None


class _Written(msgspec.Struct):
    top_logprobs: list[dict[str, float] | None] = []  # for each written token, by "token_id:N"


class _Choice(msgspec.Struct):
    index: int
    finish_reason: str | None = "stop"
    token_ids: list[int] | None = None
    logprobs: _Written | None = None
    prompt_logprobs: list[msgspec.Raw] | None = None  # entry j describes token j, and the first is null


class _Completion(msgspec.Struct):
    choices: list[_Choice]


_COMPLETION = msgspec.json.Decoder(_Completion)


_ROW = msgspec.json.Decoder(dict[int, _Entry])


def _choices(content: bytes, count: int) -> list[_Choice]:
    try:
        choices = sorted(_COMPLETION.decode(content).choices, key=attrgetter("index"))
    except msgspec.DecodeError as error:
        raise BadReply(f"is not a completion ({error})") from None
    if [choice.index for choice in choices] != list(range(count)):
        raise BadReply(f"does not hold one result for each of its {count} prompts")
    # A server that is shutting down answers HTTP 200 with whatever it has so far.
    if any(choice.finish_reason == "abort" for choice in choices):
        raise TransientError("an answer that it aborted", 500)
    return choices


def read_tokens(content: bytes) -> list[int]:
    """Return the tokens that were generated for one prompt."""
    (choice,) = _choices(content, 1)
    if choice.finish_reason not in _FINISHED:
        raise TransientError(f"an answer that was broken off (finish_reason: {as_word(choice.finish_reason)})", 500)
    if not choice.token_ids:
        raise BadReply("has no token_ids. Upgrade vLLM")
    return choice.token_ids


def read_next_token(content: bytes) -> dict[int, float]:
    """Return the log-probabilities, by id, that an answer has for the first token written after one prompt."""
    written = _choices(content, 1)[0].logprobs
    row = written.top_logprobs[0] if written and written.top_logprobs else None
    return {int(name[9:]): logprob for name, logprob in (row or {}).items() if re.fullmatch(r"token_id:\d+", name)}


def read_spellings(content: bytes, tokens: Sequence[int]) -> list[str | None]:
    """Return the server's text for each token of a prompt but the first, to compare its tokenizer with ours."""
    rows = (_choices(content, 1)[0].prompt_logprobs or [])[1:]
    spelt = (msgspec.json.decode(row, type=dict[int, _SpeltEntry]) for row in rows)
    return [row[token].decoded_token for row, token in zip(spelt, tokens[1:], strict=True)]


def read_scores(content: bytes, requests: Sequence[Request], k: int, vocab_size: int) -> Scores:
    """Read the top-k distribution, and the real token's log-probability, at the positions in each `request.at`.

    Each prompt must have been sent up to and including its last such position.
    """
    count = sum(len(request.at) for request in requests)
    # A position has k entries, and one more if the real token is not among them.
    ids, logprobs = np.full((count, k + 1), -1, np.int32), np.full((count, k + 1), -np.inf, np.float32)
    actual, row = np.empty(count, np.float32), 0
    for (tokens, at), choice in zip(requests, _choices(content, len(requests)), strict=True):
        if not choice.prompt_logprobs:
            raise BadReply("has no prompt_logprobs, so it is not from vLLM")
        if len(choice.prompt_logprobs) != at[-1] + 1:
            raise BadReply(f"describes {len(choice.prompt_logprobs)} tokens of a prompt that has {at[-1] + 1}")
        for position, token in zip(at.tolist(), tokens[at].tolist(), strict=True):
            try:
                entries = _ROW.decode(choice.prompt_logprobs[position])
            except msgspec.DecodeError as error:
                raise BadReply(f"has a position that cannot be read ({error})") from None
            if token not in entries or not k <= len(entries) <= k + 1:
                raise BadReply(f"has a position without the prompt's token, or with {len(entries)} entries for top {k}")
            ids[row, : len(entries)] = list(entries)
            logprobs[row, : len(entries)] = [entry.logprob for entry in entries.values()]
            actual[row] = entries[token].logprob
            row += 1
    for array in (logprobs, actual):
        array[array <= _MINUS_INFINITY] = -np.inf
    return _ranked(ids, logprobs, actual, k, vocab_size)


def _ranked(ids: np.ndarray, logprobs: np.ndarray, actual: np.ndarray, k: int, vocab_size: int) -> Scores:
    """Keep each distribution's k best ids. Ties go to the lower id, as they do with the transformers engine.

    Ids that the tokenizer lacks become -1, or raise BadReply if they hold much probability. `actual` is set to NaN,
    in place, wherever the distribution has a NaN.
    """
    actual[np.isnan(logprobs).any(1)] = np.nan
    order = np.lexsort((ids.view(np.uint32), -logprobs))[:, :k]  # unsigned, so that -1 sorts last
    ids, logprobs = np.take_along_axis(ids, order, 1), np.take_along_axis(logprobs, order, 1)
    spare = ids >= vocab_size
    if spare.any():
        share = np.where(spare, np.exp(logprobs), 0).sum(1).max()
        if share > _MOST_ON_SPARE_IDS:
            raise BadReply(
                f"gives {share:.2%} probability to ids that the tokenizer lacks, and vLLM cannot leave them out. "
                "Use engine: transformers for this model"
            )
        ids[spare], logprobs[spare] = -1, -np.inf
        order = np.argsort(spare, axis=1, kind="stable")
        ids, logprobs = np.take_along_axis(ids, order, 1), np.take_along_axis(logprobs, order, 1)
    return Scores(ids, logprobs, None, actual)  # vLLM gives no logsumexp
