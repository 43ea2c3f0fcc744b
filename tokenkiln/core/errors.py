"""Errors that users can act on, and the wording that they share."""

import difflib
import errno
import io
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from tokenkiln.core.terminal import printable


class KilnError(Exception):
    """A fault in the settings, the data or the surroundings. The message says where, what and how to fix it."""


class DroppedRow(Exception):
    """One row that cannot become an example. `reason` is counted; `detail` is about this row alone."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail


def nearest(word: object, valid: Iterable[str]) -> str:
    """Return a sentence that suggests the valid word closest to `word`, or lists all if none is close."""
    options = list(valid)
    lowered = {option.lower(): option for option in options}
    if close := difflib.get_close_matches(str(word).lower(), lowered, n=1):
        return f'Did you mean "{lowered[close[0]]}"?'
    return f"Choose from: {', '.join(options)}." if options else "There are none."


def spelling(value: object, valid: Iterable[str]) -> str | None:
    """Return the valid option that `value` spells in any letter case, or None."""
    for option in valid:
        if isinstance(value, str) and value.strip().lower() == option.lower():
            return option
    return None


def choose(key: str, value: object, valid: Iterable[str]) -> str:
    """Return the valid option that `value` spells in any letter case, or raise an error about `key`."""
    options = list(valid)
    if (found := spelling(value, options)) is not None:
        return found
    raise KilnError(f'{key}: "{value}" is not known. {nearest(value, options)}')


@contextmanager
def _with_causes() -> Iterator[None]:
    """Let a KilnError's traceback show the exception that led to it, which `from None` hides."""
    try:
        yield
    except KilnError as error:
        error.__suppress_context__ = error.__cause__ is not None
        raise


@contextmanager
def reported() -> Iterator[None]:
    """End the process with a message and no traceback, for faults that are not bugs, unless TOKENKILN_DEBUG is set."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a narrow locale must not fail a finished stage
    if os.environ.get("TOKENKILN_DEBUG", "0").lower() not in ("", "0", "false"):
        with _with_causes():
            yield
        return
    try:
        yield
    except KilnError as error:
        sys.exit(printable(f"error: {error}"))
    except BrokenPipeError:  # as in `tokenkiln show | head`. It is no success, since a stage may be unfinished
        with suppress(OSError):  # Python would fail again when it flushes at exit
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            sys.exit(
                f"error: the disk is full ({error.strerror}). Free some space and run again: finished work is kept."
            )
        sys.exit(printable(f"error: {error}"))
    except KeyboardInterrupt:
        sys.exit(130)


class Mistakes:
    """A list of independent faults in the settings, so that a user sees all of them at once."""

    def __init__(self) -> None:
        self.messages: list[str] = []
        self.entries: set[str] = set()  # such as sources.mine, which later checks then leave alone

    def add(self, entry: str, message: str) -> None:
        """Record a fault in an entry of params.yaml, such as `sources.mine`."""
        self.entries.add(entry)
        if message not in self.messages:
            self.messages.append(message)

    @contextmanager
    def noting(self, entry: str) -> Iterator[None]:
        """Catch a KilnError from the block, and record it as a fault in this entry."""
        try:
            yield
        except KilnError as error:
            self.add(entry, str(error))

    def raise_any(self) -> None:
        """Raise one error with all recorded faults, if there are any."""
        if len(self.messages) == 1:
            raise KilnError(self.messages[0])
        if self.messages:
            listed = "".join(f"\n- {message}" for message in self.messages)
            raise KilnError(f"the settings have {len(self.messages)} mistakes:{listed}")
