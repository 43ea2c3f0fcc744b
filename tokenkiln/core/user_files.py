"""Note which of the workspace's files the user's own code reads, so that an edit to one runs that code again.

Python reports each file that is opened to an audit hook. The stage adds those files to pins.json, and from then on
`configure` puts their hashes into its plan. A file that the code also writes, such as a log, is no input. Nor is one
that holds keys, which differ between people and must not be hashed into a shared file.
"""

import os
import posixpath
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any

from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import KilnError
from tokenkiln.core.files import HashCache, digest
from tokenkiln.core.pins import Pins
from tokenkiln.core.user_code import module_files

Reads = dict[str, str]  # a path from the workspace's folder → the hash of its content, or "" if it does not exist

_LISTING_EVENTS = ("os.listdir", "os.scandir")
_READING_EVENTS = ("open", "sqlite3.connect", *_LISTING_EVENTS)
_WRITING_EVENTS = ("os.rename", "os.mkdir")
_WRITING_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_KEY_FILES = (".env", ".env.*", "*.env", ".netrc", "*.pem", "*.key", "*api[_-]key*", "credentials*", "secrets*")
# These change with every run, or belong to a tool.
_NEVER_INPUTS = ("dvc.lock", "pins.json", "data/.work", "data/plans", ".git", ".dvc", "tokenkiln")
_UNLISTED = ("__pycache__", *_NEVER_INPUTS)  # in the hash of a folder that the code has listed
_EMPTY_FOLDER = digest([])

_watching: list["ReadWatcher"] = []


def _hash(path: Path, hashes: HashCache) -> str:
    if path.is_file():
        return hashes.sha256(path)
    if not path.is_dir():
        return ""
    return digest(sorted(name for name in os.listdir(path) if name[0] != "." and name not in _UNLISTED))


def as_they_are(ctx: RunContext, reads: Reads, hashes: HashCache | None = None) -> Reads:
    """Hash the noted files again. One that was never on this machine keeps its hash, like any pinned file."""
    hashes = hashes or HashCache(ctx.work / "hashes.json")
    now = {name: _hash(ctx.root / name, hashes) for name in reads}
    return {name: now[name] or ("" if hashes.has_seen(ctx.root / name) else noted) for name, noted in reads.items()}


def require_reads(ctx: RunContext, key: str) -> None:
    """Raise an error if the code would run without a file that it read for a teammate, which its plan names."""
    for name, sha256 in Pins(ctx.root).reads.get(key, {}).items():
        if sha256 not in ("", _EMPTY_FOLDER) and not (ctx.root / name).exists():  # git keeps no empty folder
            raise KilnError(
                f"{key}: its code reads {name}, which is pinned but is not on this machine. Put it there or, if it is "
                "gone for good, remove its line from pins.json."
            )


def pin_reads(ctx: RunContext, key: str, reads: Reads) -> None:
    """Add files to the inputs of the code that `key` names in params.yaml, such as sources.solved.check."""
    if reads and not ctx.scratch:
        hashes, pins = HashCache(ctx.work / "hashes.json"), Pins(ctx.root)
        as_they_are(ctx, reads, hashes)  # so that deleting one of them counts as a change
        hashes.save()
        pins.reads[key] = dict(sorted((reads | pins.reads.get(key, {})).items()))
        pins.save()


class ReadWatcher:
    """The files that the code behind some settings with a `_target_` has read, while it ran inside `watching`."""

    def __init__(self, ctx: RunContext, settings: object) -> None:
        self._root, self._hashes = Path(os.path.abspath(ctx.root)), HashCache(ctx.work / "hashes.json")
        self._read: Reads = {}
        self._left_out = set(module_files(ctx.root, settings))  # these are in the code's own hash
        self._writable: set[str] = set()  # opened for reading and writing, so only a change shows which is meant
        self._made: set[str] = set()  # folders that the code has made, or would have if they were missing
        self._listed: set[str] = set()
        self._filled: set[str] = set()  # folders that it has put a file or a folder into
        for text in _texts(settings):  # compiled libraries open files unseen, but an argument often names them
            if os.path.isfile(self._root / text):
                self._note(self._root / text)

    @property
    def reads(self) -> Reads:
        """Return each file with the hash that it had when it was first opened."""
        self._left_out.update(
            name
            for name in self._writable & self._read.keys()
            if _hash(self._root / name, self._hashes) != self._read[name]
        )
        left_out = self._left_out | (self._made - (self._listed - self._filled))
        return {name: sha256 for name, sha256 in sorted(self._read.items()) if name not in left_out}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Note the files that any thread opens, or looks for in vain, during this block."""
        usual_stat = os.stat

        def stat(path: Any, **options: Any) -> os.stat_result:  # a test for a file has no audit event
            try:
                return usual_stat(path, **options)
            except FileNotFoundError:
                self._note(path)
                raise

        _install_hook()
        _watching.append(self)
        os.stat = stat
        try:
            yield
        finally:
            os.stat = usual_stat
            _watching.remove(self)

    def heard(self, event: str, arguments: tuple[Any, ...]) -> None:
        """Take one of Python's audit events."""
        if event == "os.rename":
            self._note(arguments[1], is_written=True)
        elif event == "os.mkdir":
            self._note_made(arguments[0])
        else:
            flags = {"open": arguments[-1], "sqlite3.connect": os.O_RDWR}.get(event, os.O_RDONLY)
            given = arguments[0] or "."
            self._note(given, is_written=bool(flags & _WRITING_FLAGS), is_writable=bool(flags & os.O_RDWR))
            if event in _LISTING_EVENTS and (name := self._name(given)):
                self._listed.add(name)

    def _note_made(self, folder: object) -> None:
        """Note a folder that the code makes. It is an input only if the code lists it and puts nothing into it."""
        if name := self._name(folder, is_written=True):
            self._made.add(name)
            if self._read.get(name) == "":  # it was looked for first
                self._read[name] = _EMPTY_FOLDER
            self._filled.add(posixpath.dirname(name))

    def _name(self, given: object, is_written: bool = False) -> str | None:
        """Return a path from the workspace's folder, or None if it is no file of the workspace."""
        if not isinstance(given, str | bytes | os.PathLike):  # a file descriptor
            return None
        path = Path(os.path.abspath(os.fsdecode(given)))
        if path.parent.name == "__pycache__" and not is_written:
            with suppress(ValueError):
                path = Path(source_from_cache(path))
        if not path.is_relative_to(self._root) or (self._root != Path(sys.prefix) and path.is_relative_to(sys.prefix)):
            return None
        return path.relative_to(self._root).as_posix()

    def _note(self, given: object, is_written: bool = False, is_writable: bool = False) -> None:
        if not (name := self._name(given, is_written)):
            return
        path = self._root / name
        if is_written:
            self._filled.add(posixpath.dirname(name))
        if is_writable:
            self._writable.add(name)
        is_a_tools = any(f"{name}/".startswith(f"{other}/") for other in _NEVER_INPUTS)
        if is_written or is_a_tools or any(fnmatch(path.name.lower(), pattern) for pattern in _KEY_FILES):
            self._left_out.add(name)
        elif name not in self._read and name not in self._left_out:
            self._read[name] = ""  # hashing the file opens it again
            with suppress(OSError):
                self._read[name] = _hash(path, self._hashes)


def _texts(settings: object) -> Iterator[str]:
    if isinstance(settings, str):
        yield settings
    elif isinstance(settings, dict | list):
        for item in settings.values() if isinstance(settings, dict) else settings:
            yield from _texts(item)


@cache
def _install_hook() -> None:
    """Install the hook once, since Python cannot remove one."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if not _watching or event not in (*_READING_EVENTS, *_WRITING_EVENTS):
            return
        is_listing = event in _LISTING_EVENTS
        if is_listing and sys._getframe(1).f_globals.get("__name__", "").startswith(("importlib", "_frozen_importlib")):
            return  # a search for modules
        for watcher in _watching:
            watcher.heard(event, arguments)

    sys.addaudithook(hook)
