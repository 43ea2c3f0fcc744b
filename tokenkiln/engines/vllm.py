"""A model behind vLLM servers. They get token ids, so their own tokenizer and chat template play no part."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

import numpy as np

from tokenkiln.artifacts.probe import Probe
from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import ModelPlan
from tokenkiln.engines import pool, probe, replies
from tokenkiln.engines.base import Engine, Setup, Stopping
from tokenkiln.engines.discovery import find_servers
from tokenkiln.engines.http import Client, Passing, Refused
from tokenkiln.inference.forest import lexical_order
from tokenkiln.inference.requests import Draws, Request, Scores
from tokenkiln.tokenization.tokenizer import Tokenizer
from tokenkiln.util.errors import KilnError
from tokenkiln.util.terminal import warn

T = TypeVar("T")

_REQUESTS_AT_ONCE = 16  # on each server
_REQUEST_TOKENS = 1024  # in a request to score, whose answer takes 7 kB for each at top 100
_REQUEST_PROMPTS = 8  # in a request to generate
_PROBE_TOKENS = 96
_MOST_STOPS = 4  # that vLLM accepts
# Said in full, since a server takes its defaults from the model's generation_config.json.
_GREEDY = {"temperature": 0, "repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}


class VllmEngine(Engine):
    longer_context = ", or start vLLM with a larger --max-model-len (it needs room for one more token)"

    def __init__(self, plan: ModelPlan, site: Site, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.key, self.vocab_size, self._plan, self._tokenizer = plan.origin.key, vocab_size, plan, tokenizer
        self._client = Client()
        try:
            self._servers = self._client.submit(find_servers(self._client, plan, site)).result()
        except BaseException:
            self.close()
            raise
        limit = site.runtime.workers or _REQUESTS_AT_ONCE
        self._pool, self._at_once = pool.Pool(self.key, self._servers, limit, self._check), limit * len(self._servers)
        self.context = min(server.max_model_len for server in self._servers) - 1  # it always generates a token
        self.tokens_ahead = 2 * self._at_once * _REQUEST_TOKENS
        self._expected: list[tuple[Probe, str]] = []  # and where each comes from

    def positions_for(self, length: int) -> int:
        return length

    def close(self) -> None:
        self._client.close()

    def start(self, k: int = 1, earlier: Sequence[Probe] = ()) -> Setup:
        name = probe.model_name(self._plan)
        self._expected = [(stored, "the results stored earlier") for stored in earlier if stored.model == name]
        self._client.submit(self._start(min(k, self.vocab_size))).result()
        description = (
            f"vLLM at {', '.join(server.url for server in self._servers if not server.lost)}, server route. "
            "The server's --dtype sets the precision, and a teacher's rows have no log-sum-exp"
        )
        self.setup = Setup("vllm", "server", "unknown", description, probe=self._expected[0][0])
        return self.setup

    async def _start(self, k: int) -> None:
        tokenizer = self._tokenizer
        opening = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
        tokens = (opening + tokenizer.backend.encode_text(probe.TEXT, False))[: min(_PROBE_TOKENS, self.context)]
        taken = None
        for server in self._servers:
            try:
                logprobs = await pool.patiently(partial(self._first_contact, server, tokens, k), pool.WAITS_S)
                if not taken:
                    taken = Probe(probe.model_name(self._plan), tokens, [round(x, 5) for x in logprobs.tolist()])
                    if len(self._servers) > 1:
                        self._expected.append((taken, server.url))
                    elif not self._expected:
                        self._expected.append((taken, "the start of this run"))
                await pool.patiently(partial(self._check, server), pool.WAITS_S)
            except Passing as failure:
                self._pool.give_up(server, failure)

    async def _first_contact(self, server: pool.Server, tokens: list[int], k: int) -> np.ndarray:
        """Finds out before any work whether the server gives what is needed."""
        request = _whole(tokens)

        def read(content: bytes) -> tuple[Scores, list[str | None]]:
            return replies.read_scores(content, [request], k, self.vocab_size), replies.read_spellings(content, tokens)

        scores, spellings = await self._complete(server, _scoring([request], k), read)
        best = scores.logprobs[:, 0]
        if not np.isfinite(scores.actual).all():
            raise KilnError(f"{self.key}: {server.url} gives NaN or infinite values. Start vLLM with another --dtype.")
        if best.max() > 1e-3 or best.min() < -math.log(self.vocab_size) - 0.1:
            raise KilnError(f"{self.key}: {server.url} gives logits. Start vLLM with --logprobs-mode raw_logprobs.")
        ours = [self._tokenizer.decode([token]).strip() for token in tokens[1:]]
        differing = [text for text, own in zip(spellings, ours, strict=True) if text and text.strip() != own]
        if len(differing) > len(ours) / 2:
            warn(f"{self.key}: {server.url} spells most ids differently from the tokenizer. Is it the right model?")
        return scores.actual

    async def _check(self, server: pool.Server) -> None:
        for expected, source in self._expected:
            request = _whole(expected.tokens)
            for _ in range(3):  # noise differs from batch to batch, and another model does not
                scores = await self._score_on([request], 1, self.vocab_size, server)
                if (apart := probe.difference(expected, scores.actual, self._plan.loading.dtype)) is None:
                    break
            else:
                raise KilnError(
                    f"{self.key}: {server.url} disagrees with {source} by {apart:.3g} nats a token on a fixed probe, "
                    "so it holds other weights or computes in another precision. Serve the same model or, to compute "
                    f"everything anew with this one, set {self.key}.edition to {(self._plan.edition or 1) + 1}."
                )

    async def _complete(self, server: pool.Server, body: dict[str, object], read: Callable[[bytes], T]) -> T:
        try:
            return read(await self._client.request(f"{server.url}/v1/completions", {"model": server.model, **body}))
        except replies.BadReply as error:
            raise KilnError(f"{self.key}: the answer of {server.url} {error}.") from None
        except Refused as error:
            if error.status == 400 and "logprobs" in error.reason and (k := body.get("prompt_logprobs")):
                raise KilnError(
                    f"{self.key}: {server.url} does not give {k} entries a row ({error.reason}). "
                    f"Start vLLM with --max-logprobs {k} or more."
                ) from None
            raise KilnError(f"{self.key}: {error}") from None

    async def _score_on(self, requests: Sequence[Request], k: int, vocab_size: int, server: pool.Server) -> Scores:
        read = partial(replies.read_scores, requests=requests, k=k, vocab_size=vocab_size)
        return await self._complete(server, _scoring(requests, k), read)

    def score(
        self, requests: Sequence[Request], k: int, temperature: float = 1.0, vocab_size: int | None = None
    ) -> Callable[[], Scores]:
        if temperature != 1:
            raise KilnError(f"{self.key}: vLLM gives a prompt's log-probabilities at temperature 1 only.")
        width = min(vocab_size or self.vocab_size, self.vocab_size)
        jobs = [partial(self._score_on, group, min(k, width), width) for group in _groups(requests)]
        future = self._client.submit(self._pool.run(jobs))

        def wait() -> Scores:
            parts = future.result()
            ids, logprobs, actual = zip(*((part.ids, part.logprobs, part.actual) for part in parts), strict=True)
            return Scores(np.concatenate(ids), np.concatenate(logprobs), None, np.concatenate(actual))

        return wait

    def generate(
        self,
        prompts: Sequence[np.ndarray],
        stopping: Stopping,
        vocab_size: int | None = None,
        draws: Draws | None = None,
    ) -> Iterator[tuple[int, list[int]]]:
        # A request has one seed, so each sample is one. The server's prefix cache computes their prompt once.
        groups = [[i] for i in lexical_order(prompts)] if draws else list(self._prompt_groups(prompts, stopping))
        running: deque[tuple[list[list[int]], Future[list[list[list[int]]]]]] = deque()
        while groups or running:
            while groups and len(running) < 3:  # later rounds keep the servers busy while one waits for its slowest
                batch, groups = groups[: self._at_once], groups[self._at_once :]
                jobs = [
                    partial(self._generate_on, [prompts[i] for i in group], stopping, draws and draws.of(group))
                    for group in batch
                ]
                running.append((batch, self._client.submit(self._pool.run(jobs))))
            batch, future = running.popleft()
            for group, generated in zip(batch, future.result(), strict=True):
                for index, tokens in zip(group, generated, strict=True):
                    yield index, self._cut(tokens, stopping, vocab_size or self.vocab_size)

    def _room(self, prompt: np.ndarray, stopping: Stopping) -> int:
        return min(stopping.max_new_tokens, self.context - len(prompt) + 1)

    def _prompt_groups(self, prompts: Sequence[np.ndarray], stopping: Stopping) -> Iterator[list[int]]:
        """A request has one limit for all of its prompts. Neighbours in this order share the server's prefix cache."""
        by_room: dict[int, list[int]] = {}
        for index in lexical_order(prompts):
            by_room.setdefault(self._room(prompts[index], stopping), []).append(index)
        size = min(_REQUEST_PROMPTS, math.ceil(len(prompts) / self._at_once))
        for indices in by_room.values():
            yield from (indices[start : start + size] for start in range(0, len(indices), size))

    async def _generate_on(
        self, prompts: list[np.ndarray], stopping: Stopping, draws: Draws | None, server: pool.Server
    ) -> list[list[int]]:
        body: dict[str, object] = {
            **_GREEDY,
            "prompt": [prompt.tolist() for prompt in prompts],
            "max_tokens": self._room(prompts[0], stopping),
            "ignore_eos": True,  # the ids below end it, and no others
            "stop_token_ids": sorted(stopping.end_ids),
            "stop": list(stopping.strings[:_MOST_STOPS]),
            "skip_special_tokens": False,
            "return_token_ids": True,
        }
        if draws:
            body |= {"temperature": draws.temperature, "top_p": draws.top_p, "top_k": draws.top_k or 0, "min_p": 0}
            body["seed"] = draws.seeds[0]
        return await self._complete(server, body, partial(replies.read_tokens, count=len(prompts)))

    def _cut(self, tokens: list[int], stopping: Stopping, vocab_size: int) -> list[int]:
        """Up to where the local engine would have stopped."""
        kept: list[int] = []
        for token in tokens:
            if not 0 <= token < vocab_size:
                raise KilnError(f"{self.key}: the server generated id {token}, which the tokenizer does not have.")
            kept.append(token)
            if stopping.finished(kept):
                break
        return kept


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
