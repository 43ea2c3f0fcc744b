"""A model behind any OpenAI-compatible server. It takes messages, so the server's own template and tokenizer apply."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing

from tokenkiln.core.context import RunContext
from tokenkiln.models.api_keys import find_key
from tokenkiln.models.completions import Completion, GenerationPrompt
from tokenkiln.models.discovery import find_servers
from tokenkiln.models.engine import Engine, GenerationSettings, Probe, Setup
from tokenkiln.models.hosted_pool import HostedPool
from tokenkiln.models.http import Client
from tokenkiln.models.in_flight import InFlight
from tokenkiln.models.openai_exchange import Exchange, HostedModel
from tokenkiln.models.ref import ModelRef

_REQUESTS_AT_ONCE = 16  # on each server


class OpenAIEngine(Engine):
    """A hosted model. It takes chats, and gives no ids, and no log-probabilities for given text."""

    context = sys.maxsize  # only the server can count a chat's tokens

    def __init__(self, plan: ModelRef, ctx: RunContext) -> None:
        assert plan.serving
        self.key = plan.origin.key
        with ExitStack() as stack:
            api_key = find_key(self.key, plan.serving, ctx.runtime.servers)
            client = stack.enter_context(closing(Client(self.key, api_key)))
            servers = client.submit(find_servers(client, plan, ctx)).result()
            self._closing = stack.pop_all()
        at_once = ctx.runtime.workers or _REQUESTS_AT_ONCE
        self._model = HostedModel(self.key, client, HostedPool(self.key, servers, at_once), plan.serving.extra_body)
        self._ahead = 2 * at_once * len(servers)
        self.max_length = min(server.max_model_len for server in servers)
        self.setup = Setup("openai", "server", "unknown", f"{servers[0].model} at {', '.join(s.url for s in servers)}")

    def start(self, k: int = 1, stored_probes: Sequence[Probe] = ()) -> Setup:
        """Return the setup. The servers were found when the engine was made."""
        return self.setup

    def close(self) -> None:
        """Close the connections."""
        self._closing.close()

    def complete(
        self, prompts: Sequence[GenerationPrompt], settings: GenerationSettings
    ) -> Iterator[tuple[int, Completion]]:
        """Ask the servers for each chat's answer, several at once, and yield them as they arrive."""
        model = self._model

        async def ask(prompt: GenerationPrompt) -> tuple[Completion, bool]:
            return await Exchange(model, prompt, settings).run()

        answers = InFlight(self.key, model.client, model.pool, ask, self._ahead).run(prompts, settings)
        return self._closing.enter_context(closing(answers))  # so that it lets go of Ctrl-C if its reader fails
