"""Runs one model on many Ray workers. Inputs, results and local weights travel through Ray, so no disk is shared."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, TypeVar

from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import GENERATE_VERSION, LOGITS_VERSION, ModelPlan
from tokenkiln.config.schema import Runtime
from tokenkiln.engines.base import Engine, Setup
from tokenkiln.engines.local import LocalEngine
from tokenkiln.util import hub
from tokenkiln.util.cluster import QUEUED, Piece, connected, drive, require_same_release
from tokenkiln.util.errors import KilnError

Result = TypeVar("Result")
# Gives a piece to a started engine, and returns a function that finishes the result without the model.
Job = Callable[[Engine, Piece], Callable[[], Result]]

_PIECE_BYTES = 2**26
_VERSION = (LOGITS_VERSION, GENERATE_VERSION, 3)  # the last number changes with what a worker is sent or answers


class Worker:
    """Takes two pieces at once, in two threads: one is computed while the other's result is finished."""

    def __init__(
        self, plan: ModelPlan, runtime: Runtime, job: Job[Any, Any], files: dict[str, list[Any]], version: object
    ) -> None:
        self._settings, self._job, self._version = (plan, runtime, files), job, version
        self._engine: Engine | None = None
        # One thread drives the model, since torch keeps its thread count and current card for each thread.
        self._model_thread = ThreadPoolExecutor(1)

    def _load(self) -> Engine:
        import ray

        plan, runtime, files = self._settings
        origin = plan.origin
        with tempfile.TemporaryDirectory() as copy:
            for name, pieces in files.items():
                with (Path(copy) / name).open("wb") as file:
                    file.writelines(map(ray.get, pieces))
            folder = (
                hub.snapshot(origin.key, origin.repo, origin.commit, hub.MODEL_FILES) if origin.repo else Path(copy)
            )
            engine = LocalEngine(plan, lambda _: folder, runtime)
            engine.start()
        return engine

    def _submit(self, piece: object) -> tuple[Callable[[], object], Setup]:
        self._engine = self._engine or self._load()
        return self._job(self._engine, piece), self._engine.setup

    def compute(self, piece: object) -> tuple[object, Setup]:
        require_same_release(_VERSION, self._version)
        finish, setup = self._model_thread.submit(self._submit, piece).result()
        return finish(), setup


def run_on_ray(
    label: str,
    plan: ModelPlan,
    site: Site,
    job: Job[Piece, Result],
    pieces: Iterable[Piece],
    describe: Callable[[Piece], str],
) -> Iterator[tuple[Piece, Result, Setup]]:
    reported: list[Setup] = []
    with connected(site.runtime.ray_address) as ray:
        for piece, (result, setup) in drive(ray, _start_workers(ray, plan, site, job), pieces, describe):
            if setup not in reported:  # nodes may differ
                reported.append(setup)
                setup.report(f"{label} on Ray")
            yield piece, result, setup


def _start_workers(ray: Any, plan: ModelPlan, site: Site, job: Job[Any, Any]) -> list[Any]:
    runtime, origin = site.runtime, plan.origin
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
    files = {}
    folder = site.locate(origin) if origin.files else Path()
    for name in plan.files:
        if fnmatch(name, hub.SECOND_COPY):
            continue
        with (folder / name).open("rb") as file:
            files[name] = [ray.put(piece) for piece in iter(lambda: file.read(_PIECE_BYTES), b"")]
    runtime = dataclasses.replace(runtime, device="cuda" if gpus else "cpu")
    worker = ray.remote(Worker).options(max_restarts=-1, max_concurrency=QUEUED, scheduling_strategy="SPREAD", **needs)
    return [worker.remote(plan, runtime, job, files, _VERSION) for _ in range(min(count, runtime.workers or count))]
