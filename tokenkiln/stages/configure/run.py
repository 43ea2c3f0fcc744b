"""Resolves the settings, writes the plans and keeps the folders under data/ in step with them."""

import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tokenkiln.artifacts.site import Site, with_environment
from tokenkiln.config.plans import LOGITS_VERSION, Plan, plan_path, plan_values
from tokenkiln.config.schema import Params
from tokenkiln.stages.configure.checks import check
from tokenkiln.stages.configure.code import code_hash
from tokenkiln.stages.configure.compose import GROUPS, load_params
from tokenkiln.stages.configure.pins import Pins
from tokenkiln.stages.configure.planning import Planner
from tokenkiln.stages.configure.private import keep_private_files_from_git, refuse_shared_private_rows
from tokenkiln.stages.table import STAGES, stage_of
from tokenkiln.util.files import HashCache, to_json, write_atomic
from tokenkiln.util.terminal import say


@dataclass(frozen=True)
class Resolved:
    params: Params
    plans: dict[tuple[str, str], Plan]  # (stage, name) → plan, in an order in which they can run
    pins: Pins
    site: Site

    def plan_files(self) -> dict[str, bytes]:
        stages = {stage for stage, _ in self.plans} - {"logits"}
        code: dict[str, object] = {
            stage: code_hash(self.site.root / f"stages/{stage}.py", STAGES[stage].module) for stage in stages
        }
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
    plans = {}
    for plan in Planner(root, params, pins).plan_all():
        stage = stage_of(plan)
        plans[stage.name, stage.run_name(plan)] = plan
    hashes.save()
    refuse_shared_private_rows(plans.values())
    return Resolved(params, plans, pins, Site(root, params.runtime, pins.locations))


def configure(root: Path) -> Resolved:
    resolved = resolve(root)
    keep_private_files_from_git(resolved.plans.values(), resolved.site)
    resolved.pins.save()
    resolved.site.save()
    shutil.rmtree(root / "data/plans", ignore_errors=True)
    for path, content in resolved.plan_files().items():
        write_atomic(root / path, content)
    _shape_folders(resolved.site.data, resolved.plans.values())
    counts = ", ".join(f"{group}: {len(getattr(resolved.params, group))}" for group in GROUPS)
    say(f"configure: {len(resolved.plans)} plans ({counts}) → data/plans")
    return resolved


def _shape_folders(data: Path, plans: Iterable[Plan]) -> None:
    """Some stages depend on whole parent folders, so those must exist and hold nothing of a removed name."""
    wanted = {data.joinpath(*stage_of(plan).output(plan)) for plan in plans}
    for stage in STAGES.values():
        if not stage.per:
            continue
        parent = data / stage.folder
        parent.mkdir(exist_ok=True)
        (parent / ".keep").write_bytes(b"DVC warns about empty folders.\n")
        for folder in list(data.glob(stage.outputs)):
            # Only artifacts go, which DVC's cache still holds: a user's own folder under data/raw stays.
            if folder not in wanted and _is_artifact(folder):
                shutil.rmtree(folder)
        if len(stage.per) > 1:
            for folder in parent.iterdir():
                if folder.is_dir() and not any(folder.iterdir()):
                    folder.rmdir()


def _is_artifact(folder: Path) -> bool:
    manifest = folder / "manifest.json"
    return manifest.is_file() and b'"format_version"' in manifest.read_bytes()[:64]
