"""A model behind any OpenAI-compatible server. It takes messages, so the server's own template and tokenizer apply."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Self

from tokenkiln.artifacts.predictions import Ended
from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import ModelPlan
from tokenkiln.config.schema import Options, Sampling
from tokenkiln.engines import pool
from tokenkiln.engines.base import Setup
from tokenkiln.engines.discovery import find_servers
from tokenkiln.engines.http import Client, Passing, Refused
from tokenkiln.rows.formats.messages import read_messages
from tokenkiln.rows.formats.parts import read_parts
from tokenkiln.rows.formats.samples import Chat, Message
from tokenkiln.rows.values import to_json_text
from tokenkiln.tokenization.chat.answers import read_answer
from tokenkiln.tokenization.chat.renderer import with_call_ids
from tokenkiln.util.errors import DroppedRow, KilnError
from tokenkiln.util.text import quoted

_REQUESTS_AT_ONCE = 16  # on each server
_SENT_KEYS = ("role", "content", "name", "tool_call_id", "tool_calls", "reasoning_content")
_TOO_LONG = re.compile(r"context (length|size|window)|maximum context|too (long|many tokens)", re.IGNORECASE)
_ENDINGS: dict[str, Ended] = {
    "length": "max_new_tokens",
    "max_tokens": "max_new_tokens",
    "model_length": "context",
    "content_filter": "filtered",
}
_BROKEN_OFF = ("abort", "error", "cancelled", "insufficient_system_resource")  # by the server, so it is asked again
_MOST_STOPS = 4  # that OpenAI accepts


@dataclass(frozen=True)
class Reply:
    message: Message
    ended: Ended
    tokens: int  # as the server counts them, or 0


class ChatServers:
    def __init__(
        self, plan: ModelPlan, site: Site, sampling: Sampling, limit: int, stops: Sequence[str], variables: Options
    ) -> None:
        self._key, self._limit, self._stops, self._variables = plan.origin.key, limit, stops, variables
        self._body: dict[str, object] = {"temperature": sampling.temperature or 0, "max_tokens": limit}
        if sampling.temperature:
            self._body["top_p"] = sampling.top_p
        if sampling.top_k:  # no part of OpenAI's API, so it is sent only when asked for
            self._body["top_k"] = sampling.top_k
        if stops:
            self._body["stop"] = list(stops[:_MOST_STOPS])
        self._client = Client()
        try:
            servers = self._client.submit(find_servers(self._client, plan, site)).result()
        except BaseException:
            self._client.close()
            raise
        at_once = site.runtime.workers or _REQUESTS_AT_ONCE
        self._pool, self._ahead = pool.Pool(self._key, servers, at_once, self._check), 2 * at_once * len(servers)
        self.max_length = min(server.max_model_len for server in servers)  # 0 if a server does not say
        self.setup = Setup("openai", "server", "unknown", f"{servers[0].model} at {', '.join(s.url for s in servers)}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._client.close()

    async def _check(self, server: pool.Server) -> None:
        """Such a server gives no log-probabilities, so nothing can show that its model has stayed the same."""

    def answer(self, questions: Iterable[tuple[Chat, int]]) -> Iterator[tuple[int, Reply]]:
        """For each conversation and its seed: its index and the reply, as they finish."""
        jobs = (partial(self._ask, index, *question) for index, question in enumerate(questions))
        running: set[Future[list[tuple[int, Reply]]]] = set()
        while True:
            running |= {self._client.submit(self._pool.run([job])) for job in islice(jobs, self._ahead - len(running))}
            if not running:
                return
            done, running = wait(running, return_when=FIRST_COMPLETED)
            for future in sorted(done, key=lambda future: future.exception() is not None):  # keep what was paid for
                yield future.result()[0]

    async def _ask(self, index: int, chat: Chat, seed: int, server: pool.Server) -> tuple[int, Reply]:
        body = self._body | {"model": server.model, "messages": _as_sent(chat.messages), "seed": seed % 2**31}
        if chat.tools:
            body["tools"] = [
                tool if "function" in tool else {"type": "function", "function": tool} for tool in chat.tools
            ]
        if variables := self._variables | chat.variables:
            body["chat_template_kwargs"] = variables
        try:
            content = await self._client.request(f"{server.url}/v1/chat/completions", body)
        except Refused as error:
            if "max_completion_tokens" in error.reason and "max_tokens" in body:  # OpenAI's newer models
                self._body.setdefault("max_completion_tokens", self._body.pop("max_tokens", None))
                return await self._ask(index, chat, seed, server)
            if error.status in (400, 413) and _TOO_LONG.search(error.reason):
                return index, Reply({"role": "assistant", "content": ""}, "too_long", 0)
            raise KilnError(f"{self._key}: {quoted(error, f'{server.url} answered HTTP {error.status}')}") from None
        try:
            return index, self._read(json.loads(content), chat)
        except (ValueError, LookupError, TypeError, AttributeError, DroppedRow):
            start = quoted(repr(content[:200]))
            raise KilnError(f"{self._key}: the answer of {server.url} is not a chat completion: {start}") from None

    def _read(self, completion: Options, chat: Chat) -> Reply:
        choice = completion["choices"][0]
        given, text = choice["message"], choice["message"].get("content") or ""
        if choice.get("finish_reason") in _BROKEN_OFF:
            raise Passing(f"the finish_reason {choice['finish_reason']}", 500)
        if isinstance(text, list):
            text = read_parts(text, set()).text
        ended = _ENDINGS.get(choice.get("finish_reason"), "end_token")
        usage = completion.get("usage") or {}
        tokens = usage.get("completion_tokens") or 0
        # Some servers count hidden reasoning only in the total.
        written = max(tokens, (usage.get("total_tokens") or 0) - (usage.get("prompt_tokens") or 0))
        if ended == "max_new_tokens" and 0 < written < self._limit:
            ended = "context"
        if found := [text.find(stop) for stop in self._stops if stop in text]:
            text, ended = text[: min(found)], "stop"
        # A server that does not know the model's notation leaves reasoning and calls in the text.
        message = read_answer(text, None if given.get("tool_calls") else chat.tools)
        if reasoning := given.get("reasoning_content") or given.get("reasoning"):
            message["reasoning_content"] = str(reasoning).strip()
        if given.get("tool_calls"):
            try:
                (parsed,) = read_messages([{"role": "assistant", "tool_calls": given["tool_calls"]}], "a reply", set())
                message["tool_calls"] = [{"type": "function", "function": c["function"]} for c in parsed["tool_calls"]]
            except DroppedRow:
                ended = "malformed" if ended == "end_token" else ended
        return Reply(message, ended, tokens)


def _as_sent(messages: list[Message]) -> list[Message]:
    sent = [{key: message[key] for key in _SENT_KEYS if key in message} for message in with_call_ids(messages)]
    for message in sent:
        for call in message.get("tool_calls", ()):
            call["function"] = call["function"] | {"arguments": to_json_text(call["function"]["arguments"])}
    return sent
