"""Choose the answers that the report shows: a task's wrong ones, and those that a judge likes best and least."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from tokenkiln.chat.reading import FAULTS
from tokenkiln.core.terminal import shortened
from tokenkiln.evaluation.records import TaskItem, TaskItems
from tokenkiln.evaluation.results import Results, ScoredItem
from tokenkiln.preparation.records import Examples, Extremes, JudgedAnswer

_WRONG_SHOWN, _EXTREMES, _MOST_CHARS = 20, 5, 600


def _short_cell(text: str) -> str:
    return shortened(text, _MOST_CHARS)


@dataclass(frozen=True)
class WrongAnswer:
    """An item that a model got wrong, with its texts shortened for a table."""

    id: str
    prompt: str
    answer: str
    prediction: str
    extracted: str | None
    fault: str | None  # why the output cannot be read


@dataclass(frozen=True)
class WrongAnswers:
    """How many items a model got wrong on a task, and the first of them."""

    count: int
    first: list[WrongAnswer]


def wrong_answers(task: TaskItems, results: Results, is_private: Callable[[str], bool]) -> WrongAnswers | None:
    """Return a model's wrong answers, or None if the task is private or its score has no right and wrong."""
    if task.private or not results.headline().is_share:
        return None
    wrong = [record for record in results.lines("records.jsonl", ScoredItem) if record.outcome().score < 1]
    wanted = {record.id for record in wrong[:_WRONG_SHOWN]}
    items = (item for item in task.lines("items.jsonl", TaskItem) if item.id in wanted)
    prompts = {item.id: item.prompt for item in islice(items, len(wanted))}
    first = []
    for record in wrong[:_WRONG_SHOWN]:
        said = next((sample for sample in record.samples or () if not sample.correct), record)
        texts = [prompts[record.id], record.answer, said.prediction]
        if not is_private("\n".join(texts)):
            extracted = _short_cell(said.extracted) if isinstance(said.extracted, str) else None
            prompt, answer, prediction = map(_short_cell, texts)
            first.append(
                WrongAnswer(
                    _short_cell(record.id), prompt, answer, prediction, extracted, said.fault and FAULTS[said.fault]
                )
            )
    return WrongAnswers(len(wrong), first)


def extremes_of_task(task: TaskItems, results: Results, is_private: Callable[[str], bool]) -> Extremes | None:
    """Return a model's best and worst answers, or None if the task is private or has no judge."""
    if task.private or not results.manifest.judged_by:
        return None
    records = zip(task.lines("items.jsonl", TaskItem), results.lines("records.jsonl", ScoredItem), strict=True)
    answers = [
        JudgedAnswer(number, sample.score, _short_cell(item.prompt), _short_cell(sample.prediction))
        for number, (item, record) in enumerate(records, 1)
        for sample in (record.samples if record.samples else (record,))
        if isinstance(sample.score, float)
    ]
    answers.sort(key=lambda answer: answer.score)
    count = min(_EXTREMES, (len(answers) + 1) // 2)
    return _public(Extremes(answers[::-1][:count], answers[:count]), is_private)


def extremes_of_source(examples: Examples, is_private: Callable[[str], bool]) -> Extremes | None:
    """Return the best and worst answers that a source's judge has seen, or None if it has no judge."""
    return _public(examples.manifest.extremes, is_private) if examples.manifest.extremes else None


def _public(extremes: Extremes, is_private: Callable[[str], bool]) -> Extremes:
    ends = extremes.best, extremes.worst
    return Extremes(*([each for each in own if not is_private(f"{each.prompt} {each.text}")] for own in ends))
