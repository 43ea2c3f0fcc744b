"""Engines that run a model in this process with transformers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tokenkiln.core.context import RuntimeConfig
from tokenkiln.core.errors import KilnError
from tokenkiln.core.terminal import warn
from tokenkiln.models import resident
from tokenkiln.models.engine import Probe, Setup, Stopping, TokenEngine
from tokenkiln.models.inference.budget import Budget
from tokenkiln.models.inference.decoding import Generator
from tokenkiln.models.inference.devices import is_out_of_memory
from tokenkiln.models.inference.model import LanguageModel, context_length
from tokenkiln.models.inference.requests import Request, SamplingParams, Scores
from tokenkiln.models.inference.routes import fastest
from tokenkiln.models.inference.scoring import ScoringPass
from tokenkiln.models.inference.trunk import LastTrunk
from tokenkiln.models.loading import (
    UNPACKED,
    dtype_name,
    load_config,
    load_weights,
    pick_device,
    pick_dtype,
    prepare_for_inference,
    quantisation,
    with_adapter,
)
from tokenkiln.models.ref import ModelRef

Locate = Callable[[bool], Path]  # whether the weights are needed → a folder with the model's files

# A route is a way to batch sequences for a forward pass.
_ROUTES = {
    "forest": "shared prefixes, no padding",
    "padded": "batches with at most 10% padding",
    "plain": "one example at a time",
}


class LocalEngine(TokenEngine):
    """The usual engine. It batches in the fastest way that gives the same logits as a plain forward pass."""

    def __init__(
        self,
        plan: ModelRef,
        locate: Locate,
        runtime: RuntimeConfig,
        adapter: Path | None = None,
        identity: object = None,
    ) -> None:
        """Read the model's config. With an `adapter`, `locate` gives the base model's folder.

        Engines with an equal `identity` may share loaded weights.
        """
        self._adapter, self._identity = adapter, (type(self), identity or object(), runtime)
        self.key, self._plan, self._locate, self._runtime = plan.origin.key, plan, locate, runtime
        self._config = load_config(plan, locate(False))
        self.context = context_length(self._config)
        self._closing = ExitStack()

    def start(self, k: int = 1, stored_probes: Sequence[Probe] = ()) -> Setup:
        """Load the weights, unless an earlier stage has left them loaded. Only servers need `k` and the probes."""
        was_loaded = resident.is_loaded(self._identity)
        loading = resident.loaded(self._identity, lambda: nullcontext(self._load()))
        self.model, self.budget = self._closing.enter_context(loading)
        self._trunk = LastTrunk()
        self._closing.callback(self._let_go)
        self.vocab_size = self.model.vocab_size
        self.setup = self._describe(was_loaded)
        return self.setup

    def close(self) -> None:
        """Let go of the model. `resident` may keep it loaded for the next stage."""
        self._closing.close()

    def _let_go(self) -> None:
        """Drop this engine's references to the weights, so that they can be freed."""
        del self.model, self.budget, self._trunk

    def _load(self) -> tuple[LanguageModel, Budget]:
        """Load the model. Its budget is kept with it, since the budget remembers how much fits in memory."""
        runtime, key = self._runtime, self.key
        device = pick_device(runtime.device)
        if device.type == "cuda":
            # On an H100 torch prefers cuDNN's attention, which plans anew for each shape. Every batch has a new one.
            torch.backends.cuda.enable_cudnn_sdp(False)
            if device.index is not None:
                torch.cuda.set_device(device)  # pinned memory and custom kernels would otherwise use the first card
        if runtime.threads:
            torch.set_num_threads(runtime.threads)
        dtype = pick_dtype(self._plan.loading.dtype, device)
        try:
            weights = load_weights(self._plan, self._locate(True), dtype, runtime.device_map or device)
            if self._adapter:
                weights = prepare_for_inference(with_adapter(key, weights, self._adapter))
            model = self._prepare(weights)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            advice = "Free some" if runtime.device_map else "Set runtime.device_map: auto to use several cards"
            raise KilnError(
                f"{key}: {device} runs out of memory while loading it. {advice}, or serve it with engine: vllm."
            ) from None
        return model, Budget(model, runtime.batch_tokens, runtime.cache_tokens, lambda text: warn(f"{key}: {text}"))

    def _prepare(self, weights: Any) -> LanguageModel:
        return fastest(weights)

    def _describe(self, was_loaded: bool) -> Setup:
        model, dtype = self.model, dtype_name(self.model.model.dtype)
        if was_loaded:  # the stage that loaded it has printed the details
            return Setup("transformers", model.route, dtype, f"the model is still loaded, {model.route} route")
        places = getattr(model.model, "hf_device_map", None) or {"": model.device}
        description = (
            f"transformers in {dtype} on {', '.join(sorted({str(place) for place in places.values()}))}, "
            f"{model.route} route ({_ROUTES[model.route]}); kernels: {', '.join(model.kernels) or 'its own'}"
        )
        fallbacks = list(model.fallbacks)
        if (method := quantisation(self._config).get("quant_method")) in UNPACKED:
            fallbacks.append(f"its {method} weights are unpacked to {dtype}, since their kernels are code from the Hub")
        if model.route == "forest" and model.forest_limit < model.context:
            fallbacks.append(f"sequences past {model.forest_limit:,} tokens are padded, since its attention changes")
        return Setup("transformers", model.route, dtype, description, fallbacks)

    def score(
        self, requests: Sequence[Request], k: int, temperature: float = 1.0, vocab_size: int | None = None
    ) -> Callable[[], Scores]:
        """Queue the requests on the device, and return a function that waits for their scores.

        Ids from `vocab_size` on are left out. `temperature` applies to the top k, and not to the real token's score.
        """
        return ScoringPass(self.model, self.budget, vocab_size, self._trunk).submit(requests, k, temperature)

    def next_tokens(self, prompts: Sequence[np.ndarray], wanted: Sequence[int]) -> list[dict[int, float]]:
        """Return the log-probabilities of the token after each prompt, for the `wanted` ids and the likeliest."""
        requests = [Request.after(prompt, wanted[0]) for prompt in prompts]
        scores = ScoringPass(self.model, self.budget, trunk=self._trunk, wanted=wanted).submit(requests, 1)()
        return [dict(zip(*row, strict=True)) for row in zip(scores.ids.tolist(), scores.logprobs.tolist(), strict=True)]

    def generate(
        self,
        prompts: Sequence[np.ndarray],
        stopping: Stopping,
        vocab_size: int | None = None,
        sampling_params: SamplingParams | None = None,
    ) -> Iterator[tuple[int, list[int]]]:
        """Generate with continuous batching, and yield each prompt's index and its new tokens."""
        return Generator(
            self.model, stopping.max_new_tokens, stopping.finished, self.budget, vocab_size, sampling_params
        )(prompts)


class ReferenceEngine(LocalEngine):
    """An engine to check the others by. It loads as usual, and then runs one plain forward pass at a time."""

    def _prepare(self, weights: Any) -> LanguageModel:
        return LanguageModel(weights)

    @torch.inference_mode()
    def logits(self, tokens: Sequence[int] | np.ndarray) -> torch.Tensor:
        """Return the logits at every position of one sequence."""
        ids = torch.tensor(np.asarray(tokens, np.int64), device=self.model.device)
        return self.model.model(input_ids=ids[None], use_cache=False).logits[0]

    def score(
        self, requests: Sequence[Request], k: int, temperature: float = 1.0, vocab_size: int | None = None
    ) -> Callable[[], Scores]:
        """Score each request with a forward pass of its own."""
        parts = []
        for tokens, at in requests:
            logits = self.logits(tokens)[at - 1, :vocab_size].float().cpu()
            best = (logits / temperature).log_softmax(1).topk(min(k, logits.shape[1]))
            actual = logits.log_softmax(1)[np.arange(len(at)), tokens[at].astype(np.int64)]
            parts.append((best.indices, best.values, (logits / temperature).logsumexp(1), actual))
        return lambda: Scores(*(torch.cat(column).numpy() for column in zip(*parts, strict=True)))

    def generate(
        self,
        prompts: Sequence[np.ndarray],
        stopping: Stopping,
        vocab_size: int | None = None,
        sampling_params: SamplingParams | None = None,
    ) -> Iterator[tuple[int, list[int]]]:
        """Generate greedily, with a whole forward pass for every token."""
        assert not sampling_params, "it is only ever greedy"
        for index, prompt in enumerate(prompts):
            tokens: list[int] = []
            # The last new token is never fed back, so it needs no room in the context.
            while len(tokens) < min(stopping.max_new_tokens, self.context - len(prompt) + 1):
                tokens.append(int(self.logits([*prompt, *tokens])[-1, :vocab_size].argmax()))
                if stopping.finished(tokens):
                    break
            yield index, tokens
