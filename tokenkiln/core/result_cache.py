"""Find a model's stored results under any name: in the workspace, in DVC's cache, and last on the remote.

DVC deletes a stage's output before running the stage, and `configure` removes the output of a renamed entry. Both
outputs stay in DVC's cache, under the hashes that dvc.lock and the run cache hold.
"""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from tokenkiln.core.artifact import FileSum, SomeManifest
from tokenkiln.core.context import RunContext
from tokenkiln.core.dvc_store import (
    DvcStore,
    RemoteUnreachable,
    committed_outputs,
    open_store,
    outputs_seen,
    run_cache_outputs,
)
from tokenkiln.core.errors import KilnError
from tokenkiln.core.ownership import MANIFEST
from tokenkiln.core.terminal import warn

T = TypeVar("T")

REUSED_FOLDERS = ("logits", "generated")  # the folders of data/ whose results are looked for again
_Copy = Callable[[str, Path], bool]  # a file's name and where to put it → whether it was there


@dataclass(frozen=True)
class CachedResult(Generic[SomeManifest]):
    """An artifact of an earlier run, whose files are fetched one by one as they are needed."""

    manifest: SomeManifest
    _copy: _Copy

    def fetch(self, name: str, target: Path) -> bool:
        """Copy one of the artifact's files to `target`. Return False if the file is missing or damaged."""
        return self._copy(name, target) and FileSum.of(target) == self.manifest.files[name]


def retired_folder(ctx: RunContext, kind: str) -> Path:
    """Return the folder that keeps a removed entry's results when DVC's cache does not hold them."""
    return ctx.work / "resume" / f"retired-{kind}"


def cached_results(
    ctx: RunContext, parts: tuple[str, ...], kind: type[SomeManifest], remote: bool = True
) -> Iterator[CachedResult[SomeManifest]]:
    """Yield stored artifacts of the same kind as data/PARTS. Those on the remote come last, and only if needed."""
    for content, copy in _found(ctx, parts, remote and ctx.runtime.reuse == "remote"):
        try:
            manifest = msgspec.convert(json.loads(content), kind)
        except (ValueError, msgspec.ValidationError):
            continue
        yield CachedResult(manifest, copy)


def _found(ctx: RunContext, parts: tuple[str, ...], remote: bool) -> Iterator[tuple[bytes, _Copy]]:
    pattern = "*/" * (len(parts) - 1) + MANIFEST
    retired = retired_folder(ctx, parts[0]).glob(f"*/{MANIFEST}")
    for manifest in [*sorted((ctx.data / parts[0]).glob(pattern)), *sorted(retired)]:
        if manifest.is_file():
            yield manifest.read_bytes(), partial(_copy_from_disk, manifest.parent)
    if store := open_store(ctx.root):
        read = partial(_stored_folder, store, remote)
        yield from _recorded(ctx, store, f"data/{parts[0]}/", "/".join(("data", *parts)), remote, read)


def cached_versions(ctx: RunContext, path: str) -> Iterator[bytes]:
    """Yield the contents that a file has had as an output of DVC's, the nearest first."""
    if (ctx.root / path).is_file():
        yield (ctx.root / path).read_bytes()
    if store := open_store(ctx.root):
        yield from _recorded(ctx, store, path, path, ctx.runtime.reuse == "remote", store.read)


def _recorded(
    ctx: RunContext, store: DvcStore, prefix: str, own: str, remote: bool, read: Callable[[str, bool], T | None]
) -> Iterator[T]:
    """Read each output that DVC has recorded below `prefix`. `read` takes its hash, and whether to ask the remote."""
    shared = sorted(outputs_seen(ctx, (prefix,)), key=lambda out: out[0] != own)
    shared += committed_outputs(ctx.root, prefix)
    elsewhere = []
    for path, md5 in dict.fromkeys([*shared, *run_cache_outputs(store.runs, prefix)]):
        if found := read(md5, False):
            yield found
        elif remote and (path, md5) in shared:
            elsewhere.append((path, md5))
    for path, md5 in elsewhere:
        with _stopping_if_unreachable():
            found = read(md5, True)
        if found:
            yield found
        elif store.locked.get(path) == md5 or (path, md5) == shared[0]:
            warn(f"the earlier {path} is in neither DVC's cache nor its remote, so it is not reused.")


def _stored_folder(store: DvcStore, remote_files: bool, md5: str, remote: bool) -> tuple[bytes, _Copy] | None:
    files = store.listing(md5, remote)
    content = store.read(files[MANIFEST], remote) if MANIFEST in files else None
    return (content, partial(_copy_from_store, store, files, remote_files)) if content else None


def _copy_from_disk(folder: Path, name: str, target: Path) -> bool:
    if not (folder / name).is_file():
        return False
    shutil.copyfile(folder / name, target)
    return True


def _copy_from_store(store: DvcStore, files: dict[str, str], remote: bool, name: str, target: Path) -> bool:
    return name in files and fetch_stored(store, files[name], target, remote)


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
