"""Hashes, atomic writes and the user's own cache folder.

CSV for DVC's plots. Cells are numbers and names from params.yaml, which cannot start a spreadsheet formula.
"""

import csv
import hashlib
import io
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from tokenkiln.core.errors import KilnError

T = TypeVar("T")


def to_json(value: object) -> bytes:
    return (json.dumps(value, indent=1, allow_nan=False) + "\n").encode()


def digest(value: object) -> str:
    """SHA-256 of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_atomic(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Readers see the old file or the whole new one, whenever the writer dies."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    try:
        with open(temporary, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def copy_atomic(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{target.name}.{uuid.uuid4().hex}.tmp")
    try:
        shutil.copyfile(source, temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def read_cached_json(path: Path, kind: type[T]) -> T | None:
    """For JSON that only saves work. None if it is absent, or if a crash left it empty or cut short."""
    import msgspec  # the GPU check imports this module where msgspec may be absent

    try:
        return msgspec.convert(json.loads(path.read_bytes()), kind)
    except (FileNotFoundError, ValueError, msgspec.ValidationError):
        return None


def private_folder(path: Path) -> Path:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


def user_cache(part: str) -> Path:
    """A folder that all of this user's workspaces share, and that only this user can read."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tokenkiln"
    folder = private_folder(private_folder(Path(os.environ.get("TOKENKILN_CACHE") or home).expanduser()) / part)
    if not (folder / ".gitignore").exists():  # it may lie inside a repository
        write_atomic(folder / ".gitignore", b"*\n")
    return folder


class HashCache:
    """File hashes, remembered for as long as a file's size and times stay the same."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # A path → its size, its two times and its hash.
        self._known = read_cached_json(path, dict[str, tuple[int, int, int, str]]) or {}

    def sha256(self, file: Path) -> str:
        stat = file.stat()
        stamp = (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        if self._known.get(str(file), ())[:3] != stamp:
            self._known[str(file)] = (*stamp, file_sha256(file))
        return self._known[str(file)][3]

    def save(self) -> None:
        write_atomic(self._path, to_json(self._known))


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """A place to build it, alone in a temporary folder. It appears at `out` whole or not at all."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise KilnError(f"{out} exists already. Remove it, or name another folder.")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}-") as scratch:
        yield Path(scratch) / "saved"
        (Path(scratch) / "saved").replace(out)


def to_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([header, *rows])
    return text.getvalue().encode()
