"""`tokenkiln status`: what would re-run, and why. It changes nothing that DVC or git tracks.

DVC says which inputs, outputs and commands have changed. It cannot see an edit to params.yaml, because that reaches a
stage only when `configure` rewrites its plan. So those plans are made here in memory, and compared with dvc.lock.
"""

import contextlib
import dataclasses
import io
import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tokenkiln.cli.changes import ask_dvc, locked_plan, plan_differences, plan_md5, upstream_stages, with_defaults
from tokenkiln.core.context import RunContext, with_environment
from tokenkiln.core.dvc_files import read_stages
from tokenkiln.core.errors import KilnError
from tokenkiln.core.terminal import say
from tokenkiln.evaluation.planning import EvaluatePlan, PredictPlan
from tokenkiln.evaluation.records import Predictions
from tokenkiln.evaluation.results import Results
from tokenkiln.models.usage import describe_usage
from tokenkiln.pipeline.configure import plan_run
from tokenkiln.pipeline.registry import is_built_in, stage_of
from tokenkiln.preparation.config import FormatPlan
from tokenkiln.preparation.generate import GeneratePlan
from tokenkiln.preparation.records import Examples
from tokenkiln.preparation.samples import Generated

_NEVER_RAN = "it has not run yet"

# As `dvc status --json` gives it: "changed command", or {"changed deps": {"data/packed": "modified"}}.
DvcChange = str | dict[str, dict[str, object]]


def show_status(root: Path) -> None:
    """Print each stage that may run with the reasons, what a costly one would take, and what servers have taken."""
    planned, upstream = plan_run(root), upstream_stages(root)
    if not (stale := _stale_stages(root, planned.plan_files(), upstream)):
        say("Everything is up to date.")
        _show_usage(planned.plans.values(), planned.ctx)
        return
    plans = {stage_of(plan).address(plan): plan for plan in planned.plans.values()}
    stale_plans = {address: plans[address] for address in stale if address in plans}
    with tempfile.TemporaryDirectory(dir=planned.ctx.work) as scratch:
        ctx = dataclasses.replace(planned.ctx, scratch=Path(scratch), runtime=with_environment(planned.ctx.runtime))
        for address, reasons in stale.items():
            say(f"{address}: {'; '.join(reasons)}")
            if address in plans and (cost := _cost(address, stale_plans, upstream, ctx)):
                say(f"    {cost}")
    say("A stage is skipped if its inputs come out the same, and restored if DVC's run cache has its result.")
    _show_usage(planned.plans.values(), planned.ctx)


def _show_usage(plans: Iterable[object], ctx: RunContext) -> None:
    """Print the tokens that each stored result of a model on a server has cost."""
    for plan in plans:
        if isinstance(plan, GeneratePlan | PredictPlan):
            stage = stage_of(plan)
            reader = Generated if isinstance(plan, GeneratePlan) else Predictions
            with contextlib.suppress(KilnError):  # it has not run yet, or has not been pulled
                made = reader(ctx.output(*stage.output(plan))).manifest
                if made.route == "server" and (made.prompt_tokens or made.tokens or made.extra_tokens):
                    say(f"{ctx.shown(*stage.output(plan))}: {describe_usage(made)}")
        elif isinstance(plan, FormatPlan | EvaluatePlan) and plan.judge and plan.judge.model.serving:
            parts = stage_of(plan).output(plan)
            with contextlib.suppress(KilnError):
                kind = Examples if isinstance(plan, FormatPlan) else Results
                if judged := kind(ctx.output(*parts)).manifest.judged_by:
                    say(f"{ctx.shown(*parts)}: its judge took {describe_usage(judged)}")


def _cost(address: str, stale: dict[str, Any], upstream: dict[str, list[str]], ctx: RunContext) -> str | None:
    """Estimate a costly run. Its stale inputs are first made in the scratch folder, which is quick beside a model."""
    stage = stage_of(stale[address])
    if not (stage.estimate and stage.is_costly(stale[address])):
        return None
    needed = _all_upstream([address], upstream)
    try:
        for other, plan in stale.items():
            earlier = stage_of(plan)
            if other not in needed or ctx.output(*earlier.output(plan)).exists():
                continue
            if earlier.is_costly(plan):
                return f"its cost is known once `dvc repro {other}` has run"
            with contextlib.redirect_stdout(io.StringIO()):
                earlier.execute(plan, ctx)
        return stage.estimate(stale[address], ctx)
    except KilnError as error:
        return f"its cost is not known: {error}"


def _all_upstream(addresses: list[str], upstream: dict[str, list[str]]) -> set[str]:
    """Return the stages whose outputs these stages need, directly or through others."""
    needed = set[str]()
    for address in reversed(upstream):
        if address in addresses or address in needed:
            needed.update(upstream[address])
    return needed


def outdated_before(root: Path, addresses: list[str]) -> list[str]:
    """List the stages that would run again, and on whose outputs these others depend."""
    upstream = upstream_stages(root)
    stale, needed = _stale_stages(root, plan_run(root).plan_files(), upstream), _all_upstream(addresses, upstream)
    return [address for address in stale if address in needed and address not in addresses]


def _stale_stages(root: Path, plans: dict[str, bytes], graph: dict[str, list[str]]) -> dict[str, list[str]]:
    """Return the reasons for each stage that may run, in the pipeline's order. The user's own stages are among them."""
    changes = json.loads(ask_dvc(root, "status", "--json"))
    defined, locked = read_stages(root / "dvc.yaml"), read_stages(root / "dvc.lock")
    stale: dict[str, list[str]] = {}
    for address, upstream in graph.items():
        name = address.partition("@")[0]
        entry = defined.get(name, {})
        if name == "configure" or entry.get("do", entry).get("frozen", "").lower() == "true":
            continue  # the one always runs, and the other never
        if address not in locked and is_built_in(address):
            stale[address] = [_NEVER_RAN]
            continue
        inputs = {dep["path"]: dep.get("md5") for dep in locked.get(address, {}).get("deps", ())}
        reasons = list(_plan_changes(root, inputs, plans))
        reasons += _dvc_changes(changes.get(address, []), plans, is_replanned=bool(reasons))
        if not reasons and (earlier := [other for other in upstream if other in stale]):
            reasons = [f"may re-run after {', '.join(earlier)}"]
        if reasons:
            stale[address] = reasons
    return stale


def _dvc_changes(changes: list[DvcChange], plans: dict[str, bytes], is_replanned: bool) -> Iterator[str]:
    """Yield what DVC has seen change, less the settings in a command or in `params` that a new plan explains."""
    for change in changes:
        if isinstance(change, str):
            if not is_replanned:
                yield change
            continue
        for kind, states in change.items():
            for path, state in states.items():
                if path in plans:  # DVC sees the plan on disk, which `configure` is about to replace
                    continue
                if isinstance(state, dict):
                    if not is_replanned:
                        yield f"{', '.join(state)} changed in {path}"
                    continue
                if state in ("deleted", "not in cache"):
                    state = "absent (`dvc pull` may have it)"
                yield f"its {'input' if kind == 'changed deps' else 'output'} {path} is {state}"


def _plan_changes(root: Path, inputs: dict[str, str], plans: dict[str, bytes]) -> Iterator[str]:
    """Say how the plans among a stage's inputs differ from those that it last ran on. `inputs` has their hashes."""
    for name, locked in inputs.items():
        if name not in plans or plan_md5(plans[name]) == locked:
            continue
        if old := locked_plan(root, name, locked):
            differences = dict.fromkeys(
                plan_differences("", with_defaults(name, old), with_defaults(name, plans[name]))
            )
            yield from differences or ["the order of its inputs changed"]
        else:  # the plan that it last ran on is not here to compare with
            yield "its settings, input files or code changed"
