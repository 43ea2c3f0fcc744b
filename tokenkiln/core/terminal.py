"""Print progress, warnings and results, and format values for people to read.

Under `tokenkiln repro`, a stage prints each message as an event, one line of JSON, and that command draws the run.
"""

import json
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

_PRIVATE = ContextVar("private", default=False)
_MUTED = ContextVar("muted", default=False)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

WATCHED = "TOKENKILN_WATCHED"  # set by `tokenkiln repro`
EVENT = "\x1etokenkiln "  # starts such a line. `printable` keeps any text of a user's from doing so
_LOG_EVERY_S, _EVENT_EVERY_S = 10, 0.1


def printable(text: str) -> str:
    """Spell out control characters, so that data cannot drive the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def one_line(text: str) -> str:
    """Escape line breaks, tabs and control characters, so that a name cannot pose as several lines."""
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def shortened(text: str, most: int) -> str:
    """Return a text's start and its end, about `most` characters in all, with its control characters spelt out."""
    return printable(text if len(text) <= most else f"{text[: most // 2]} […] {text[-most // 2 :]}")


def counted(number: int, noun: str) -> str:
    """Write a number with its noun, such as "1 shard" or "1,200 shards"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@contextmanager
def withholding(private: bool) -> Iterator[None]:
    """Make `quoted` hide users' text inside the block if `private` is set, since terminals end up in shared logs."""
    before = _PRIVATE.set(private)
    try:
        yield
    finally:
        _PRIVATE.reset(before)


def quoted(text: object, instead: str = "[private]") -> str:
    """Make text from a user's rows safe for a message. In a private task's stage, return `instead`."""
    return instead if _PRIVATE.get() else one_line(str(text))


def is_watched() -> bool:
    """Say whether `tokenkiln repro` reads this process's output."""
    return WATCHED in os.environ


def _event(*parts: object) -> None:
    sys.stderr.write(f"{EVENT}{json.dumps(parts)}\n")
    sys.stderr.flush()


@contextmanager
def muted() -> Iterator[None]:
    """Make `say` and `warn` print nothing inside the block, for work whose messages are printed another time."""
    before = _MUTED.set(True)
    try:
        yield
    finally:
        _MUTED.reset(before)


def say(text: str) -> None:
    """Print a line about what a stage has done."""
    if _MUTED.get():
        return
    if is_watched():
        _event("say", printable(text))
    else:
        print(printable(text), flush=True)


def warn(text: str) -> None:
    """Print a warning."""
    if _MUTED.get():
        return
    if is_watched():
        _event("warn", printable(text))
    else:
        print(f"warning: {printable(text)}", file=sys.stderr, flush=True)


def tally(counts: Mapping[str, int]) -> str:
    """Write counts by reason, such as "too long: 3, empty answer: 1"."""
    return ", ".join(f"{reason}: {count:,}" for reason, count in counts.items())


def size(n_bytes: int) -> str:
    """Write a number of bytes, such as "1.2 MB"."""
    from rich.filesize import decimal  # the GPU check imports this module where rich may be absent

    return decimal(n_bytes)


def duration(seconds: float) -> str:
    """Write a time in seconds, minutes or hours, whichever reads best."""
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
