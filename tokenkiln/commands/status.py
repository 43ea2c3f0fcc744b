"""`tokenkiln status`: what would re-run, and why. It changes nothing that DVC or git tracks.

DVC says which inputs, outputs and commands have changed. It cannot see an edit to params.yaml, because that reaches a
stage only when `configure` rewrites its plan. So those plans are made here in memory, and compared with dvc.lock.
"""

import contextlib
import dataclasses
import io
import json
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

from dvc.exceptions import DvcException
from dvc.repo import Repo
from dvc.repo.reproduce import get_active_graph, plan_repro
from dvc.stage import Stage as DvcStage
from dvc_data.hashfile.hash import fobj_md5

from tokenkiln.commands.cost import generation_cost, teacher_cost
from tokenkiln.config.plans import GeneratePlan, LogitsPlan
from tokenkiln.stages.configure.run import resolve
from tokenkiln.stages.table import stage_of
from tokenkiln.util.errors import KilnError
from tokenkiln.util.terminal import say

_NEVER_RAN = "it has not run yet"

# As `dvc status --json` gives it: "changed command", or {"changed deps": {"data/packed": "modified"}}.
DvcChange = str | dict[str, dict[str, object]]


def show_status(root: Path) -> None:
    resolved = resolve(root)
    try:
        stale = _stale_stages(root, resolved.plan_files())
    except DvcException as error:
        raise KilnError(f"DVC cannot read the pipeline: {error}") from None
    if not stale:
        say("Everything is up to date.")
        return
    plans = {stage_of(plan).address(plan): plan for plan in resolved.plans.values()}
    with tempfile.TemporaryDirectory(dir=resolved.site.work) as scratch:
        site = dataclasses.replace(resolved.site, scratch=Path(scratch))
        for address, reasons in stale.items():
            say(f"{address}: {'; '.join(reasons)}")
            plan = plans.get(address)
            if isinstance(plan, LogitsPlan) and plan.scoring:
                say(f"    {teacher_cost(plan, resolved, site, stale)}")
            elif isinstance(plan, GeneratePlan) and plan.writer:
                say(f"    {generation_cost(plan, resolved, site, stale)}")
    say("A stage is skipped if its inputs come out the same, and restored if DVC's run cache has its result.")


def why_stale(root: Path, address: str) -> list[str]:
    """Nothing if the stage is up to date, or if that cannot be told."""
    with contextlib.suppress(KilnError, DvcException):
        reasons = _stale_stages(root, resolve(root).plan_files()).get(address, [])
        return [reason for reason in reasons if reason != _NEVER_RAN]
    return []


def _stale_stages(root: Path, plans: dict[str, bytes]) -> dict[str, list[str]]:
    """The reasons for each stage that may run, in DVC's order. The user's own stages are among them."""
    logging.getLogger("dvc").setLevel(logging.ERROR)
    stale: dict[str, list[str]] = {}
    with Repo(str(root)) as repo, contextlib.chdir(root):
        graph, changes = get_active_graph(repo.index.graph), repo.status()
        for stage in plan_repro(graph, list(graph)):
            if stage.addressing == "configure" or stage.frozen:  # the one always runs, and the other never
                continue
            reasons = list(_plan_changes(root, stage, plans))
            if reasons != [_NEVER_RAN]:
                reasons += _dvc_changes(changes.get(stage.addressing, []), plans)
            earlier = sorted(other.addressing for other in graph.successors(stage) if other.addressing in stale)
            if earlier and not reasons:
                reasons = [f"may re-run after {', '.join(earlier)}"]
            if reasons:
                stale[stage.addressing] = reasons
    return stale


def _dvc_changes(changes: list[DvcChange], plans: dict[str, bytes]) -> Iterator[str]:
    for change in changes:
        if isinstance(change, str):
            yield change
            continue
        for kind, states in change.items():
            for path, state in states.items():
                if path in plans:  # DVC sees the plan on disk, which `configure` is about to replace
                    continue
                if state in ("deleted", "not in cache"):
                    state = "absent (`dvc pull` may have it)"
                yield f"its {'input' if kind == 'changed deps' else 'output'} {path} is {state}"


def _plan_changes(root: Path, stage: DvcStage, plans: dict[str, bytes]) -> Iterator[str]:
    for dependency in stage.deps:
        if dependency.def_path not in plans:
            continue
        locked, new, path = dependency.hash_info.value, plans[dependency.def_path], root / dependency.def_path
        if not locked:
            yield _NEVER_RAN
        elif fobj_md5(io.BytesIO(new)) == locked:
            continue
        elif path.exists() and fobj_md5(io.BytesIO(path.read_bytes())) == locked:
            differences = dict.fromkeys(_differences("", json.loads(path.read_bytes()), json.loads(new)))
            yield from differences or ["the order of its inputs changed"]
        else:  # the plan that it last ran on is not here to compare with
            yield "its settings, input files or code changed"


def _differences(key: str, old: object, new: object) -> Iterator[str]:
    if old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            if key == "tasks" and name in old and name in new:
                yield from (f"task {name}: {change}" for change in _differences("", old[name], new[name]))
            elif key == "tasks":
                yield f"task {name} is {'new' if name in new else 'gone'}"
            elif key != "files":
                yield from _differences(name, old.get(name), new.get(name))
            elif name not in old:
                yield f"the file {name} is new"
            elif name not in new:
                yield f"the file {name} is gone"
            elif old[name] != new[name]:
                yield f"the file {name} changed"
    elif isinstance(old, dict) and new is None:
        yield f"{key} is gone"
    elif isinstance(new, dict) and old is None:
        yield f"{key} is new"
    elif key == "code":
        yield "its code changed"
    else:
        change = f"{json.dumps(old)} → {json.dumps(new)}"
        yield f"{key}: {change}" if len(change) < 100 else f"{key} changed"
