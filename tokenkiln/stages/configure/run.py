"""Resolves the settings, writes the plans and keeps the folders under data/ in step with them."""

import shutil
import subprocess
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenkiln.artifacts.site import Site, with_environment
from tokenkiln.config.plans import LOGITS_VERSION, plan_path, plan_values
from tokenkiln.config.schema import Params
from tokenkiln.stages.configure.checks import check
from tokenkiln.stages.configure.code import code_hash
from tokenkiln.stages.configure.compose import GROUPS, load_params
from tokenkiln.stages.configure.pins import Pins
from tokenkiln.stages.configure.planning import Planner
from tokenkiln.util.files import HashCache, to_json, write_atomic
from tokenkiln.util.terminal import say, warn


@dataclass(frozen=True)
class Resolved:
    params: Params
    plans: dict[tuple[str, str], Any]  # (stage, name) → plan, in an order in which they can run
    pins: Pins
    site: Site

    def plan_files(self) -> dict[str, bytes]:
        stages = {stage for stage, _ in self.plans} - {"logits"}
        code: dict[str, object] = {stage: code_hash(self.site.root / f"stages/{stage}.py") for stage in stages}
        code["logits"] = LOGITS_VERSION
        return {
            plan_path(stage, name): to_json({"code": code[stage], "plan": plan_values(plan)})
            for (stage, name), plan in self.plans.items()
        }


def resolve(root: Path, overrides: Sequence[str] = ()) -> Resolved:
    """Check the settings and plan every stage, changing nothing that DVC or git tracks."""
    params = load_params(root, overrides)
    check(params)
    with_environment(params.runtime)
    hashes = HashCache(Site(root).work / "hashes.json")
    pins = Pins(root, hashes)
    plans = Planner(root, params, pins).plan_all()
    hashes.save()
    return Resolved(params, plans, pins, Site(root, params.runtime, pins.locations))


def configure(root: Path) -> Resolved:
    resolved = resolve(root)
    _keep_private_files_from_git(resolved)
    resolved.pins.save()
    resolved.site.save()
    shutil.rmtree(root / "data/plans", ignore_errors=True)
    for path, content in resolved.plan_files().items():
        write_atomic(root / path, content)
    _shape_folders(resolved.site.data, resolved.params)
    counts = ", ".join(f"{group}: {len(getattr(resolved.params, group))}" for group in GROUPS)
    say(f"configure: {len(resolved.plans)} plans ({counts}) → data/plans")
    return resolved


def _shape_folders(data: Path, params: Params) -> None:
    """Some stages depend on whole parent folders, so those must exist and hold nothing of a removed name."""
    scored = [*params.models, *params.students]
    levels: dict[str, Sequence[Iterable[str]]] = {
        "raw": [params.sources],
        "formatted": [params.sources],
        "tasks": [params.tasks],
        "logits": [params.teachers, params.sources],
        "prompts": [scored, params.tasks],
        "predictions": [scored, params.tasks],
        "eval": [scored, params.tasks],
        "students": [params.students],
    }
    for name, names in levels.items():
        (data / name).mkdir(exist_ok=True)
        (data / name / ".keep").write_bytes(b"DVC warns about empty folders.\n")
        _prune(data / name, names)


def _prune(folder: Path, names: Sequence[Iterable[str]]) -> None:
    for child in (child for child in folder.iterdir() if child.is_dir()):
        if names[1:]:
            _prune(child, names[1:] if child.name in names[0] else [[]])
            if not any(child.iterdir()):
                child.rmdir()
        # Only artifacts go, which DVC's cache still holds: a user's own folder under data/raw stays.
        elif child.name not in names[0] and _is_artifact(child):
            shutil.rmtree(child)


def _is_artifact(folder: Path) -> bool:
    manifest = folder / "manifest.json"
    return manifest.is_file() and b'"format_version"' in manifest.read_bytes()[:64]


def _keep_private_files_from_git(resolved: Resolved) -> None:
    root = resolved.site.root.resolve()

    def git(*args: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(["git", *args], cwd=root, capture_output=True, text=True, check=False)

    private = [plan for (stage, _), plan in resolved.plans.items() if stage == "task" and plan.private]
    for origin in (rows.origin for plan in private for rows in (plan.rows, plan.shots) if rows):
        for file in ((Path(resolved.site.locations[origin.key]) / name).resolve() for name in origin.files):
            if git("check-ignore", "-q", str(file)).returncode != 1:  # ignored already, or outside the repository
                continue
            if git("ls-files", "--error-unmatch", str(file)).returncode == 0:
                warn(f"{origin.key} is private, but git tracks {file}. Run `git rm --cached` on it.")
                continue
            top, exclude = git("rev-parse", "--show-toplevel", "--git-path", "info/exclude").stdout.splitlines()
            pattern = "".join(f"\\{c}" if c in "*?[]\\ " else c for c in file.relative_to(top).as_posix())
            (root / exclude).parent.mkdir(exist_ok=True)
            with (root / exclude).open("a", encoding="utf-8") as patterns:
                patterns.write(f"\n/{pattern}\n")
            say(f"{origin.key} is private, so {file.name} is now listed in {exclude}")
