"""The `task` stage: prepare one task's items, and the hashes by which `pack` finds them in training data."""

import random
import re
import string
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tokenkiln.core.artifact import json_lines, write_artifact
from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import KilnError
from tokenkiln.core.stage import Stage, for_each
from tokenkiln.core.terminal import counted, quoted, say, warn
from tokenkiln.data.reader import ReadRow, read_rows
from tokenkiln.evaluation.bfcl import PossibleAnswers
from tokenkiln.evaluation.config import TaskConfig, TaskPlan
from tokenkiln.evaluation.decontamination import build_index
from tokenkiln.evaluation.items import ItemMaker
from tokenkiln.evaluation.judges.prompt import require_columns
from tokenkiln.evaluation.lm_eval.tasks import prepare_lm_eval_task
from tokenkiln.evaluation.planning import plan_task
from tokenkiln.evaluation.records import PreparedTask, TaskItem, TaskManifest, choose_subset

_MEANINGS = {"text": "text", "index": "index (from 0)", "index_from_1": "index (from 1)", "letter": "letter"}


def prepare_task(plan: TaskPlan, ctx: RunContext) -> None:
    """Build a task's items from its rows or with lm-eval, and store them with their index for decontamination."""
    task = prepare_lm_eval_task(plan.lm_eval, ctx, plan.chat) if plan.lm_eval else _prepare_from_rows(plan, ctx)
    with write_artifact(ctx, "tasks", plan.task, private=plan.private) as draft:
        (draft.secret / "items.jsonl").write_bytes(json_lines(task.items))
        (draft.path / "ngrams.bin").write_bytes(build_index(task.questions, task.answers).tobytes())
        draft.manifest = task.manifest
    for text in task.manifest.warnings:
        warn(f"tasks.{plan.task}: {text}.")
    where = "this user's private cache" if plan.private else ctx.shown("tasks", plan.task)
    say(f"task {plan.task}: {counted(len(task.items), 'item')} of {counted(task.manifest.rows, 'row')} → {where}")


@dataclass(frozen=True)
class _Found:
    item: TaskItem
    place: str
    questions: list[str]


def _prepare_from_rows(plan: TaskPlan, ctx: RunContext) -> PreparedTask:
    assert plan.rows
    key, make, settings = f"tasks.{plan.task}", ItemMaker(plan), plan.items
    given: Iterable[ReadRow] = read_rows(plan.rows, ctx, for_training=False)
    if plan.answers:
        answers = read_rows(plan.answers, ctx, for_training=False)
        given = map(PossibleAnswers(f"{key}.answers_from", answers, settings.fields.get("id", "id")), given)
    found, rows, columns = _make_items(given, make)
    if plan.for_judge:
        require_columns(f"{key}.judge", plan.for_judge, columns, any(any(each.item.answers) for each in found))
    if not found:
        raise KilnError(f"{key}: every document is empty.")
    _require_distinct_ids(key, found)
    examples = _make_items(read_rows(plan.shots, ctx, for_training=True), make)[0] if plan.shots else []
    warnings = []
    if plan.request == "choices":
        for part in (found, examples):  # two files need not count alike
            _resolve_choices(key, settings.answer_is, part)
    if plan.calls and not any(each.item.calls or each.item.any_call for each in found):
        warnings.append("no item has a right call, so a model that never calls a tool gets every one right")

    items = [each.item for each in found]
    chosen = choose_subset(key, [item.groups.get("family") for item in items], settings.subset, settings.seed)
    scored = [items[i] for i in chosen]
    # A turn from the middle of a conversation makes no sense as an example.
    _add_shots(scored, [each.item for each in examples or found if len(each.item.messages) <= 1], plan)
    manifest = TaskManifest(rows=rows, items=len(scored), warnings=warnings)
    return PreparedTask(scored, [each.questions for each in found], [item.answers for item in items], manifest)


def _make_items(rows: Iterable[ReadRow], make: ItemMaker) -> tuple[list[_Found], int, set[str]]:
    """Return the items, the number of rows, and the names of their columns."""
    found, number, columns = [], 0, set[str]()
    for number, read in enumerate(rows, 1):
        columns.update(read.row)
        place = f"{read.file} {read.place}"
        found += [_Found(item, place, make.question_texts(read, item)) for item in make(read, number)]
    return found, number, columns


def _require_distinct_ids(key: str, found: list[_Found]) -> None:
    places: dict[str, str] = {}
    for each in found:
        name = each.item.id
        if name in places:
            raise KilnError(f'{key}: {each.place} has the duplicate id "{quoted(name)}" of {places[name]}.')
        places[name] = each.place


def _resolve_choices(key: str, answer_is: str, found: list[_Found]) -> None:
    reader = AnswerReader(key, answer_is, [each.item for each in found])
    for each in found:
        try:
            each.item.answers = [reader.chosen(answer, each.item.choices) for answer in each.item.answers]
        except KilnError as error:
            raise KilnError(f"{key}: {each.place}: {error}") from None


def _add_shots(items: list[TaskItem], pool: list[TaskItem], plan: TaskPlan) -> None:
    """Give each item its few-shot examples. A spare one is drawn, so that no item is shown its own answer."""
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


def _label(answer: str) -> str:
    return answer.strip().strip("().").upper()


def _number(answer: str) -> int | None:
    found = re.fullmatch(r"([0-9]{1,9})(\.0+)?", _label(answer))  # a spreadsheet may have written 2 as 2.0
    return int(found[1]) if found else None


class AnswerReader:
    """A reader of gold answers that name a choice by its text, its letter or its number.

    One row cannot show whether its number counts from 0 or from 1, so all rows decide that together.
    """

    def __init__(self, key: str, answer_is: str, items: Sequence[TaskItem]) -> None:
        self._key = key
        self._ways = [answer_is] if answer_is != "auto" else ["text", self._counting(items), "letter"]

    def _counting(self, items: Sequence[TaskItem]) -> str:
        numbers = [
            (number, len(item.choices))
            for item in items
            for answer in item.answers
            if answer not in item.choices and (number := _number(answer)) is not None
        ]
        if not numbers or any(number == 0 for number, _ in numbers):
            return "index"
        if any(number == count for number, count in numbers):
            return "index_from_1"
        if any(_number(answer) == len(item.choices) for item in items for answer in item.answers):
            return "index_from_1"  # that answer is also a choice's text, and `chosen` refuses it if the two differ
        raise KilnError(
            f"{self._key}: no answer is 0 and none is the number of choices, so they may count from 0 or from 1. "
            f"Set {self._key}.answer_is to index or index_from_1."
        )

    def chosen(self, answer: str, choices: list[str]) -> str:
        """Return the choice that an answer names, or raise an error if it names none or could name two."""
        number = _number(answer)
        readings = {
            "text": answer if answer in choices else None,
            "index": dict(enumerate(choices)).get(-1 if number is None else number),
            "index_from_1": dict(enumerate(choices, 1)).get(number or 0),
            "letter": dict(zip(string.ascii_uppercase, choices, strict=False)).get(_label(answer)),
        }
        found = {way: choice for way in self._ways if (choice := readings[way]) is not None}
        if len(set(found.values())) > 1:
            raise KilnError(f"the answer could be a choice's {' or its '.join(found)}. Set {self._key}.answer_is.")
        if not found:
            ways = " or ".join(_MEANINGS[way] for way in self._ways)
            advice = (
                f" If they count from 1, set {self._key}.answer_is: index_from_1." if number == len(choices) else ""
            )
            raise KilnError(f"the answer is not the {ways} of one of the {len(choices)} choices.{advice}")
        return next(iter(found.values()))


STAGE = Stage(
    name="task",
    version=2,
    folder="tasks",
    per=("task",),
    plan_type=TaskPlan,
    plans=for_each("tasks", TaskConfig, plan_task),
    run=prepare_task,
    optional_outputs=("items.jsonl",),  # a private task's lie in the user's cache
)
