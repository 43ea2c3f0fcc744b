"""Find stored results under any name: in the workspace, in DVC's cache, and last on the remote.

DVC deletes a stage's output before running the stage, and `configure` removes the output of a renamed entry. Both
outputs stay in DVC's cache, under the hashes that dvc.lock, its history and the run cache hold.
"""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Generic

import msgspec

from tokenkiln.core.artifact import FileSum, Line, SomeManifest, private_files_folder, put_in_place
from tokenkiln.core.context import RunContext
from tokenkiln.core.dvc_files import Recorded, committed_runs, run_cache_runs, runs_seen
from tokenkiln.core.dvc_store import DvcStore, RemoteUnreachable, open_store
from tokenkiln.core.errors import KilnError
from tokenkiln.core.ownership import MANIFEST
from tokenkiln.core.retired import retired_results
from tokenkiln.core.terminal import warn

_Copy = Callable[[str, Path], bool]  # a file's name and where to put it → whether it was there
_Stored = tuple[bytes, _Copy]  # an artifact's manifest, and a way to its other files


@dataclass(frozen=True)
class CachedResult(Generic[SomeManifest]):
    """An artifact of an earlier run, whose files are fetched one by one as they are needed."""

    manifest: SomeManifest
    _content: bytes  # of manifest.json
    _copy: _Copy

    def fetch(self, name: str, target: Path) -> bool:
        """Copy one of the artifact's files to `target`. Return False if the file is missing or damaged."""
        if name in (private := self.manifest.private_files or {}):
            return _copy_from_disk(private_files_folder(private), name, target) and FileSum.of(target) == private[name]
        expected = self.manifest.files.get(name)
        return expected is not None and self._copy(name, target) and FileSum.of(target) == expected

    def lines(self, name: str, kind: type[Line], scratch: Path) -> Iterator[Line]:
        """Yield the records of one of its JSON Lines files, or none if that is missing or damaged."""
        with tempfile.TemporaryDirectory(dir=scratch) as temporary:
            if self.fetch(name, file := Path(temporary) / "lines"):
                with file.open("rb") as lines:
                    yield from (msgspec.convert(json.loads(line), kind) for line in lines)

    def inner(self, folder: str, scratch: Path) -> "CachedResult[SomeManifest] | None":
        """Return an artifact of the same kind that lies in one of this one's folders, or None if there is none."""
        with tempfile.TemporaryDirectory(dir=scratch) as temporary:
            if not self.fetch(f"{folder}/{MANIFEST}", file := Path(temporary) / MANIFEST):
                return None
            content = file.read_bytes()
        manifest = msgspec.convert(json.loads(content), type(self.manifest))
        return CachedResult(manifest, content, lambda name, target: self._copy(f"{folder}/{name}", target))

    def restore(self, ctx: RunContext, parts: tuple[str, ...]) -> bool:
        """Put the whole artifact in place as data/PARTS. Return False if any file is missing or damaged."""
        with tempfile.TemporaryDirectory(dir=ctx.work) as scratch:
            folder = Path(scratch) / "restored"
            folder.mkdir()
            (folder / MANIFEST).write_bytes(self._content)
            for name in self.manifest.files:
                if not (folder / name).resolve().is_relative_to(folder.resolve()):
                    return False
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                if not self.fetch(name, folder / name):
                    return False
            put_in_place(ctx, parts, folder)
        return True


def cached_results(
    ctx: RunContext, parts: tuple[str, ...], kind: type[SomeManifest], remote: bool = True, any_name: bool = True
) -> Iterator[CachedResult[SomeManifest]]:
    """Yield stored artifacts of the same kind as data/PARTS. Those on the remote come last, and only if needed."""
    pattern = "/".join([parts[0], *("*" if any_name else name for name in parts[1:])])
    for content, copy in _found(ctx, parts, pattern, remote and ctx.runtime.reuse == "remote"):
        try:
            manifest = msgspec.convert(json.loads(content), kind)
        except (ValueError, msgspec.ValidationError):
            continue
        yield CachedResult(manifest, content, copy)


def _found(ctx: RunContext, parts: tuple[str, ...], pattern: str, remote: bool) -> Iterator[_Stored]:
    for folder in [*sorted(ctx.data.glob(pattern)), *retired_results(ctx, parts[0])]:
        if (folder / MANIFEST).is_file():
            yield (folder / MANIFEST).read_bytes(), partial(_copy_from_disk, folder)
    history = _kept_history.get() or History(ctx)
    yield from history.artifacts(f"data/{pattern}", "/".join(("data", *parts[:2])), remote)


class History:
    """The artifacts that DVC has recorded. Each record and each manifest is read only once."""

    def __init__(self, ctx: RunContext) -> None:
        self._ctx = ctx
        self._runs: dict[str, list[Recorded]] = {}  # by the folder of data/ that they wrote to
        self._read: dict[tuple[Recorded, str, bool], list[_Stored] | None] = {}

    @cached_property
    def _store(self) -> DvcStore | None:
        return open_store(self._ctx.root)

    @cached_property
    def _shared(self) -> dict[Recorded, None]:
        """Return the runs that a lock file has held, whose outputs somebody may have pushed."""
        return dict.fromkeys([*runs_seen(self._ctx), *committed_runs(self._ctx.root)])

    def artifacts(self, pattern: str, own: str, remote: bool) -> Iterator[_Stored]:
        """Yield each recorded artifact whose path matches `pattern`. Those below the path `own` come first."""
        if not (store := self._store):
            return
        top = "/".join(pattern.split("/")[:2]) + "/"
        if top not in self._runs:
            recorded = dict.fromkeys([*self._shared, *run_cache_runs(store.runs, top)])
            self._runs[top] = [run for run in recorded if _writes_to(run, top)]
        runs = [run for run in self._runs[top] if _writes_to(run, pattern.partition("*")[0])]
        elsewhere = []
        for run in sorted(runs, key=lambda run: not _writes_to(run, f"{own}/")):
            if (found := self._stored(store, run, pattern, remote, ask_remote=False)) is not None:
                yield from found
            elif remote and run in self._shared:
                elsewhere.append(run)
        for run in elsewhere:
            is_new = (run, pattern, True) not in self._read
            with _stopping_if_unreachable():
                found = self._stored(store, run, pattern, remote, ask_remote=True)
            is_lost = found is None and not retired_results(self._ctx, own.split("/")[1])
            if is_lost and is_new and _writes_to(run, f"{own}/") and run == elsewhere[0]:
                warn(f"the earlier {own} is in neither DVC's cache nor its remote, so it is not reused.")
            yield from found or ()

    def _stored(
        self, store: DvcStore, run: Recorded, pattern: str, remote: bool, ask_remote: bool
    ) -> list[_Stored] | None:
        """Return one run's artifacts, or None if a list of their files or a manifest is not found."""
        if (key := (run, pattern, ask_remote)) not in self._read:
            self._read[key] = _artifacts_of(store, run, pattern, remote, ask_remote)
        return self._read[key]


_kept_history = ContextVar[History | None]("history", default=None)


@contextmanager
def keeping_history(ctx: RunContext) -> Iterator[None]:
    """Let all searches in this block share one reading of DVC's records."""
    token = _kept_history.set(History(ctx))
    try:
        yield
    finally:
        _kept_history.reset(token)


def _writes_to(run: Recorded, prefix: str) -> bool:
    return any(f"{path}/".startswith(prefix) for path, _ in run)


def _artifacts_of(store: DvcStore, run: Recorded, pattern: str, remote: bool, ask_remote: bool) -> list[_Stored] | None:
    files: dict[str, str] = {}  # a path from the workspace's folder → its hash
    for path, md5 in run:
        if not f"{path}/".startswith(pattern.partition("*")[0]):
            continue
        if not md5.endswith(".dir"):
            files[path] = md5
        elif listing := store.listing(md5, ask_remote):
            files |= {f"{path}/{name}": own for name, own in listing.items()}
        else:
            return None
    found: list[_Stored] = []
    for path, md5 in files.items():
        if path.endswith(MANIFEST) and PurePosixPath("/", path).match(f"/{pattern}/{MANIFEST}"):
            if not (content := store.read(md5, ask_remote)):
                return None
            found.append((content, partial(_copy_from_store, store, files, path.removesuffix(MANIFEST), remote)))
    return found


def _copy_from_disk(folder: Path, name: str, target: Path) -> bool:
    if not (folder / name).is_file():
        return False
    shutil.copyfile(folder / name, target)
    return True


def _copy_from_store(
    store: DvcStore, files: dict[str, str], folder: str, remote: bool, name: str, target: Path
) -> bool:
    return folder + name in files and fetch_stored(store, files[folder + name], target, remote)


def fetch_stored(store: DvcStore, md5: str, target: Path, remote: bool) -> bool:
    """Copy a file from DVC's cache or, if allowed, from its remote. Return False if neither has it."""
    with _stopping_if_unreachable():
        return store.fetch(md5, target, remote)


@contextmanager
def _stopping_if_unreachable() -> Iterator[None]:
    try:
        yield
    except RemoteUnreachable as error:
        raise KilnError(
            f"{error}, and may hold earlier results that this stage would otherwise compute again. Run again once it "
            "can be. To go on without it, set TOKENKILN_REUSE=local, or runtime.reuse: local."
        ) from None
