"""Prepares one task's items, and the hashes by which `pack` recognises them."""

from tokenkiln.artifacts.folder import json_lines, writing
from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import TaskPlan
from tokenkiln.evaluation.harness.items import from_harness
from tokenkiln.evaluation.overlap import build_index
from tokenkiln.stages.task.rows import from_rows
from tokenkiln.util.terminal import say, warn
from tokenkiln.util.text import counted


def prepare_task(plan: TaskPlan, site: Site) -> None:
    task = from_harness(plan.harness, site, plan.chat) if plan.harness else from_rows(plan, site)
    with writing(site, "tasks", plan.task, private=plan.private) as draft:
        (draft.secret / "items.jsonl").write_bytes(json_lines(task.items))
        (draft.path / "ngrams.bin").write_bytes(build_index(task.questions, task.answers).tobytes())
        draft.manifest = task.manifest
    for text in task.manifest.warnings:
        warn(f"tasks.{plan.task}: {text}.")
    where = "this user's private cache" if plan.private else site.shown("tasks", plan.task)
    say(f"task {plan.task}: {counted(len(task.items), 'item')} of {counted(task.manifest.rows, 'row')} → {where}")
