"""Which files a stage wrote. Nothing else is ever deleted, and no link is followed."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tokenkiln.core.files import file_sha256

MANIFEST, KEEP = "manifest.json", ".keep"
# What file managers and editors leave in any folder that they show.
_LITTER = (".DS_Store", "._*", "Thumbs.db", "desktop.ini", ".directory", ".nfs*", ".ipynb_checkpoints/*", ".gitignore")


def named_files(folder: Path) -> set[str]:
    """The manifest and the files that it names, if the folder has a manifest of ours."""
    try:
        stored = json.loads((folder / MANIFEST).read_bytes())
    except (OSError, ValueError):
        return set()
    if not (isinstance(stored, dict) and "format_version" in stored and isinstance(stored.get("files"), dict)):
        return set()
    return {MANIFEST, *stored["files"]}


def entries(folder: Path) -> Iterator[str]:
    """Every file and link below the folder, by its relative name."""
    for parent, folders, files in os.walk(folder):
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        for name in files + links:
            yield Path(parent, name).relative_to(folder).as_posix()


def is_litter(name: str) -> bool:
    return any(Path(name).match(pattern) for pattern in _LITTER)


def other_files(folder: Path) -> list[str]:
    """Those that no stage wrote."""
    named = named_files(folder)
    return sorted(name for name in entries(folder) if name not in named and not is_litter(name))


def edited_files(folder: Path) -> list[str]:
    """Those that differ from what the folder's manifest says a stage wrote."""
    written = json.loads((folder / MANIFEST).read_bytes())["files"]
    present = [name for name in entries(folder) if name in written and (folder / name).is_file()]
    return sorted(name for name in present if file_sha256(folder / name) != written[name]["sha256"])


def keep_folder(folder: Path) -> None:
    """Make a folder that DVC needs even when no stage writes to it."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / KEEP).write_bytes(b"DVC warns about empty folders.\n")


def first_link(top: Path, path: Path) -> Path | None:
    """The first link on the way down from `top` to `path`."""
    for part in path.relative_to(top).parts:
        top /= part
        if top.is_symlink():
            return top
    return None


def remove_artifact(folder: Path) -> int:
    """Deletes the files that its manifest names, and the folder if that empties it. Returns the bytes freed."""
    if folder.is_symlink() or not (named := named_files(folder)):
        return 0
    freed = 0
    # The manifest goes last, so that a kill leaves no file without one.
    for name in sorted(entries(folder), key=lambda name: name == MANIFEST):
        if name in named or Path(name).name == ".DS_Store":
            freed += (folder / name).lstat().st_size
            (folder / name).unlink()
    for parent, _, _ in os.walk(folder, topdown=False):
        with suppress(OSError):  # it holds something else
            os.rmdir(parent)
    return freed
