"""What stages print: progress, warnings and a closing line.

Under `tokenkiln repro` they print events instead, one line of JSON each, and that command draws the run.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from tokenkiln.util.text import printable

WATCHED = "TOKENKILN_WATCHED"  # set by `tokenkiln repro`
EVENT = "\x1etokenkiln "  # starts such a line. `printable` keeps any text of a user's from doing so
_LOG_EVERY_S, _EVENT_EVERY_S = 10, 0.1


def is_watched() -> bool:
    return WATCHED in os.environ


def _event(*parts: object) -> None:
    sys.stderr.write(f"{EVENT}{json.dumps(parts)}\n")
    sys.stderr.flush()


def say(text: str) -> None:
    if is_watched():
        _event("say", printable(text))
    else:
        print(printable(text), flush=True)


def warn(text: str) -> None:
    if is_watched():
        _event("warn", printable(text))
    else:
        print(f"warning: {printable(text)}", file=sys.stderr, flush=True)


def tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{reason}: {count:,}" for reason, count in counts.items())


def size(n_bytes: int) -> str:
    from rich.filesize import decimal  # the GPU check imports this module where rich may be absent

    return decimal(n_bytes)


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


@contextmanager
def progress(label: str, total: int | None, unit: str) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a bar on a terminal, or prints a line now and then in a log."""
    watched = is_watched()
    if sys.stderr.isatty() and not watched:
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, unit, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(label, total=total)
            yield lambda n: bar.advance(task, n)
        return

    done, last = 0, time.monotonic()

    def advance(n: int) -> None:
        nonlocal done, last
        done += n
        if time.monotonic() - last < (_EVENT_EVERY_S if watched else _LOG_EVERY_S):
            return
        last = time.monotonic()
        if watched:
            _event("progress", done, total, unit)
        else:
            print(f"{label}: {done:,}{f' of {total:,}' if total else ''} {unit}", file=sys.stderr, flush=True)

    if watched:
        _event("progress", 0, total, unit)
    yield advance
