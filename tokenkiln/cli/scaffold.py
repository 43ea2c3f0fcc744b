"""`tokenkiln init`: copies the pipeline into a folder, or brings an earlier copy up to date."""

import hashlib
import io
import subprocess
from itertools import count
from pathlib import Path

from ruamel.yaml import YAML, YAMLError

from tokenkiln.core.errors import KilnError
from tokenkiln.core.files import file_sha256, read_cached_json, to_json, write_atomic
from tokenkiln.core.scripts import SHIPPED_FILES, shipped_folder
from tokenkiln.core.terminal import say
from tokenkiln.pipeline.registry import STAGES

_PIPELINE, _STARTER = ("dvc.yaml", "conf", "stages"), ("params.yaml", "data/sample")
_IGNORED = {
    ".gitignore": ["/.venv/", "/data/*", "!/data/sample/", "/dvc_plots/", "__pycache__/"],
    ".dvcignore": ["/.venv/", "/data/.work/", "/data/scratch/", "__pycache__/"],
}


def _shipped(parts: tuple[str, ...]) -> dict[str, bytes]:
    home = shipped_folder()
    files = (file for part in parts for file in [home / part, *sorted((home / part).rglob("*"))])
    return {
        file.relative_to(home).as_posix(): file.read_bytes()
        for file in files
        if file.is_file() and file.suffix != ".pyc"
    }


def _record(directory: Path) -> None:
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in _shipped(_PIPELINE).items()}
    write_atomic(directory / SHIPPED_FILES, to_json(hashes))
    for name, patterns in _IGNORED.items():
        lines = (directory / name).read_text(encoding="utf-8").splitlines() if (directory / name).exists() else []
        write_atomic(directory / name, "\n".join([*lines, *(p for p in patterns if p not in lines), ""]).encode())


def create(directory: Path) -> None:
    """Make a new workspace in a folder, with the pipeline, default settings, sample data, git and DVC."""
    files = _shipped(_PIPELINE + _STARTER)
    if taken := [name for name in files if (directory / name).exists()]:
        raise KilnError(f"{directory / taken[0]} exists already. Name a new folder, or add --upgrade for a workspace.")
    for name, content in files.items():
        write_atomic(directory / name, content)
    if not (directory / ".git").exists():
        subprocess.run(["git", "init", "--quiet"], cwd=directory, check=True)
    if not (directory / ".dvc").exists():
        write_atomic(directory / ".dvc/config", b"[core]\n    analytics = false\n    check_update = false\n")
        write_atomic(directory / ".dvc/.gitignore", b"/config.local\n/tmp\n/cache\n")
    _record(directory)
    say(f"Made a workspace in {directory}. Edit its params.yaml, and run `tokenkiln repro` there.")


def _remove_retired(directory: Path, before: dict[str, str]) -> None:
    """Delete the unedited files that an earlier release wrote, and that this one does not have."""
    for name in sorted(before.keys() - _shipped(_PIPELINE).keys()):
        path = directory / name
        is_ours = Path(name).parts[:1] in [(part,) for part in _PIPELINE] and ".." not in Path(name).parts
        if not (is_ours and path.is_file() and path.resolve() == directory.resolve() / name):  # no link is followed
            continue
        if file_sha256(path) == before[name]:
            path.unlink()
            say(f"removed {name}, which this release does not use")
        else:
            say(f"kept {name}, which this release does not use, since it has your edits")


def _forget_steps(lock: Path) -> None:
    """Remove the entries of stages that are now steps of `score`. DVC would read and write them after every stage."""
    if not lock.exists():
        return
    steps = {f"{step.name}{kind}" for step in STAGES["score"].steps for kind in ("", "_student")}
    yaml = YAML()
    try:
        content = yaml.load(lock)
    except YAMLError:
        return  # DVC will say what is wrong with it
    stages = (content or {}).get("stages") or {}
    if gone := [name for name in stages if "@" in name and name.partition("@")[0] in steps]:
        for name in gone:
            del stages[name]
        yaml.dump(content, text := io.BytesIO())
        write_atomic(lock, text.getvalue())
        say(f"removed {len(gone):,} entries from dvc.lock, of stages that are now steps of `score`")


def upgrade(directory: Path) -> None:
    """Replace a workspace's dvc.yaml, conf/ and stages/ with this release's. An edited file is kept as a backup."""
    if not (directory / "dvc.yaml").exists():
        raise KilnError(f"{directory} is not a workspace: it has no dvc.yaml.")
    before = read_cached_json(directory / SHIPPED_FILES, dict[str, str]) or {}
    for name, content in _shipped(_PIPELINE).items():
        path, new = directory / name, hashlib.sha256(content).hexdigest()
        if path.exists() and new in (file_sha256(path), before.get(name)):
            continue
        if path.exists() and file_sha256(path) != before.get(name):
            backups = (path.with_name(f"{path.name}.old{number}") for number in count(1))
            backup = next(other for other in backups if not other.exists())
            path.rename(backup)
            say(f"{name} had your edits, which are now in {backup.name}. Copy those that you still need back.")
        write_atomic(path, content)
        say(f"wrote {name}")
    _remove_retired(directory, before)
    _forget_steps(directory / "dvc.lock")
    _record(directory)
    say("The workspace is up to date. `tokenkiln status` says what would re-run.")
