"""A model behind vLLM servers. They get token ids, so their own tokenizer and chat template play no part.

A server tells neither its model's commit nor its precision. So the model is recognised by a probe: its
log-probabilities for a fixed text, which must stay the same during a run and between runs.
"""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

import numpy as np

from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import KilnError
from tokenkiln.models import pool
from tokenkiln.models.api_keys import ApiKey, find_key
from tokenkiln.models.completions import Completion
from tokenkiln.models.discovery import find_servers
from tokenkiln.models.engine import Probe, Setup, Stopping, TokenEngine
from tokenkiln.models.http import Client
from tokenkiln.models.http_errors import RefusedError, TransientError
from tokenkiln.models.inference.forest import lexical_order
from tokenkiln.models.inference.requests import Request, SamplingParams, Scores
from tokenkiln.models.interrupts import WAKE_EVERY_S, finishing_on_interrupt
from tokenkiln.models.ref import ModelRef
from tokenkiln.models.versions import Versions, combine_versions, installed_versions
from tokenkiln.models.vllm_process import OwnServer
from tokenkiln.models.vllm_replies import BadReply, read_next_token, read_scores, read_spellings, read_tokens

T = TypeVar("T")

# Requests on each server. A few prompts to score fill a GPU, but a request to generate adds one token to each step.
_SCORING_AT_ONCE, _GENERATING_AT_ONCE = 16, 512
_REQUEST_TOKENS = 1024  # in a request to score, whose answer takes 7 kB for each at top 100
_PATIENCE_S, _SLOWEST_TOKEN_S = 300, 1  # a server says nothing until the whole answer is written
_VERSION_S = 5
_PROBE_TOKENS = 96
_MOST_STOPS = 4  # vLLM accepts no more stop strings
# Said in full, since a server takes its defaults from the model's generation_config.json.
_GREEDY = {"temperature": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}

PROBE_TEXT = (
    "The ferry left the harbour at 7:45, although fog still hid the lighthouse. Its captain asked: how many crates "
    "of lemons fit in 12 square metres? Nobody knew, so she wrote `total = sum(crate.area for crate in deck)` on a "
    "napkin.\nLe lendemain, la mer fut calme. In short, a kiln dries clay slowly, or else the pot cracks."
)

# The median and the mean difference, in nats. Half precision gives other values in every batch, and a mixture of
# experts now and then picks another expert for one token, so single tokens prove nothing.
_ALLOWED = {"float32": (0.002, 0.005), "half": (0.08, 0.15)}


class VllmEngine(TokenEngine):
    """An engine that sends token ids to vLLM's completions API."""

    longer_context = ", or start vLLM with a larger --max-model-len (it needs room for one more token)"

    def __init__(
        self,
        plan: ModelRef,
        ctx: RunContext,
        tokenizer: Tokenizer,
        vocab_size: int,
        own_server: AbstractContextManager[OwnServer] | None = None,
    ) -> None:
        """Start `own_server` if there is one, or else find the model at its `url` or among `runtime.servers`."""
        assert plan.serving
        serving, self._extra_body = plan.serving, plan.serving.extra_body
        self.key, self.vocab_size, self._plan, self._tokenizer = plan.origin.key, vocab_size, plan, tokenizer
        with ExitStack() as stack:
            own = stack.enter_context(own_server) if own_server else None
            api_key = ApiKey("runtime.vllm_args", own.key) if own else find_key(self.key, serving, ctx.runtime.servers)
            self._client = stack.enter_context(closing(Client(self.key, api_key)))
            if own:
                self._client.trust(own.url)
                plan = replace(plan, serving=replace(serving, served_as=own.model, url=f"{own.url}/v1"))
            self._servers = self._client.submit(find_servers(self._client, plan, ctx)).result()
            self._closing = stack.pop_all()
        self._scoring_limit = ctx.runtime.workers or _SCORING_AT_ONCE
        self._generating_limit = ctx.runtime.workers or _GENERATING_AT_ONCE
        self._pool = pool.Pool(self.key, self._servers, self._scoring_limit, self._check)
        self.max_length = min(server.max_model_len for server in self._servers)
        self.context = self.max_length - 1  # it always generates a token
        self.tokens_ahead = 2 * self._scoring_limit * len(self._servers) * _REQUEST_TOKENS
        self._expected: list[tuple[Probe, str]] = []  # probes that a server must match, and where each comes from

    def positions_for(self, length: int) -> int:
        """Return `length`, since vLLM needs the scored token in its prompt too."""
        return length

    def close(self) -> None:
        """Close the connections, and let go of a server that this run started."""
        self._closing.close()

    def start(self, k: int = 1, stored_probes: Sequence[Probe] = ()) -> Setup:
        """Check that each server gives top-k log-probabilities, and agrees with the others and with stored results."""
        name = self._plan.probe_key()
        self._expected = [(stored, "the results stored earlier") for stored in stored_probes if stored.model == name]
        self._client.submit(self._start(min(k, self.vocab_size))).result()
        description = (
            f"vLLM at {', '.join(server.url for server in self._servers if not server.lost)}, server route. "
            "The server's --dtype sets the precision, and a teacher's distributions have no log-sum-exp"
        )
        libraries = combine_versions([installed_versions(), *self._client.submit(self._versions()).result()])
        self.setup = Setup("vllm", "server", "unknown", description, probe=self._expected[0][0], libraries=libraries)
        return self.setup

    async def _versions(self) -> list[Versions]:
        """Return the version of each server that tells it."""
        found = []
        for server in (server for server in self._servers if not server.lost):
            with suppress(KilnError, RefusedError, TransientError):
                answer = await self._client.request_json(f"{server.url}/version", None, _VERSION_S)
                if isinstance(answer, dict) and re.fullmatch(r"\d[\w.+-]{0,40}", str(answer.get("version"))):
                    found.append({"vllm": str(answer["version"])})
        return found

    async def _start(self, k: int) -> None:
        tokenizer = self._tokenizer
        opening = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
        tokens = (opening + tokenizer.backend.encode_text(PROBE_TEXT, False))[: min(_PROBE_TOKENS, self.context)]
        taken = None
        for server in self._servers:
            try:
                logprobs = await pool.with_retries(partial(self._first_contact, server, tokens, k), pool.WAITS_S)
                if not taken:
                    taken = Probe(self._plan.probe_key(), tokens, [round(x, 5) for x in logprobs.tolist()])
                    if len(self._servers) > 1:
                        self._expected.append((taken, server.url))
                    elif not self._expected:
                        self._expected.append((taken, "the start of this run"))
                await pool.with_retries(partial(self._check, server), pool.WAITS_S)
            except TransientError as failure:
                self._pool.give_up(server, failure)

    async def _first_contact(self, server: pool.Server, tokens: list[int], k: int) -> np.ndarray:
        """Check that a server's answers are usable, and return its log-probabilities for the probe's tokens."""
        request = _whole(tokens)

        def read(content: bytes) -> tuple[Scores, list[str | None]]:
            return read_scores(content, [request], k, self.vocab_size), read_spellings(content, tokens)

        scores, spellings = await self._complete(server, _scoring([request], k), read)
        best = scores.logprobs[:, 0]
        if not np.isfinite(scores.actual).all():
            raise KilnError(f"{self.key}: {server.url} gives NaN or infinite values. Start vLLM with another --dtype.")
        if best.max() > 1e-3 or best.min() < -math.log(self.vocab_size) - 0.1:
            raise KilnError(f"{self.key}: {server.url} gives logits. Start vLLM with --logprobs-mode raw_logprobs.")
        ours = [self._tokenizer.decode([token]).strip() for token in tokens[1:]]
        differing = [text for text, own in zip(spellings, ours, strict=True) if _is_other_text(text, own)]
        if len(differing) > len(ours) / 2:
            raise KilnError(
                f"{self.key}: {server.url} spells most ids differently from the tokenizer, so its model would read "
                "other text than it is sent. Serve the model that the entry names, with that model's own tokenizer."
            )
        return scores.actual

    async def _check(self, server: pool.Server) -> None:
        for expected, source in self._expected:
            request = _whole(expected.tokens)
            for _ in range(3):  # noise differs from batch to batch, and another model does not
                scores = await self._score_on([request], 1, self.vocab_size, server)
                if (apart := _probe_difference(expected, scores.actual, self._plan.loading.dtype)) is None:
                    break
            else:
                raise KilnError(
                    f"{self.key}: {server.url} disagrees with {source} by {apart:.3g} nats a token on a fixed probe, "
                    "so it holds other weights or computes in another precision. Serve the same model or, to compute "
                    f"everything anew with this one, set {self.key}.edition to {(self._plan.edition or 1) + 1}."
                )

    async def _complete(
        self, server: pool.Server, body: dict[str, object], read: Callable[[bytes], T], extra_s: float = 0
    ) -> T:
        url = f"{server.api}/completions"
        try:
            return read(await self._client.request(url, {"model": server.model, **body}, _PATIENCE_S + extra_s))
        except BadReply as error:
            raise KilnError(f"{self.key}: the answer of {server.url} {error}.") from None
        except RefusedError as error:
            complaint = error.complaint
            if complaint.status == 400 and "logprobs" in complaint.message and (k := body.get("prompt_logprobs")):
                raise KilnError(
                    f"{self.key}: {server.url} does not give {k} entries a position ({complaint}). "
                    f"Start vLLM with --max-logprobs {k} or more."
                ) from None
            raise RefusedError(f"{self.key}: {error}", complaint) from None

    async def _score_on(self, requests: Sequence[Request], k: int, vocab_size: int, server: pool.Server) -> Scores:
        read = partial(read_scores, requests=requests, k=k, vocab_size=vocab_size)
        return await self._complete(server, _scoring(requests, k), read)

    def score(
        self, requests: Sequence[Request], k: int, temperature: float = 1.0, vocab_size: int | None = None
    ) -> Callable[[], Scores]:
        """Send the requests to the servers, and return a function that waits for their scores."""
        if temperature != 1:
            raise KilnError(f"{self.key}: vLLM gives a prompt's log-probabilities at temperature 1 only.")
        width = min(vocab_size or self.vocab_size, self.vocab_size)
        jobs = [partial(self._score_on, group, min(k, width), width) for group in _groups(requests)]
        self._pool.set_limit(self._scoring_limit)
        future = self._client.submit(self._pool.run(jobs))

        def wait() -> Scores:
            parts = future.result()
            ids, logprobs, actual = zip(*((part.ids, part.logprobs, part.actual) for part in parts), strict=True)
            return Scores(np.concatenate(ids), np.concatenate(logprobs), None, np.concatenate(actual))

        return wait

    def next_tokens(self, prompts: Sequence[np.ndarray], wanted: Sequence[int]) -> list[dict[int, float]]:
        """Have the servers write one token after each prompt. Unlike scoring, that uses their prefix cache."""
        self._pool.set_limit(self._generating_limit)
        jobs = [partial(self._next_token_on, prompt, wanted) for prompt in prompts]
        return self._client.submit(self._pool.run(jobs)).result()

    async def _next_token_on(self, prompt: np.ndarray, wanted: Sequence[int], server: pool.Server) -> dict[int, float]:
        body: dict[str, object] = {**_GREEDY, "prompt": [prompt.tolist()], "max_tokens": 1, "logprobs": len(wanted)}
        body |= {"logprob_token_ids": list(wanted), "return_tokens_as_token_ids": True}
        found = await self._complete(server, body, read_next_token)
        if missing := [token for token in wanted if token not in found]:  # an older vLLM gives only its top k
            requests = [Request.after(prompt, token) for token in missing]
            scores = await self._score_on(requests, 1, self.vocab_size, server)
            found |= dict(zip(missing, scores.actual.tolist(), strict=True))
        return found

    def generate(
        self,
        prompts: Sequence[np.ndarray],
        stopping: Stopping,
        vocab_size: int | None = None,
        sampling_params: SamplingParams | None = None,
    ) -> Iterator[tuple[int, list[int] | Completion]]:
        """Send one request for each prompt, and yield the prompt's index and its new tokens as they arrive."""
        # Neighbours in this order share the server's prefix cache, so a prompt is computed once for its samples.
        order, width = lexical_order(prompts), vocab_size or self.vocab_size
        jobs = [
            partial(self._tokens_or_refusal, prompts[i], stopping, width, sampling_params and sampling_params.of([i]))
            for i in order
        ]
        self._pool.set_limit(self._generating_limit)
        finished: SimpleQueue[tuple[int, list[int] | Completion | pool.LastingFailure] | None] = SimpleQueue()
        with finishing_on_interrupt(self.key, self._client, self._pool.stop):
            running = self._client.submit(self._pool.run_each(jobs, finished.put))
            try:
                running.add_done_callback(lambda _: finished.put(None))
                for number, result in iter(partial(_next_of, finished), None):
                    if isinstance(result, pool.LastingFailure):
                        result = Completion.failed(result.last.cause, str(result.last))
                    yield order[number], result
                running.result()
            finally:
                running.cancel()

    async def _tokens_or_refusal(
        self, prompt: np.ndarray, stopping: Stopping, width: int, params: SamplingParams | None, server: pool.Server
    ) -> list[int] | Completion:
        try:
            return await self._generate_on(prompt, stopping, width, params, server)
        except RefusedError as error:
            if not error.complaint.is_about_row:
                raise
            return Completion.failed(error.complaint.cause, str(error.complaint))

    async def _generate_on(
        self,
        prompt: np.ndarray,
        stopping: Stopping,
        vocab_size: int,
        sampling_params: SamplingParams | None,
        server: pool.Server,
    ) -> list[int]:
        """Ask for an answer. If its limit or a stop string ends a thought, a second request goes on from there."""
        room = min(stopping.max_new_tokens, self.context - len(prompt) + 1)
        first = replace(
            stopping,
            max_new_tokens=min(stopping.plain_tokens or room, room),
            strings=[*stopping.plain_strings, *stopping.strings],
        )
        tokens = await self._request_tokens(prompt.tolist(), first, sampling_params, server)
        kept = self._cut([], tokens, stopping, vocab_size)
        was_interrupted = len(tokens) == first.max_new_tokens or bool(stopping.plain_strings)
        if not was_interrupted or len(kept) >= room or stopping.finished(kept):
            return kept
        if sampling_params:  # the same seed would draw the same random numbers again
            sampling_params = replace(sampling_params, seeds=[sampling_params.seeds[0] ^ 1])
        rest = replace(stopping, max_new_tokens=room - len(kept))
        tokens = await self._request_tokens([*prompt.tolist(), *kept], rest, sampling_params, server)
        return self._cut(kept, tokens, stopping, vocab_size)

    async def _request_tokens(
        self, prompt: list[int], stopping: Stopping, sampling_params: SamplingParams | None, server: pool.Server
    ) -> list[int]:
        body: dict[str, object] = {
            **_GREEDY,
            "prompt": [prompt],
            "max_tokens": stopping.max_new_tokens,
            "ignore_eos": True,  # the ids below end it, and no others
            "stop_token_ids": sorted(stopping.end_ids),
            "stop": list(stopping.strings[:_MOST_STOPS]),
            "skip_special_tokens": False,
            "return_token_ids": True,
        }
        if sampling_params:
            body |= {
                "temperature": sampling_params.temperature,
                "top_p": sampling_params.top_p,
                "top_k": sampling_params.top_k or 0,
                "min_p": 0,
            }
            body["seed"] = sampling_params.seeds[0]
        body |= self._extra_body
        return await self._complete(server, body, read_tokens, extra_s=stopping.max_new_tokens * _SLOWEST_TOKEN_S)

    def _cut(self, earlier: list[int], tokens: list[int], stopping: Stopping, vocab_size: int) -> list[int]:
        """Add a server's tokens to `earlier` ones, as far as the local engine would have gone."""
        kept = list(earlier)
        for token in tokens:
            if not 0 <= token < vocab_size:
                raise KilnError(f"{self.key}: the server generated id {token}, which the tokenizer does not have.")
            kept.append(token)
            if stopping.finished(kept):
                break
        return kept


def _next_of(queue: SimpleQueue[T]) -> T:
    while True:
        with suppress(Empty):
            return queue.get(timeout=WAKE_EVERY_S)


def _is_other_text(spelt: str | None, own: str) -> bool:
    """Say whether a server's text for an id differs from ours. It may keep a mark for the space, or give no text."""
    return bool(spelt and not spelt.startswith("token_id:") and spelt.strip().lstrip("▁Ġ") != own)


def _whole(tokens: list[int]) -> Request:
    return Request(np.array(tokens), np.arange(1, len(tokens)))


def _scoring(requests: Sequence[Request], k: int) -> dict[str, object]:
    prompts = [tokens[: at[-1] + 1].tolist() for tokens, at in requests]
    return {"prompt": prompts, "max_tokens": 1, "temperature": 0, "prompt_logprobs": k}


def _groups(requests: Sequence[Request]) -> Iterator[list[Request]]:
    group: list[Request] = []
    tokens = 0
    for request in requests:
        if group and tokens + request.at[-1] >= _REQUEST_TOKENS:
            yield group
            group, tokens = [], 0
        group.append(request)
        tokens += request.at[-1] + 1
    yield group


def _probe_difference(expected: Probe, logprobs: np.ndarray, dtype: str) -> float | None:
    """Return a probe's mean difference if it is more than rounding in this dtype explains, or else None."""
    median, mean = _ALLOWED["float32" if dtype == "float32" else "half"]
    apart = np.abs(logprobs - np.array(expected.logprobs))
    return None if np.median(apart) <= median and apart.mean() <= mean else float(apart.mean())
