"""A hash of the source text that a stage runs: its script, and every module of the library that it reaches."""

import re
from functools import cache
from pathlib import Path

from tokenkiln.util.files import digest

_PACKAGE = Path(__file__).parents[2]
_IMPORT = re.compile(r"^\s*from tokenkiln([\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
# These decide what goes into a plan, and the plan itself shows their effect.
_PLANNING = ("stages/configure/", "stages/runner.py")


@cache
def _read(path: Path) -> tuple[str, list[Path]]:
    text = path.read_text(encoding="utf-8")
    imported = []
    for module, names in _IMPORT.findall(text):
        base = _PACKAGE.joinpath(*module.split(".")[1:])
        imported += [base.with_suffix(".py"), *(base / f"{name}.py" for name in re.findall(r"\w+", names))]
        if module:
            imported.append(base / "__init__.py")
    imported += path.parent.glob(f"{path.stem}.*.j2")
    return digest(text), [file for file in imported if file.is_file() and _PACKAGE in file.parents]


def code_hash(script: Path, module: str) -> str:
    """`module` holds the stage's function."""
    # Past the cache, since users edit their scripts. An older workspace has none for a newer stage.
    own, waiting = _read.__wrapped__(script) if script.exists() else ("", [])
    waiting.append(_PACKAGE.joinpath(*module.split(".")[1:]).with_suffix(".py"))
    hashes: dict[str, str] = {}
    while waiting:
        path = waiting.pop()
        name = path.relative_to(_PACKAGE)
        if name.as_posix() not in hashes and not name.as_posix().startswith(_PLANNING):
            hashes[name.as_posix()], imported = _read(path)
            waiting += imported
    return digest([own, hashes])
