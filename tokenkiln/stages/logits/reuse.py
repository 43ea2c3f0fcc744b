"""Finds an earlier run's shards. DVC deletes a stage's output before running it, but dvc.lock still names it."""

import logging
from collections.abc import Iterable
from pathlib import Path

import msgspec

from tokenkiln.artifacts.folder import MANIFEST
from tokenkiln.artifacts.manifest import FileSum
from tokenkiln.artifacts.teacher import TeacherManifest
from tokenkiln.util.terminal import progress, warn


def fetch_earlier_shards(root: Path, output: str, wanted: Iterable[str], folder: Path) -> TeacherManifest | None:
    """Copy what `output` held of `wanted` into `folder`, from DVC's cache or else from its remote.

    Returns its manifest, if there is one.
    """
    lock = root / "dvc.lock"
    if not lock.exists() or f"path: {output}\n" not in lock.read_text(encoding="utf-8"):
        return None
    from dvc.api import DVCFileSystem

    logging.getLogger("dvc").setLevel(logging.CRITICAL)
    missed = 0
    files = DVCFileSystem(str(root))
    try:
        manifest = msgspec.json.decode(files.read_bytes(f"/{output}/{MANIFEST}"), type=TeacherManifest)
    except Exception as error:  # each kind of remote fails in its own way, and none of them should stop the run
        warn(f"the earlier {output} is not in DVC's cache or remote ({type(error).__name__}), so it is not reused.")
        return None
    names = [name for name in wanted if name in manifest.files]
    with progress(f"reuse {output}", len(names), "shards") as advance:
        for name in names:
            partial = folder / f".{name}.tmp"
            try:
                files.get_file(f"/{output}/{name}", str(partial))
                intact = FileSum.of(partial) == manifest.files[name]
            except Exception:
                intact = False
            if intact:
                partial.replace(folder / f"{manifest.files[name].sha256}-{name}")
            else:
                missed += 1
            advance(1)
    if missed:
        warn(f"{missed} earlier shards of {output} are missing or damaged, and are computed again.")
    return manifest
