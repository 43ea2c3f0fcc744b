"""Spreads shards over Ray workers. Inputs, results and local weights travel through Ray, so no disk is shared."""

import dataclasses
import os
import tempfile
from collections import deque
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenkiln import hub
from tokenkiln.config.plans import LOGITS_VERSION, TeacherPlan
from tokenkiln.config.schema import Runtime
from tokenkiln.errors import KilnError
from tokenkiln.logits.compute import Sink, Teacher
from tokenkiln.logits.work import Work
from tokenkiln.models import load_model
from tokenkiln.site import Site
from tokenkiln.terminal import warn

_PIECE_BYTES = 2**26
_ATTEMPTS = 4  # for each shard, so that one that kills every worker ends the run
_QUEUED = 2  # for each worker, so that it never waits for the driver


class Worker:
    def __init__(self, plan: TeacherPlan, runtime: Runtime, vocab_size: int, files: dict[str, list[Any]]) -> None:
        self._settings = plan, runtime, vocab_size, files
        self._teacher: Teacher | None = None

    def _load(self) -> Teacher:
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
            model = load_model(plan.model, folder, runtime)
        return Teacher(origin.key, model, plan.storing, vocab_size, runtime.batch_tokens)

    def compute(self, work: Work, version: int) -> bytes:
        if version != LOGITS_VERSION:
            raise KilnError("runtime.engine: a Ray node has another release of tokenkiln. Install the same one on all.")
        self._teacher = self._teacher or self._load()
        return self._teacher.submit(work)()


def run_on_ray(works: Iterable[Work], sink: Sink, plan: TeacherPlan, site: Site, vocab_size: int) -> None:
    try:
        import ray
    except ImportError:
        raise KilnError('runtime.engine: Ray is not installed. Install tokenkiln with its "ray" extra.') from None

    address = site.runtime.ray_address or os.environ.get("RAY_ADDRESS")
    try:
        ray.init(address) if address else ray.init("local", include_dashboard=False)
    except ConnectionError:
        raise KilnError(f"runtime.ray_address: no Ray cluster answers at {address}.") from None
    try:
        _drive(ray, _start_workers(ray, plan, site, vocab_size), works, sink)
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
    for name in origin.files:
        with (folder / name).open("rb") as file:
            files[name] = [ray.put(piece) for piece in iter(lambda: file.read(_PIECE_BYTES), b"")]
    runtime = dataclasses.replace(runtime, device="cuda" if gpus else "cpu")
    worker = ray.remote(Worker).options(max_restarts=-1, scheduling_strategy="SPREAD", **needs)
    return [worker.remote(plan, runtime, vocab_size, files) for _ in range(min(count, runtime.workers or count))]


def _drive(ray: Any, workers: list[Any], works: Iterable[Work], sink: Sink) -> None:
    """A worker gets shards only once it has answered, so one whose node never returns holds none back."""
    waiting = deque((work, 1) for work in works)
    starting = {worker.__ray_ready__.remote(): worker for worker in workers}
    running: dict[Any, tuple[Any, Work, int]] = {}
    free: deque[Any] = deque()
    while waiting or running:
        while waiting and free:
            worker, (work, attempt) = free.popleft(), waiting.popleft()
            running[worker.compute.remote(work, LOGITS_VERSION)] = worker, work, attempt
        (done,), _ = ray.wait([*running, *starting])
        if done in starting:
            worker = starting.pop(done)
            if _result(ray, done) is not None:
                free.extend([worker] * _QUEUED)
            elif not (running or starting or free):
                raise KilnError("runtime.engine: no Ray worker could start. Is tokenkiln installed on every node?")
            continue
        worker, work, attempt = running.pop(done)
        if (content := _result(ray, done)) is not None:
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
