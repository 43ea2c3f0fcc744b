"""What DVC has recorded of stages' outputs. This reads its files without importing DVC, which takes a second."""

import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from tokenkiln.artifacts.site import Site
from tokenkiln.util.errors import KilnError
from tokenkiln.util.files import read_remembered, to_json, write_atomic

Recorded = tuple[str, str]  # an output's path, and the hash under which DVC stores it
_REMEMBERED, _COMMITS = 500, 30


def _outputs(stage: object) -> Iterator[Recorded]:
    if isinstance(stage, dict):
        yield from ((out["path"], out["md5"]) for out in stage.get("outs", ()) if "md5" in out)


def _load(content: bytes) -> dict[str, object]:
    loaded = yaml.load(content, getattr(yaml, "CBaseLoader", yaml.BaseLoader))  # every value stays text
    return loaded if isinstance(loaded, dict) else {}


def _stages_in(content: bytes) -> dict[str, Any]:
    stages = _load(content).get("stages")
    return stages if isinstance(stages, dict) else {}


def _in_lock(stages: dict[str, Any]) -> dict[str, str]:
    return dict(out for stage in stages.values() for out in _outputs(stage))


def read_stages(file: Path) -> dict[str, Any]:
    """Return the entries of a dvc.yaml or a dvc.lock by name, with every value as text."""
    try:
        return _stages_in(file.read_bytes())
    except FileNotFoundError:
        return {}
    except yaml.YAMLError as error:
        raise KilnError(f"{file.name} is not valid YAML ({error}). Restore it from git.") from None


def locked_outputs(root: Path) -> dict[str, str]:
    """Return the hash of each output in dvc.lock, which keeps the entries of stages that are gone too."""
    return _in_lock(read_stages(root / "dvc.lock"))


def committed_outputs(root: Path, prefix: str) -> Iterator[Recorded]:
    """From the last commits of dvc.lock, the newest first. Only these tell a new teammate of replaced results."""

    def git(*arguments: str) -> bytes:
        return subprocess.run(["git", *arguments], cwd=root, capture_output=True).stdout

    if not shutil.which("git"):
        return
    for commit in git("rev-list", f"--max-count={_COMMITS}", "HEAD", "--", "dvc.lock").decode().split():
        with suppress(yaml.YAMLError):  # a merge conflict that was committed
            outputs = _in_lock(_stages_in(git("show", f"{commit}:./dvc.lock")))
            yield from (out for out in outputs.items() if out[0].startswith(prefix))


def run_cache_outputs(folder: Path, prefix: str) -> Iterator[Recorded]:
    """The newest first."""
    for file in sorted(folder.glob("*/*/*"), key=lambda file: -file.stat().st_mtime):
        if prefix.encode() in (content := file.read_bytes()):
            try:
                yield from (out for out in _outputs(_load(content)) if out[0].startswith(prefix))
            except yaml.YAMLError:
                continue  # DVC discards such an entry too


def outputs_seen(site: Site, prefixes: tuple[str, ...]) -> list[Recorded]:
    """Those in dvc.lock now, then those that it held at the start of earlier runs."""
    earlier = read_remembered(site.work / "outputs_seen.json", list[Recorded]) or []
    return [out for out in dict.fromkeys([*locked_outputs(site.root).items(), *earlier]) if out[0].startswith(prefixes)]


def remember_outputs(site: Site, prefixes: tuple[str, ...]) -> None:
    """One stage can overwrite the entry that a later one needs, as when a source is split in two."""
    write_atomic(site.work / "outputs_seen.json", to_json(outputs_seen(site, prefixes)[:_REMEMBERED]))
