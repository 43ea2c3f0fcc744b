"""Send requests to model servers from an event loop in its own thread, and sort their failures."""

import asyncio
import json
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

import aiohttp

from tokenkiln.core.errors import KilnError
from tokenkiln.core.terminal import printable

T = TypeVar("T")

KEY_NAMES = ("TOKENKILN_API_KEY", "VLLM_API_KEY")
# A busy server may queue a request for long. Only one that is silent for longer than this counts as lost.
_SILENCE_S = 1800
_OPEN_FILES = 2**14
_LONGEST_RETRY_AFTER_S = 120


class TransientError(Exception):
    """A failure that may pass: 408, 429, 5xx or a lost connection. `status` is None for the last."""

    def __init__(self, what: str, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(what)
        self.status, self.retry_after = status, retry_after


class RefusedError(KilnError):
    """An answer that asking again would not change."""

    def __init__(self, message: str, status: int, reason: str) -> None:
        super().__init__(message)
        self.status, self.reason = status, reason


def _allow_many_connections() -> None:
    """Raise this process's limit on open files, since each request in flight takes one."""
    with suppress(ImportError, ValueError):  # Windows has no such limit, and macOS may refuse
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _OPEN_FILES:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, _OPEN_FILES) if hard > 0 else _OPEN_FILES, hard))


class Client:
    """An HTTP session that synchronous code uses through `submit`."""

    def __init__(self, key: str | None = None) -> None:
        """Start the event loop. Without a `key`, requests carry the API key in the environment, if there is one."""
        _allow_many_connections()
        self._key = key or next((os.environ[name].strip() for name in KEY_NAMES if os.environ.get(name)), "")
        if not (self._key.isascii() and self._key.isprintable()):
            raise KilnError(f"the key in {' or '.join(KEY_NAMES)} holds characters that cannot be sent.")
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._session = self.submit(self._open()).result()

    async def _open(self) -> aiohttp.ClientSession:
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        # The callers bound the requests. vLLM closes a connection that has been idle for five seconds.
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=3)
        return aiohttp.ClientSession(connector=connector, headers=headers, read_bufsize=2**20)

    def submit(self, work: Coroutine[object, object, T]) -> Future[T]:
        """Run a coroutine on the client's event loop."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def request(self, url: str, body: dict[str, object] | None = None, extra_s: float = 0) -> bytes:
        """POST `body`, or GET without one, and return the answer. Raise TransientError if a retry may help.

        `extra_s` is added to the time for which the server may be silent. A redirect is not followed, since it would
        take the key and the data somewhere else.
        """
        patient = aiohttp.ClientTimeout(total=None, sock_connect=10, sock_read=_SILENCE_S + extra_s)
        method, timeout = ("POST", patient) if body else ("GET", aiohttp.ClientTimeout(total=30))
        try:
            async with self._session.request(method, url, json=body, allow_redirects=False, timeout=timeout) as reply:
                content, status, after = await reply.read(), reply.status, reply.headers.get("Retry-After", "")
        except aiohttp.ClientSSLError as error:
            raise KilnError(f"{url}: no secure connection could be made ({error}).") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise TransientError(f"a lost connection ({type(error).__name__})") from None
        if status == 200:
            return content
        reason = self._reason(content)
        answer = f"HTTP {status}: {reason}" if reason else f"HTTP {status}"
        if status in (408, 429) or status >= 500:
            wait = min(float(after), _LONGEST_RETRY_AFTER_S) if after.isdecimal() else 0
            raise TransientError(answer, status, wait)
        if status in (401, 403):
            advice = "The key was not accepted: check" if self._key else "It needs a key: set"
            raise RefusedError(f"{url} answered HTTP {status}. {advice} {KEY_NAMES[0]}.", status, reason)
        raise RefusedError(f"{url} answered {answer}", status, reason)

    def _reason(self, content: bytes) -> str:
        try:
            answer = json.loads(content)
            error = answer.get("error") or answer.get("detail") or answer
            text = str(error["message"] if isinstance(error, dict) else error)
        except (ValueError, AttributeError, KeyError):
            return ""
        return printable((text.replace(self._key, "...") if self._key else text)[:300])

    def close(self) -> None:
        """Cancel any running requests, and stop the event loop."""
        if self._loop.is_closed():
            return

        async def finish() -> None:
            running = asyncio.all_tasks() - {asyncio.current_task()}
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)
            await self._session.close()

        self.submit(finish()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
