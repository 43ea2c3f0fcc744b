"""A task's items from rows of its own, with their few-shot examples."""

import random
from dataclasses import dataclass

from tokenkiln.artifacts.site import Site
from tokenkiln.artifacts.tasks import TaskItem, TaskManifest
from tokenkiln.config.plans import RowsPlan, TaskPlan
from tokenkiln.evaluation.prepared import PreparedTask, choose_subset
from tokenkiln.rows.reader import read_rows
from tokenkiln.stages.task.choices import AnswerReader
from tokenkiln.stages.task.items import ItemMaker
from tokenkiln.util.errors import KilnError
from tokenkiln.util.text import quoted


@dataclass(frozen=True)
class _Found:
    item: TaskItem
    place: str
    questions: list[str]


def from_rows(plan: TaskPlan, site: Site) -> PreparedTask:
    assert plan.rows
    key, make, settings = f"tasks.{plan.task}", ItemMaker(plan), plan.items
    found, rows = _read(plan.rows, site, make, for_training=False)
    if not found:
        raise KilnError(f"{key}: every document is empty.")
    _require_distinct_ids(key, found)
    examples = _read(plan.shots, site, make, for_training=True)[0] if plan.shots else []
    warnings = list(make.warnings)
    if plan.request == "choices":
        for part in (found, examples):  # two files need not count alike
            warnings += _resolve_choices(key, settings.answer_is, part)
    if plan.calls and not any(each.item.calls for each in found):
        warnings.append("no item has a right call, so a model that never calls a tool gets every one right")

    items = [each.item for each in found]
    chosen = choose_subset(key, [item.groups.get("family") for item in items], settings.subset, settings.seed)
    scored = [items[i] for i in chosen]
    # A turn from the middle of a conversation makes no sense as an example.
    _add_shots(scored, [each.item for each in examples or found if len(each.item.messages) <= 1], plan)
    manifest = TaskManifest(rows=rows, items=len(scored), warnings=list(dict.fromkeys(warnings)))
    return PreparedTask(scored, [each.questions for each in found], [item.answers for item in items], manifest)


def _read(plan: RowsPlan, site: Site, make: ItemMaker, for_training: bool) -> tuple[list[_Found], int]:
    found, number = [], 0
    for number, read in enumerate(read_rows(plan, site, for_training), 1):
        place = f"{read.file} {read.place}"
        found += [_Found(item, place, make.question_texts(read, item)) for item in make(read, number)]
    return found, number


def _require_distinct_ids(key: str, found: list[_Found]) -> None:
    places: dict[str, str] = {}
    for each in found:
        name = each.item.id
        if name in places:
            raise KilnError(f'{key}: {each.place} has the duplicate id "{quoted(name)}" of {places[name]}.')
        places[name] = each.place


def _resolve_choices(key: str, answer_is: str, found: list[_Found]) -> list[str]:
    reader = AnswerReader(key, answer_is, [each.item for each in found])
    for each in found:
        try:
            each.item.answers = [reader.chosen(answer, each.item.choices) for answer in each.item.answers]
        except KilnError as error:
            raise KilnError(f"{key}: {each.place}: {error}") from None
    return [reader.warning] if reader.warning else []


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
