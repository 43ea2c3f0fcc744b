"""Resolves the settings, writes the plans and keeps the folders under data/ in step with them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tokenkiln.artifacts.dvc_records import remember_outputs
from tokenkiln.artifacts.earlier import COSTLY
from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import LOGITS_VERSION, Plan, plan_path, plan_values
from tokenkiln.config.schema import DEFAULT_TOKENIZER, GROUPS, Params
from tokenkiln.stages.code import CodeHashes
from tokenkiln.stages.configure.checks import check
from tokenkiln.stages.configure.compose import load_params
from tokenkiln.stages.configure.folders import Folders
from tokenkiln.stages.configure.pins import Pins
from tokenkiln.stages.configure.planning import Planner
from tokenkiln.stages.configure.private import keep_private_files_from_git, refuse_shared_private_rows
from tokenkiln.stages.configure.release import require_stages
from tokenkiln.stages.configure.tokenizers import compare_tokenizers
from tokenkiln.stages.table import stage_of
from tokenkiln.util.errors import Mistakes
from tokenkiln.util.files import HashCache, to_json
from tokenkiln.util.terminal import say


@dataclass(frozen=True)
class Resolved:
    params: Params
    plans: dict[tuple[str, str], Plan]  # (stage, name) → plan, in an order in which they can run
    pins: Pins
    site: Site

    def plan_files(self) -> dict[str, bytes]:
        stages = {stage for stage, _ in self.plans} - {"logits"}
        with CodeHashes(self.site.root) as hashes:
            code: dict[str, object] = {stage: hashes.of_stage(stage) for stage in stages}
        code["logits"] = LOGITS_VERSION
        return {
            plan_path(stage, name): to_json({"code": code[stage], "plan": plan_values(plan)})
            for (stage, name), plan in self.plans.items()
        }

    @property
    def folders(self) -> Folders:
        return Folders(self.site, self.plans.values(), self.pins.inputs)


def resolve(root: Path, overrides: Sequence[str] = ()) -> Resolved:
    """Check the settings and plan every stage, changing nothing that DVC or git tracks."""
    mistakes = Mistakes()
    params = load_params(root, overrides, mistakes)
    check(params, mistakes)
    with mistakes.noting("dvc.yaml"):
        require_stages(root, params)
    hashes = HashCache(Site(root).work / "hashes.json")
    pins = Pins(root, hashes.sha256, [DEFAULT_TOKENIZER])
    plans = {}
    for plan in Planner(root, params, pins, mistakes).plan_all():
        stage = stage_of(plan)
        plans[stage.name, stage.run_name(plan)] = plan
    hashes.save()
    resolved = Resolved(params, plans, pins, Site(root, params.runtime, pins.locations))
    with mistakes.noting("private"):
        refuse_shared_private_rows(plans.values())
    if "tokenizer" not in mistakes.entries:
        compare_tokenizers(list(plans.values()), resolved.site, mistakes)
    mistakes.raise_any()
    resolved.folders.refuse_inputs_in_outputs(resolved.site.data)
    return resolved


def configure(root: Path) -> Resolved:
    resolved = resolve(root)
    folders = resolved.folders
    folders.refuse_other_files()
    keep_private_files_from_git(resolved.plans.values(), resolved.site)
    resolved.pins.save()
    resolved.site.save()
    if any(stage_of(plan).folder in COSTLY for plan in resolved.plans.values()):
        remember_outputs(resolved.site, tuple(f"data/{kind}/" for kind in COSTLY))
    folders.write_plans(resolved.plan_files())
    folders.shape()
    folders.refuse_files_beside_steps()
    counts = ", ".join(f"{group}: {len(getattr(resolved.params, group))}" for group in GROUPS)
    say(f"configure: {len(resolved.plans)} plans ({counts}) → data/plans")
    return resolved
