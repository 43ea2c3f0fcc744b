"""Prepares one task's items, and the hashes by which `pack` recognises them."""

import random

from tokenkiln.artifacts.folder import json_lines, writing
from tokenkiln.artifacts.site import Site
from tokenkiln.artifacts.tasks import TaskItem, TaskManifest
from tokenkiln.config.plans import TaskPlan
from tokenkiln.evaluation.overlap import build_index
from tokenkiln.rows.reader import read_rows
from tokenkiln.stages.task.items import ItemMaker
from tokenkiln.util.errors import KilnError
from tokenkiln.util.sampling import covering_subset
from tokenkiln.util.terminal import say
from tokenkiln.util.text import quoted


def prepare_task(plan: TaskPlan, site: Site) -> None:
    make, settings = ItemMaker(plan), plan.items
    items, questions = [], []
    places: dict[str, str] = {}
    for number, read in enumerate(read_rows(plan.rows, site, for_training=False), 1):
        item, place = make(read, number), f"{read.file} {read.place}"
        if item.id in places:
            repeated = f'the duplicate id "{quoted(item.id)}"'
            raise KilnError(f"tasks.{plan.task}: {place} has {repeated} of {places[item.id]}.")
        places[item.id] = place
        items.append(item)
        questions.append(make.question_texts(read))

    families = [item.groups.get("family") for item in items]
    if settings.subset and settings.subset < len(set(families)):
        raise KilnError(
            f"tasks.{plan.task}.subset: {settings.subset} items cannot cover {len(set(families))} families."
        )
    chosen = [items[i] for i in covering_subset(families, settings.subset, settings.seed)]
    pool = items
    if plan.shots:
        pool = [make(read, number) for number, read in enumerate(read_rows(plan.shots, site, for_training=True), 1)]
    _add_shots(chosen, pool, plan)

    with writing(site, "tasks", plan.task, private=plan.private) as draft:
        (draft.secret / "items.jsonl").write_bytes(json_lines(chosen))
        # All rows, not only the subset: a later run may score the others.
        (draft.path / "ngrams.bin").write_bytes(build_index(questions, [item.answers for item in items]).tobytes())
        draft.manifest = TaskManifest(rows=len(items), items=len(chosen))
    where = "this user's private cache" if plan.private else site.shown("tasks", plan.task)
    say(f"task {plan.task}: {len(chosen):,} items of {len(items):,} rows → {where}")


def _add_shots(items: list[TaskItem], pool: list[TaskItem], plan: TaskPlan) -> None:
    """One spare example is drawn, so that an item is never shown its own answer."""
    count, sampler, rng = plan.items.fewshot, plan.items.fewshot_sampler, random.Random(plan.items.seed)
    if not count:
        return
    # Examples that go under another description belong to another subtask.
    pools: dict[str, dict[str, TaskItem]] = {}
    for shot in pool:
        pools.setdefault(shot.description, {}).setdefault(shot.prompt, shot)
    candidates = {description: list(shots.values()) for description, shots in pools.items()}
    drawn: dict[str | None, list[TaskItem]] = {}
    for item in items:
        key = item.description if item.description in candidates else None
        available = pool if key is None else candidates[key]
        if sampler == "first":
            drawn[key] = available[: count + 1]
        elif sampler == "per_item" or key not in drawn:
            drawn[key] = rng.sample(available, min(count + 1, len(available)))
        others = [shot for shot in drawn[key] if shot.prompt != item.prompt]
        if len(others) < count:
            raise KilnError(f"tasks.{plan.task}.fewshot: there are not {count} other rows to take examples from.")
        item.shots = [(shot.prompt, shot.answers[0]) for shot in others[:count]]
