"""Find the servers that hold a model, spread requests over them, and ride out their failures.

A server that fails gets no work until it has passed the check of its model again. An answer counts only once its server
has passed that check after giving it, since a proxy can swap the model behind an open connection.
"""

import asyncio
import re
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import TypeVar

import msgspec

from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import KilnError
from tokenkiln.core.terminal import printable, warn
from tokenkiln.models.http import Client, TransientError
from tokenkiln.models.ref import ModelRef

T = TypeVar("T")

WAITS_S = (0.25, 0.5, 1, 2, 4, 8, 16, 30)  # between the attempts to reach a server that has failed
# Each check of a server's model costs it a forward pass, and a kill loses the answers that wait for a check.
_CONFIRM_EVERY_S = 5
_MOST_FAILURES = 10  # how often one request may fail on servers that are otherwise well
_MOST_REFUSALS = 50  # for HTTP 429, which says nothing about the request

_QUICK_ATTEMPTS = 3  # a server that is down at the start should not hold the run up for a minute


@dataclass(eq=False)
class Server:
    """One server of a model, and the state of its requests."""

    url: str
    model: str  # the name under which it serves the model
    max_model_len: int
    busy: int = 0
    limit: float = 0  # how many requests may run at once. It halves on HTTP 429, and slowly grows back
    lost: TransientError | None = None  # why it was given up
    recovery: asyncio.Task[None] | None = None
    checking: asyncio.Lock = field(default_factory=asyncio.Lock)


async def with_retries(attempt: Callable[[], Awaitable[T]], waits: Sequence[float], first_wait: float = 0) -> T:
    """Await `attempt()`, and try again after each of `waits` for as long as it raises TransientError."""
    await asyncio.sleep(first_wait)
    for wait in waits:
        try:
            return await attempt()
        except TransientError as failure:
            await asyncio.sleep(max(wait, failure.retry_after))
    return await attempt()


async def all_of(works: Sequence[Awaitable[T]]) -> list[T]:
    """Await several things as `asyncio.gather` does, but cancel the others when one fails."""
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class Pool:
    """The servers of one model. A job is a coroutine function that sends one request to the server it is given."""

    def __init__(self, key: str, servers: list[Server], limit: int, check: Callable[[Server], Awaitable[None]]) -> None:
        """Allow `limit` requests at once on each server. `check` raises KilnError if a server's model is wrong."""
        self._key, self._servers, self._limit, self._check = key, servers, 0, check
        self._changed = asyncio.Condition()
        self._fatal: KilnError | None = None
        self.set_limit(limit)

    def set_limit(self, limit: int) -> None:
        """Set how many requests each server may have at once."""
        if limit != self._limit:
            self._limit = limit
            for server in self._servers:
                server.limit = limit

    async def run(self, jobs: Sequence[Callable[[Server], Awaitable[T]]]) -> list[T]:
        """Run all jobs, and return their results in order."""
        results: dict[int, T] = {}
        while waiting := [number for number in range(len(jobs)) if number not in results]:
            answers = await all_of([self._answer(jobs[number]) for number in waiting])
            passed = await self._confirmed({server for server, _ in answers})
            for number, (server, result) in zip(waiting, answers, strict=True):
                if server in passed:
                    results[number] = result
        return [results[number] for number in range(len(jobs))]

    async def run_each(
        self, jobs: Sequence[Callable[[Server], Awaitable[T]]], deliver: Callable[[tuple[int, T]], None]
    ) -> None:
        """Like `run`, but deliver each job's number and result soon after it ends, whatever the others take.

        A finished job is replaced at once, so a slow one never leaves a server idle.
        """
        waiting = deque(range(len(jobs)))
        unconfirmed: list[tuple[int, Server, T]] = []
        at_once, time_to_confirm = self._limit * len(self._servers), asyncio.Event()

        async def take_jobs() -> None:
            while waiting:
                number = waiting.popleft()
                server, result = await self._answer(jobs[number])
                unconfirmed.append((number, server, result))
                if len(unconfirmed) >= at_once:
                    time_to_confirm.set()

        async def deliver_while(working: asyncio.Task[list[None]]) -> None:
            working.add_done_callback(lambda _: time_to_confirm.set())
            try:
                while unconfirmed or not working.done():
                    with suppress(TimeoutError):
                        await asyncio.wait_for(time_to_confirm.wait(), _CONFIRM_EVERY_S)
                    time_to_confirm.clear()
                    answers = unconfirmed.copy()
                    unconfirmed.clear()
                    passed = await self._confirmed({server for _, server, _ in answers})
                    for number, server, result in answers:
                        if server in passed:
                            deliver((number, result))
                        else:
                            waiting.append(number)
                working.result()
            finally:
                working.cancel()
                await asyncio.gather(working, return_exceptions=True)

        while waiting:  # a second round is for the answers of a server that was given up
            takers = [take_jobs() for _ in range(at_once)]
            await deliver_while(asyncio.create_task(all_of(takers)))

    async def _confirmed(self, servers: set[Server]) -> set[Server]:
        """Return the servers that still hold the right model."""
        used = list(servers)
        return set(compress(used, await all_of([self._confirm(server) for server in used])))

    async def _answer(self, job: Callable[[Server], Awaitable[T]]) -> tuple[Server, T]:
        failures = refusals = 0
        while True:
            server = await self._take()
            try:
                result = await job(server)
                server.limit = min(self._limit, server.limit + 1 / server.limit)
                return server, result
            except TransientError as failure:
                if failure.status == 429:
                    refusals += 1
                else:
                    failures += 1
                if failures == _MOST_FAILURES or refusals == _MOST_REFUSALS:
                    raise self._giving_up(f"a request keeps failing, last on {server.url} with {failure}") from None
                self._rest(server, failure)
            finally:
                server.busy -= 1
                await self._wake()

    async def _take(self) -> Server:
        async with self._changed:
            while not self._fatal:
                well = (server for server in self._servers if not (server.lost or server.recovery))
                if free := [server for server in well if server.busy < int(server.limit)]:
                    server = min(free, key=lambda server: server.busy)
                    server.busy += 1
                    return server
                await self._changed.wait()
            raise self._fatal

    async def _wake(self) -> None:
        async with self._changed:
            self._changed.notify_all()

    async def _confirm(self, server: Server) -> bool:
        if not (server.lost or server.recovery):
            try:
                async with server.checking:
                    await self._check(server)
            except TransientError as failure:
                self._rest(server, failure)
        if server.recovery:
            await asyncio.shield(server.recovery)
        if self._fatal:
            raise self._fatal
        return not server.lost

    def _rest(self, server: Server, failure: TransientError) -> None:
        if server.lost or server.recovery:
            return
        if failure.status == 429:
            server.limit = max(1, min(server.limit, server.busy) / 2)
        else:
            warn(f"{self._key}: {server.url}: {failure}. Trying again.")
        server.recovery = asyncio.create_task(self._recover(server, failure))

    def give_up(self, server: Server, failure: TransientError) -> None:
        """Stop using a server that keeps failing. Raise an error if it was the last one."""
        server.lost = failure
        if all(other.lost for other in self._servers):
            raise self._giving_up(f"no server is left. {server.url} keeps failing with {failure}") from None
        warn(f"{self._key}: {server.url} keeps failing with {failure}, so the other servers take its work.")

    async def _recover(self, server: Server, cause: TransientError) -> None:
        try:
            try:
                await with_retries(lambda: self._check(server), WAITS_S[1:], max(WAITS_S[0], cause.retry_after))
            except TransientError as failure:
                self.give_up(server, failure)
        except KilnError as error:
            self._fatal = error
        finally:
            server.recovery = None
            await self._wake()

    def _giving_up(self, why: str) -> KilnError:
        return KilnError(f"{self._key}: {why}. Finished work is kept: run again once the server is well.")


class _Served(msgspec.Struct):
    id: str
    root: str | None = None  # what the server was started with: a Hub name or a folder
    max_model_len: int | None = None
    parent: str | None = None  # an adapter's base model, whose max_model_len it shares


class _Listing(msgspec.Struct):
    data: list[_Served]


async def find_servers(client: Client, plan: ModelRef, ctx: RunContext) -> list[Server]:
    """Ask each of `runtime.servers` what it serves, and return those that hold the model."""
    key, engine = plan.origin.key, plan.serving.engine if plan.serving else ""
    urls = list(dict.fromkeys(url.rstrip("/").removesuffix("/v1") for url in ctx.runtime.servers))
    if not urls:
        raise KilnError(
            f'{key}: engine {engine} needs a server. Set runtime.servers, such as ["http://127.0.0.1:8000"], '
            "or TOKENKILN_SERVERS."
        )
    found, others, silent = [], [], []
    for url, listing in zip(urls, await all_of([_list_models(client, url) for url in urls]), strict=True):
        if isinstance(listing, str):
            silent.append(f"{url} cannot be used: {listing}")
        elif served := next((served for served in listing if _is_meant(served, plan, ctx)), None):
            lengths = {each.id: each.max_model_len for each in listing}
            served.max_model_len = served.max_model_len or lengths.get(served.parent or "")
            found.append(_accept(url, served, plan))
        else:
            others.append(f"{url} serves {', '.join(map(_described, listing)) or 'nothing'}")
    if not found and not others:
        raise KilnError(printable(f"{key}: {'. '.join(silent)}. Start the server, and wait until it has loaded."))
    if not found:
        wanted = (plan.serving and plan.serving.served_as) or plan.origin.repo or ctx.locations.get(key)
        advice = f"If one of them is this model, set {key}.served_as to its name."
        raise KilnError(printable(f"{key}: no server holds {wanted}. {'. '.join(others + silent)}. {advice}"))
    for problem in silent:
        warn(f"{key}: {problem}. Going on without it.")
    return found


async def _list_models(client: Client, url: str) -> list[_Served] | str:
    """Return a server's models, or the reason why it lists none."""

    async def attempt() -> bytes:
        return await client.request(f"{url}/v1/models")

    try:
        try:
            content = await with_retries(attempt, WAITS_S[:_QUICK_ATTEMPTS])
        except TransientError as failure:
            if failure.status is None:
                raise
            content = await with_retries(attempt, WAITS_S[_QUICK_ATTEMPTS:])
        return msgspec.json.decode(content, type=_Listing).data
    except TransientError as failure:
        return str(failure) if failure.status else "nothing answers there"
    except KilnError as error:
        return str(error).rstrip(".")
    except msgspec.DecodeError:
        return "its /v1/models is no list of models"


def _hub_name(served: _Served) -> str | None:
    """Return the Hub repository that a server was started with, by name or from the Hub's cache, or None."""
    if cached := re.search(r"models--([\w.-]+?)--([\w.-]+)/snapshots/", served.root or ""):
        return f"{cached[1]}/{cached[2]}"
    return served.root if re.fullmatch(r"\w[\w.-]*/[\w.-]+", served.root or "") else None


def _described(served: _Served) -> str:
    origin = _hub_name(served) or served.root
    return served.id if origin in (None, served.id) else f"{served.id} (from {origin})"


def _is_meant(served: _Served, plan: ModelRef, ctx: RunContext) -> bool:
    if plan.serving and plan.serving.served_as:
        return served.id == plan.serving.served_as
    names = [served.id, served.root or served.id]
    if repo := plan.origin.repo:
        return repo.lower() in map(str.lower, names) or _cached_commit(served, repo) is not None
    folder = Path(ctx.locations.get(plan.origin.key, ctx.root)).resolve()
    return any((ctx.root / name).resolve() == folder for name in names)


def _cached_commit(served: _Served, repo: str) -> str | None:
    """Return the commit in the path of a server that was started on a folder of the Hub's cache, or None."""
    found = re.search(rf"models--{re.escape(repo.replace('/', '--'))}/snapshots/([0-9a-f]{{40}})", served.root or "")
    return found[1] if found else None


def _accept(url: str, served: _Served, plan: ModelRef) -> Server:
    origin = plan.origin
    if origin.repo and (commit := _cached_commit(served, origin.repo)) not in (None, origin.commit):
        raise KilnError(
            f"{origin.key}: {url} serves commit {commit}, but {origin.commit} is pinned. "
            f"Start vLLM with --revision {origin.commit}, or set {origin.key}.revision."
        )
    # Only a warning, since a quantised copy or a mirror has another name too.
    name = _hub_name(served) if origin.repo or origin.files else None
    if name and name.lower() != (origin.repo or "").lower() and not Path(name).is_dir():
        warn(f"{origin.key}: {url} serves {_described(served)}. Is that {origin.repo or 'the model in its path'}?")
    if not served.max_model_len and plan.serving and plan.serving.engine == "vllm":
        raise KilnError(f"{origin.key}: {url} gives no max_model_len for its model, so it is not a vLLM server.")
    return Server(url, served.id, served.max_model_len or 0)
