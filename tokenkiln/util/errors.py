"""Errors that users can act on, and the wording that they share."""

import difflib
import errno
import io
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from tokenkiln.util.text import printable


class KilnError(Exception):
    """A fault in the settings, the data or the surroundings. The message says where, what and how to fix it."""


class DroppedRow(Exception):
    """One row that cannot become an example. `reason` is counted; `detail` is about this row alone."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail


def nearest(word: object, valid: Iterable[str]) -> str:
    """A sentence with the closest valid spelling, or with all of them if none is close."""
    options = list(valid)
    lowered = {option.lower(): option for option in options}
    if close := difflib.get_close_matches(str(word).lower(), lowered, n=1):
        return f'Did you mean "{lowered[close[0]]}"?'
    return f"Choose from: {', '.join(options)}." if options else "There are none."


def spelling(value: object, valid: Iterable[str]) -> str | None:
    """The valid option that `value` spells, in any letter case."""
    for option in valid:
        if isinstance(value, str) and value.strip().lower() == option.lower():
            return option
    return None


def choose(key: str, value: object, valid: Iterable[str]) -> str:
    """The same, but it is an error if there is none."""
    options = list(valid)
    if (found := spelling(value, options)) is not None:
        return found
    raise KilnError(f'{key}: "{value}" is not known. {nearest(value, options)}')


@contextmanager
def reported() -> Iterator[None]:
    """End the process with a message and no traceback, for faults that are not bugs."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a narrow locale must not fail a finished stage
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
