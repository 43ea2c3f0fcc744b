"""Each route, generation and the out-of-memory retry against a plain forward pass, on models loaded from disk."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.architectures import ROUTES, VOCAB, build
from tokenkiln.core.context import RuntimeConfig
from tokenkiln.core.pins import Pinned
from tokenkiln.models.config import LoadingConfig
from tokenkiln.models.engine import Engine, Stopping
from tokenkiln.models.inference.requests import Request
from tokenkiln.models.inference.scoring import ScoringPass
from tokenkiln.models.local import LocalEngine, ReferenceEngine
from tokenkiln.models.ref import ModelRef

Result = dict[str, Any]  # with "ok"


def started(kind: type[LocalEngine], folder: Path, dtype: Any, runtime: RuntimeConfig) -> Any:
    engine = kind(ModelRef(Pinned(folder.name), LoadingConfig(dtype=dtype)), lambda _: folder, runtime)
    engine.start()
    return engine


def _sequences(count: int, longest: int) -> list[np.ndarray]:
    """Several windows long. Two in three share a prefix."""
    rng = np.random.default_rng(0)
    prefix = rng.integers(2, VOCAB, 33)
    return [
        np.append(prefix[: 33 * (i % 3 > 0)], rng.integers(2, VOCAB, rng.integers(3, longest))) for i in range(count)
    ]


def _requests(sequences: list[np.ndarray]) -> list[Request]:
    return [Request(tokens, np.arange(1, len(tokens))) for tokens in sequences]


def _regret(engine: Engine, exact: ReferenceEngine, prompts: list[np.ndarray]) -> float:
    """How far the generated tokens' logits lie below the best ones of a float32 pass, on average."""
    generated = dict(engine.generate(prompts, Stopping(10, lambda _: False)))
    gaps = []
    for index, prompt in enumerate(prompts):
        tokens = generated[index]
        logits = exact.logits([*prompt, *tokens])[len(prompt) - 1 : -1].cpu()
        gaps.append(logits.amax(1) - logits[np.arange(10), tokens])
    return float(torch.cat(gaps).mean())


def check_architecture(name: str, scratch: Path, runtime: RuntimeConfig, dtype: str) -> Result:
    """In half precision, the fast path may be twice as far from float32 as a plain pass in that precision is."""
    folder = scratch / name
    build(name).save_pretrained(folder)
    exact, engine = started(ReferenceEngine, folder, "float32", runtime), started(LocalEngine, folder, dtype, runtime)
    sequences = _sequences(9, 60)
    requests = _requests(sequences)
    expected = exact.score(requests, 5)()

    def error(scores: Any) -> float:
        return float(
            max(np.abs(scores.actual - expected.actual).mean(), np.abs(scores.logprobs - expected.logprobs).mean())
        )

    plain = exact if dtype == "float32" else started(ReferenceEngine, folder, dtype, runtime)
    allowed = 2 * error(plain.score(requests, 5)()) + 1e-4
    errors = {
        engine.setup.route: error(engine.score(requests, 5)()),
        "plain": error(ScoringPass(plain.model).submit(requests, 5)()),
        "generation": _regret(engine, exact, [*sequences[:3], sequences[1]]),
    }
    return {
        "ok": engine.setup.route == ROUTES[name] and all(found <= allowed for found in errors.values()),
        "setup": engine.setup.description,
        "fallbacks": engine.setup.fallbacks,
        "errors": errors,
        "allowed": allowed,
    }


@contextmanager
def _little_memory(engine: LocalEngine) -> Iterator[None]:
    """On a GPU, this process gets 64 MB beyond what it holds. A CPU has no such limit, so there it is acted out."""
    device = engine.model.device
    if device.type != "cuda":

        def limit(module: Any, inputs: Any) -> None:
            if inputs[0].numel() > 400:
                raise torch.OutOfMemoryError

        with engine.model.model.get_input_embeddings().register_forward_pre_hook(limit):
            yield
        return
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved(device) + 2**26) / total, device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, device)


def check_out_of_memory(scratch: Path, runtime: RuntimeConfig) -> Result:
    folder, on_cuda = scratch / "wide", runtime.device != "cpu"
    build(intermediate_size=8192 if on_cuda else 48, initializer_range=0.1).save_pretrained(folder)
    exact, sequences = started(ReferenceEngine, folder, "float32", runtime), _sequences(60 if on_cuda else 12, 200)
    expected = exact.score(_requests(sequences), 5)()
    result: Result = {"ok": True}
    for work in ("scoring", "generation"):
        engine = started(LocalEngine, folder, "float32", runtime)
        before = engine.budget.tokens
        with _little_memory(engine):
            if work == "scoring":
                error = float(np.abs(engine.score(_requests(sequences), 5)().logprobs - expected.logprobs).max())
            else:
                error = _regret(engine, exact, sequences)
        result[work] = {"error": error, "budget": [before, engine.budget.tokens]}
        result["ok"] &= error < 1e-3 and engine.budget.tokens < before
    return result
