"""Run one model on many Ray workers. Inputs, results and local weights travel through Ray, so no disk is shared."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tokenkiln.core import hub
from tokenkiln.core.context import RunContext, RuntimeConfig
from tokenkiln.core.errors import KilnError
from tokenkiln.core.pins import Pinned
from tokenkiln.core.ray import QUEUED, Piece, connected, drive, installed_code, require_same_release
from tokenkiln.models import resident
from tokenkiln.models.engine import Probe, Setup, Stopping, TokenEngine
from tokenkiln.models.inference.requests import SamplingParams
from tokenkiln.models.local import LocalEngine
from tokenkiln.models.ref import ModelRef

Result = TypeVar("Result")
# Gives a piece to a started engine, and returns a function that finishes the result without the model.
Job = Callable[[LocalEngine, Piece], Callable[[], Result]]

_PIECE_BYTES = 2**26
_MOST_PROMPTS = 256  # in a piece, whose completions come back only when all are finished
_Sent = dict[str, list[Any]]  # a file's name → Ray's references to its pieces


def _send(ray: Any, origin: Pinned, ctx: RunContext) -> _Sent:
    sent, folder = {}, ctx.locate(origin) if origin.files else Path()
    for name in origin.files:
        if "/" not in name and not fnmatch(name, hub.SECOND_COPY):
            with (folder / name).open("rb") as file:
                sent[name] = [ray.put(piece) for piece in iter(lambda: file.read(_PIECE_BYTES), b"")]
    return sent


def _receive(origin: Pinned, files: dict[str, _Sent], folder: Path) -> Path:
    import ray

    if origin.repo:
        return hub.snapshot(origin.key, origin.repo, origin.commit, hub.MODEL_FILES)
    folder.mkdir()
    for name, pieces in files[origin.key].items():
        with (folder / name).open("wb") as file:
            file.writelines(map(ray.get, pieces))
    return folder


class Worker:
    """A Ray actor with a copy of the model. It computes one piece while it finishes another's result."""

    def __init__(self, plan: ModelRef, runtime: RuntimeConfig, files: dict[str, _Sent], code: str) -> None:
        self._settings, self._code = (plan, runtime, files), code
        self._engine: LocalEngine | None = None
        # One thread drives the model, since torch keeps its thread count and current card for each thread.
        self._model_thread = ThreadPoolExecutor(1)

    def _load(self) -> LocalEngine:
        plan, runtime, files = self._settings
        with tempfile.TemporaryDirectory() as copy:
            own = _receive(plan.origin, files, Path(copy) / "own")
            base = _receive(plan.base, files, Path(copy) / "base") if plan.base else own
            engine = LocalEngine(plan, lambda _: base, runtime, own if plan.base else None)
            engine.start()
        return engine

    def _submit(self, piece: object, job: Job[Any, Any]) -> tuple[Callable[[], object], Setup]:
        self._engine = self._engine or self._load()
        return job(self._engine, piece), self._engine.setup

    def compute(self, piece: object, job: Job[Any, Any]) -> tuple[object, Setup]:
        """Run a job on one piece, loading the model first if needed. Return the result and the engine's setup."""
        require_same_release(self._code)
        finish, setup = self._model_thread.submit(self._submit, piece, job).result()
        return finish(), setup


def run_on_ray(
    label: str,
    plan: ModelRef,
    ctx: RunContext,
    job: Job[Piece, Result],
    pieces: Iterable[Piece],
    describe: Callable[[Piece], str],
) -> Iterator[tuple[Piece, Result, Setup]]:
    """Run `job` on each piece on Ray's workers, and yield each piece, its result and its worker's setup."""
    reported: list[Setup] = []
    with resident.loaded(["ray", plan.identity, ctx.runtime], partial(_cluster, plan, ctx)) as (ray, workers):
        for piece, (result, setup) in drive(ray, workers, pieces, describe, ray.put(job)):
            if setup not in reported:  # nodes may differ
                reported.append(setup)
                setup.report(f"{label} on Ray")
            yield piece, result, setup


@contextmanager
def _cluster(plan: ModelRef, ctx: RunContext) -> Iterator[tuple[Any, list[Any]]]:
    """Connect to Ray, start the model's workers, and yield the `ray` module and the workers."""
    with connected(ctx.runtime.ray_address) as ray:
        yield ray, _start_workers(ray, plan, ctx)


def _start_workers(ray: Any, plan: ModelRef, ctx: RunContext) -> list[Any]:
    runtime = ctx.runtime
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    gpus = 0 if runtime.device == "cpu" else int(sum(node.get("GPU", 0) for node in nodes))
    if runtime.device.startswith("cuda") and not gpus:
        raise KilnError("runtime.device: cuda was asked for, but the Ray cluster has no GPU.")
    if gpus:
        each = int(max(node.get("GPU", 0) for node in nodes)) if runtime.device_map else 1
        needs, count = {"num_gpus": each}, sum(int(node.get("GPU", 0)) // each for node in nodes)
    else:
        each = runtime.threads or int(min(node["CPU"] for node in nodes if node.get("CPU")))
        needs, count = {"num_cpus": each}, sum(int(node.get("CPU", 0)) // each for node in nodes)
        runtime = dataclasses.replace(runtime, threads=each)
    if not count:
        raise KilnError(f"runtime.threads: no Ray node has {each} cores.")
    files = {origin.key: _send(ray, origin, ctx) for origin in (plan.origin, plan.base) if origin}
    runtime = dataclasses.replace(runtime, device="cuda" if gpus else "cpu")
    worker = ray.remote(Worker).options(max_restarts=-1, max_concurrency=QUEUED, scheduling_strategy="SPREAD", **needs)
    return [worker.remote(plan, runtime, files, installed_code()) for _ in range(min(count, runtime.workers or count))]


@dataclass(frozen=True)
class _PromptPiece:
    first: int  # the index of its first prompt
    prompts: Sequence[np.ndarray]
    sampling_params: SamplingParams | None


class RayEngine(TokenEngine):
    """An engine that generates on Ray's workers, each of which loads the model."""

    def __init__(self, plan: ModelRef, ctx: RunContext, context: int) -> None:
        self.key, self.context, self._plan, self._ctx = plan.origin.key, context, plan, ctx

    def start(self, k: int = 1, stored_probes: Sequence[Probe] = ()) -> Setup:
        """Return a provisional setup. The workers start when the first prompts arrive."""
        self.setup = Setup("transformers", "ray", "unknown", "starting Ray's workers")  # their own will replace it
        return self.setup

    def require_known_ids(self, largest: int) -> None:
        """Do nothing, since each worker checks its own prompts once it has loaded the model."""

    def generate(
        self,
        prompts: Sequence[np.ndarray],
        stopping: Stopping,
        vocab_size: int | None = None,
        sampling_params: SamplingParams | None = None,
    ) -> Iterator[tuple[int, list[int]]]:
        """Cut the prompts into pieces for the workers, and yield each prompt's index and its new tokens."""
        size, cuts = min(_MOST_PROMPTS, len(prompts) // 8), [0]
        for index in range(1, len(prompts)):  # a prompt's samples stay together, and so share its keys and values
            if index - cuts[-1] >= size and not np.array_equal(prompts[index], prompts[index - 1]):
                cuts.append(index)
        pieces = (
            _PromptPiece(first, prompts[first:end], sampling_params and sampling_params.of(list(range(first, end))))
            for first, end in pairwise([*cuts, len(prompts)])
        )
        job = partial(_generate_piece, stopping, vocab_size)
        for piece, outputs, setup in run_on_ray(self.key, self._plan, self._ctx, job, pieces, _describe_piece):
            self.setup = setup
            yield from ((piece.first + index, tokens) for index, tokens in outputs)


def _generate_piece(
    stopping: Stopping, vocab_size: int | None, engine: LocalEngine, piece: _PromptPiece
) -> Callable[[], list[tuple[int, list[int]]]]:
    engine.require_known_ids(max(int(prompt.max()) for prompt in piece.prompts))
    outputs = list(engine.generate(piece.prompts, stopping, vocab_size, piece.sampling_params))
    return lambda: outputs


def _describe_piece(piece: _PromptPiece) -> str:
    return f"a block of {len(piece.prompts)} samples"
