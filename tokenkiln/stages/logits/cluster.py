"""Spreads shards over Ray workers. Inputs, results and local weights travel through Ray, so no disk is shared."""

import dataclasses
import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import LOGITS_VERSION, TeacherPlan
from tokenkiln.config.schema import Runtime
from tokenkiln.engines.base import Setup
from tokenkiln.engines.local import LocalEngine
from tokenkiln.stages.logits.compute import ShardMaker, Sink
from tokenkiln.stages.logits.work import Work
from tokenkiln.util import hub
from tokenkiln.util.errors import KilnError
from tokenkiln.util.terminal import warn

_PIECE_BYTES = 2**26
_ATTEMPTS = 4  # for each shard, so that one that kills every worker ends the run
_QUEUED = 2  # for each worker, so that it never waits for the driver
_VERSION = (LOGITS_VERSION, 2)  # the second number changes with what a worker is sent or answers


class Worker:
    """Takes two shards at once, in two threads: one is computed while the other's results are encoded."""

    def __init__(self, plan: TeacherPlan, runtime: Runtime, vocab_size: int, files: dict[str, list[Any]]) -> None:
        self._settings = plan, runtime, vocab_size, files
        self._loaded: tuple[ShardMaker, Setup] | None = None
        # One thread drives the model, since torch keeps its thread count and current card for each thread.
        self._model_thread = ThreadPoolExecutor(1)

    def _load(self) -> tuple[ShardMaker, Setup]:
        import ray

        plan, runtime, vocab_size, files = self._settings
        origin = plan.model.origin
        with tempfile.TemporaryDirectory() as copy:
            for name, pieces in files.items():
                with (Path(copy) / name).open("wb") as file:
                    file.writelines(map(ray.get, pieces))
            folder = (
                hub.snapshot(origin.key, origin.repo, origin.commit, hub.MODEL_FILES) if origin.repo else Path(copy)
            )
            engine = LocalEngine(plan.model, lambda _: folder, runtime)
            setup = engine.start()
        return ShardMaker(engine, plan.storing, vocab_size), setup

    def _submit(self, work: Work) -> tuple[Callable[[], bytes], Setup]:
        self._loaded = self._loaded or self._load()
        maker, setup = self._loaded
        return maker.submit(work), setup

    def compute(self, work: Work, version: tuple[int, int]) -> tuple[bytes, Setup]:
        if version != _VERSION:
            raise KilnError("runtime.engine: a Ray node has another release of tokenkiln. Install the same one on all.")
        encode, setup = self._model_thread.submit(self._submit, work).result()
        return encode(), setup


def run_on_ray(label: str, works: Iterable[Work], sink: Sink, plan: TeacherPlan, site: Site, vocab_size: int) -> None:
    try:
        import ray
    except ImportError:
        raise KilnError('runtime.engine: Ray is not installed. Install tokenkiln with its "ray" extra.') from None

    address = site.runtime.ray_address or os.environ.get("RAY_ADDRESS")
    try:
        if address:
            ray.init(address)
        else:
            ray.init("local", include_dashboard=False)
    except ConnectionError:
        raise KilnError(f"runtime.ray_address: no Ray cluster answers at {address}.") from None
    try:
        _drive(label, ray, _start_workers(ray, plan, site, vocab_size), works, sink)
    finally:
        ray.shutdown()


def _start_workers(ray: Any, plan: TeacherPlan, site: Site, vocab_size: int) -> list[Any]:
    runtime, origin = site.runtime, plan.model.origin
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
    for name in plan.model.files:
        if fnmatch(name, hub.SECOND_COPY):
            continue
        with (folder / name).open("rb") as file:
            files[name] = [ray.put(piece) for piece in iter(lambda: file.read(_PIECE_BYTES), b"")]
    runtime = dataclasses.replace(runtime, device="cuda" if gpus else "cpu")
    worker = ray.remote(Worker).options(max_restarts=-1, max_concurrency=_QUEUED, scheduling_strategy="SPREAD", **needs)
    return [worker.remote(plan, runtime, vocab_size, files) for _ in range(min(count, runtime.workers or count))]


def _drive(label: str, ray: Any, workers: list[Any], works: Iterable[Work], sink: Sink) -> None:
    """A worker gets shards only once it has answered, so one whose node never returns holds none back."""
    waiting = deque((work, 1) for work in works)
    starting = {worker.__ray_ready__.remote(): worker for worker in workers}
    running: dict[Any, tuple[Any, Work, int]] = {}
    free: deque[Any] = deque()
    reported: list[Setup] = []
    while waiting or running:
        while waiting and free:
            worker, (work, attempt) = free.popleft(), waiting.popleft()
            running[worker.compute.remote(work, _VERSION)] = worker, work, attempt
        (done,), _ = ray.wait([*running, *starting])
        if done in starting:
            worker = starting.pop(done)
            if _result(ray, done) is not None:
                free.extend([worker] * _QUEUED)
            elif not (running or starting or free):
                raise KilnError("runtime.engine: no Ray worker could start. Is tokenkiln installed on every node?")
            continue
        worker, work, attempt = running.pop(done)
        if (result := _result(ray, done)) is not None:
            content, setup = result
            if setup not in reported:  # nodes may differ
                reported.append(setup)
                setup.report(f"{label} on Ray")
            sink(work, content)
            free.append(worker)
            continue
        if attempt == _ATTEMPTS:
            raise KilnError(f"runtime.engine: Ray workers keep dying on the shard from row {work.rows[0]}.")
        warn(f"a Ray worker died, so the shard from row {work.rows[0]} is computed again.")
        waiting.appendleft((work, attempt + 1))
        free = deque(other for other in free if other is not worker)
        if all(other is not worker for other in starting.values()):
            starting[worker.__ray_ready__.options(max_task_retries=-1).remote()] = worker


def _result(ray: Any, task: Any) -> Any:
    """None if its worker died."""
    try:
        return ray.get(task)
    except ray.exceptions.RayTaskError as error:
        raise error.cause if isinstance(error.cause, KilnError) else error from None
    except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError):
        return None
