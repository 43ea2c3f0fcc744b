"""A model behind any OpenAI-compatible server. It takes messages, so the server's own template and tokenizer apply."""

import json
import re
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from itertools import islice

from tokenkiln.chat.codec import read_answer
from tokenkiln.chat.messages import Chat, Message, read_messages, read_parts, with_call_ids
from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import DroppedRow, KilnError
from tokenkiln.core.json_values import to_json_text
from tokenkiln.core.settings import Options
from tokenkiln.core.terminal import quoted
from tokenkiln.models import pool
from tokenkiln.models.engine import Completion, Ended, Engine, GenerationPrompt, GenerationSettings, Probe, Setup
from tokenkiln.models.http import Client, RefusedError, TransientError
from tokenkiln.models.pool import find_servers
from tokenkiln.models.ref import ModelRef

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
_MOST_STOPS = 4  # OpenAI accepts no more stop strings


class OpenAIEngine(Engine):
    """A hosted model. It takes chats, and gives neither ids nor log-probabilities."""

    context = sys.maxsize  # only the server can count a chat's tokens

    def __init__(self, plan: ModelRef, ctx: RunContext) -> None:
        self.key, self._client = plan.origin.key, Client()
        try:
            servers = self._client.submit(find_servers(self._client, plan, ctx)).result()
        except BaseException:
            self._client.close()
            raise
        at_once = ctx.runtime.workers or _REQUESTS_AT_ONCE
        self._pool, self._ahead = pool.Pool(self.key, servers, at_once, self._check), 2 * at_once * len(servers)
        self._limit_name = "max_tokens"
        self.max_length = min(server.max_model_len for server in servers)
        self.setup = Setup("openai", "server", "unknown", f"{servers[0].model} at {', '.join(s.url for s in servers)}")

    def start(self, k: int = 1, stored_probes: Sequence[Probe] = ()) -> Setup:
        """Return the setup. The servers were found when the engine was made."""
        return self.setup

    def close(self) -> None:
        """Close the connections."""
        self._client.close()

    async def _check(self, server: pool.Server) -> None:
        """Do nothing: without log-probabilities, no probe can show that the model has stayed the same."""

    def complete(
        self, prompts: Sequence[GenerationPrompt], settings: GenerationSettings
    ) -> Iterator[tuple[int, Completion]]:
        """Ask the servers for each chat's answer, several at once, and yield them as they arrive."""
        jobs = (partial(self._ask, index, prompt, settings) for index, prompt in enumerate(prompts))
        running: set[Future[list[tuple[int, Completion]]]] = set()
        while True:
            running |= {self._client.submit(self._pool.run([job])) for job in islice(jobs, self._ahead - len(running))}
            if not running:
                return
            done, running = wait(running, return_when=FIRST_COMPLETED)
            for future in sorted(done, key=lambda future: future.exception() is not None):  # keep what was paid for
                yield future.result()[0]

    async def _ask(
        self, index: int, prompt: GenerationPrompt, settings: GenerationSettings, server: pool.Server
    ) -> tuple[int, Completion]:
        chat = prompt.chat
        assert chat
        body = _request_body(chat, settings) | {"model": server.model, "seed": prompt.seed % 2**31}
        body[self._limit_name] = settings.max_new_tokens
        try:
            content = await self._client.request(f"{server.url}/v1/chat/completions", body)
        except RefusedError as error:
            if "max_completion_tokens" in error.reason and "max_tokens" in body:  # OpenAI's newer models
                self._limit_name = "max_completion_tokens"
                return await self._ask(index, prompt, settings, server)
            if error.status in (400, 413) and _TOO_LONG.search(error.reason):
                return index, Completion("", "too_long")
            raise KilnError(f"{self.key}: {quoted(error, f'{server.url} answered HTTP {error.status}')}") from None
        try:
            return index, self._read(json.loads(content), chat, settings)
        except (ValueError, LookupError, TypeError, AttributeError, DroppedRow):
            start = quoted(repr(content[:200]))
            raise KilnError(f"{self.key}: the answer of {server.url} is not a chat completion: {start}") from None

    def _read(self, completion: Options, chat: Chat, settings: GenerationSettings) -> Completion:
        choice = completion["choices"][0]
        given, text = choice["message"], choice["message"].get("content") or ""
        if choice.get("finish_reason") in _BROKEN_OFF:
            raise TransientError(f"the finish_reason {choice['finish_reason']}", 500)
        if isinstance(text, list):
            text = read_parts(text, set()).text
        ended = _ENDINGS.get(choice.get("finish_reason"), "end_token")
        usage = completion.get("usage") or {}
        tokens = usage.get("completion_tokens") or 0
        # Some servers count hidden reasoning only in the total.
        written = max(tokens, (usage.get("total_tokens") or 0) - (usage.get("prompt_tokens") or 0))
        if ended == "max_new_tokens" and 0 < written < settings.max_new_tokens:
            ended = "context"
        if found := [text.find(stop) for stop in settings.stop if stop in text]:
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
        tokens = settings.max_new_tokens if ended == "max_new_tokens" else min(tokens, settings.max_new_tokens)
        return Completion(message["content"], ended, tokens, message)


def _request_body(chat: Chat, settings: GenerationSettings) -> dict[str, object]:
    sampling = settings.sampling
    body: dict[str, object] = {"messages": _as_sent(chat.messages), "temperature": sampling.temperature or 0}
    if sampling.temperature:
        body["top_p"] = sampling.top_p
    if sampling.top_k:  # no part of OpenAI's API, so it is sent only when asked for
        body["top_k"] = sampling.top_k
    if settings.stop:
        body["stop"] = list(settings.stop[:_MOST_STOPS])
    if chat.tools:
        body["tools"] = [tool if "function" in tool else {"type": "function", "function": tool} for tool in chat.tools]
    if chat.variables:
        body["chat_template_kwargs"] = chat.variables
    return body


def _as_sent(messages: list[Message]) -> list[Message]:
    sent = [{key: message[key] for key in _SENT_KEYS if key in message} for message in with_call_ids(messages)]
    for message in sent:
        for call in message.get("tool_calls", ()):
            call["function"] = call["function"] | {"arguments": to_json_text(call["function"]["arguments"])}
    return sent
