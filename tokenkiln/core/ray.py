"""Hand pieces of work to Ray workers, and give a piece to another worker if the first one dies."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from tokenkiln.core.errors import KilnError
from tokenkiln.core.files import digest
from tokenkiln.core.terminal import warn

Piece = TypeVar("Piece")

QUEUED = 2  # pieces for each worker, so that it never waits for the driver
_ATTEMPTS = 4  # for each piece, so that one that kills every worker ends the run


@contextmanager
def connected(address: str | None) -> Iterator[Any]:
    """Connect to a Ray cluster, or start a local one if there is no address, and yield the `ray` module."""
    try:
        import ray
    except ImportError:
        raise KilnError('runtime.engine: Ray is not installed. Install tokenkiln with its "ray" extra.') from None

    address = address or os.environ.get("RAY_ADDRESS")
    try:
        if address:
            ray.init(address)
        else:
            ray.init("local", include_dashboard=False)
    except ConnectionError:
        raise KilnError(f"runtime.ray_address: no Ray cluster answers at {address}.") from None
    try:
        yield ray
    finally:
        ray.shutdown()


@cache
def installed_code() -> str:
    """Return a hash of tokenkiln's source files, so that two machines can compare their releases."""
    package = Path(__file__).parents[1]
    return digest([file.read_text(encoding="utf-8") for file in sorted(package.rglob("*.py"))])


def require_same_release(drivers_code: str) -> None:
    """Refuse to work for a driver whose `installed_code` differs from this node's."""
    if installed_code() != drivers_code:
        raise KilnError("runtime.engine: a Ray node has another release of tokenkiln. Install the same one on all.")


def drive(
    ray: Any, workers: list[Any], pieces: Iterable[Piece], describe: Callable[[Piece], str], *shared: Any
) -> Iterator[tuple[Piece, Any]]:
    """Call `compute(piece, *shared)` on some worker for each piece, and yield pieces and results as they finish.

    Pieces are read only as they are needed. A worker gets pieces only once it has started, so a worker whose node never
    comes up holds none back.
    """
    fresh = ((piece, 1) for piece in pieces)
    waiting = deque(islice(fresh, 1))
    starting = {worker.__ray_ready__.remote(): worker for worker in workers}
    running: dict[Any, tuple[Any, Piece, int]] = {}
    free: deque[Any] = deque()
    while waiting or running:
        while waiting and free:
            worker, (piece, attempt) = free.popleft(), waiting.popleft()
            running[worker.compute.remote(piece, *shared)] = worker, piece, attempt
            if not waiting:
                waiting.extend(islice(fresh, 1))
        (done,), _ = ray.wait([*running, *starting])
        if done in starting:
            worker = starting.pop(done)
            if _result(ray, done) is not None:
                free.extend([worker] * QUEUED)
            elif not (running or starting or free):
                raise KilnError("runtime.engine: no Ray worker could start. Is tokenkiln installed on every node?")
            continue
        worker, piece, attempt = running.pop(done)
        if (result := _result(ray, done)) is not None:
            free.append(worker)
            yield piece, result
            continue
        if attempt == _ATTEMPTS:
            raise KilnError(f"runtime.engine: Ray workers keep dying on {describe(piece)}.")
        warn(f"a Ray worker died, so {describe(piece)} is computed again.")
        waiting.appendleft((piece, attempt + 1))
        free = deque(other for other in free if other is not worker)
        if all(other is not worker for other in starting.values()):
            starting[worker.__ray_ready__.options(max_task_retries=-1).remote()] = worker


def _result(ray: Any, task: Any) -> Any:
    """Return a Ray task's result, or None if its worker died."""
    try:
        return ray.get(task)
    except ray.exceptions.RayTaskError as error:
        raise error.cause if isinstance(error.cause, KilnError) else error from None
    except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError):
        return None
