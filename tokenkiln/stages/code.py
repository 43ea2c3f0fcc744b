"""A hash of the code behind a result: where it starts, and every module of ours or of the workspace that it reaches."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from tokenkiln._old_names import MOVED
from tokenkiln.stages import syntax
from tokenkiln.stages.table import STAGES
from tokenkiln.util.files import digest, read_remembered, to_json, user_cache, write_atomic

_INSTALLED = Path(__file__).parents[2]
# These decide what goes into a plan, which shows their effect itself, or only speak to the user.
_SHAPE_NOTHING = (
    "tokenkiln/stages/configure/",
    "tokenkiln/stages/runner.py",
    "tokenkiln/stages/script.py",
    "tokenkiln/stages/worker/",
    "tokenkiln/stages/code.py",
    "tokenkiln/config/validation.py",
    "tokenkiln/rows/advice.py",
    "tokenkiln/util/errors.py",
    "tokenkiln/util/terminal.py",
)
_REMEMBERED = 2000


class CodeHashes:
    """Parsing all modules takes longer than the rest of `configure`, so the results are kept in the user's cache."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._file = user_cache("code") / f"{_sha256(Path(syntax.__file__).read_bytes())}.json"
        self._known = read_remembered(self._file, dict[str, tuple[str, list[str]]]) or {}
        self._known_before = len(self._known)
        self._files: dict[str, tuple[str, list[str]]] = {}
        self._modules: dict[str, list[str]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if len(self._known) > self._known_before:
            write_atomic(self._file, to_json(dict(list(self._known.items())[-_REMEMBERED:])))

    def of_stage(self, name: str) -> str:
        """An older workspace has no script for a newer stage."""
        parts = (name, *STAGES[name].steps)
        return self._hash([module for part in parts for module in (f"stages.{part}", STAGES[part].module)])

    def of_targets(self, settings: object) -> str:
        """Of the functions and classes that Hydra would build from these settings."""
        return self._hash(list(_targets(settings)))

    def _hash(self, names: list[str]) -> str:
        hashes: dict[str, str] = {}
        waiting = [file for name in names for file in self._files_run_by(name)]
        while waiting:
            file = waiting.pop()
            if file not in hashes and not file.startswith(_SHAPE_NOTHING):
                hashes[file], reached = self._read(file)
                waiting += reached
        return digest(hashes)

    def _path(self, file: str) -> Path:
        return (_INSTALLED if file.startswith("tokenkiln/") else self._root) / file

    def _files_run_by(self, name: str) -> list[str]:
        """Each module on the way to a dotted name, which may end in a class or a function."""
        if name not in self._modules:
            parent, _, last = name.rpartition(".")
            if name in MOVED or parent in MOVED:
                return self._files_run_by(MOVED.get(name) or f"{MOVED[parent]}.{last}")
            base = name.replace(".", "/")
            own = [file for file in (f"{base}/__init__.py", f"{base}.py") if last and self._path(file).is_file()]
            self._modules[name] = (self._files_run_by(parent) if parent else []) + own[:1]
        return self._modules[name]

    def _read(self, file: str) -> tuple[str, list[str]]:
        """Its hash, and the files that it imports."""
        if file not in self._files:
            path = self._path(file)
            source = path.read_bytes()
            if (key := _sha256(source)) not in self._known:
                self._known[key] = syntax.reduce_source(source)
            own, imported = self._known[key]
            pages = [page.read_text(encoding="utf-8") for page in _pages(path)] if b".j2" in source else []
            reached = [other for name in imported for other in self._files_run_by(_absolute(name, file))]
            self._files[file] = digest([own, pages]), reached
        return self._files[file]


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _pages(module: Path) -> list[Path]:
    return sorted(path for path in module.parent.rglob("*") if path.suffix in (".j2", ".css", ".js"))


def _absolute(name: str, importer: str) -> str:
    level = len(name) - len(name.lstrip("."))
    return ".".join([*importer.split("/")[:-level], name[level:]]) if level else name


def _targets(settings: object) -> Iterator[str]:
    if isinstance(settings, dict) and isinstance(settings.get("_target_"), str):
        yield settings["_target_"]
    if isinstance(settings, dict | list):
        for item in settings.values() if isinstance(settings, dict) else settings:
            yield from _targets(item)


def stage_code(root: Path, name: str) -> str:
    """For the key of a stage's unfinished or cached work, which other code must not take up."""
    with CodeHashes(root) as hashes:
        return hashes.of_stage(name)
