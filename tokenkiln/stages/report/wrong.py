"""The first items that each model got wrong."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice

from tokenkiln.artifacts.results import Results, ScoredItem
from tokenkiln.artifacts.tasks import TaskItem, TaskItems
from tokenkiln.util.text import printable

_SHOWN, _MOST_CHARS = 20, 600


@dataclass(frozen=True)
class WrongAnswer:
    id: str
    prompt: str
    answer: str
    prediction: str
    extracted: str | None


@dataclass(frozen=True)
class WrongAnswers:
    count: int
    first: list[WrongAnswer]


def _short(text: str) -> str:
    half = _MOST_CHARS // 2
    return printable(text if len(text) <= _MOST_CHARS else f"{text[:half]} […] {text[-half:]}")


def wrong_answers(task: TaskItems, results: Results, is_private: Callable[[str], bool]) -> WrongAnswers | None:
    """None for a private task, and for a score by which no item is wrong. Of several samples it gives a wrong one."""
    if task.private or not results.headline().is_share:
        return None
    wrong = [record for record in results.lines("records.jsonl", ScoredItem) if record.outcome().score < 1]
    wanted = {record.id for record in wrong[:_SHOWN]}
    items = (item for item in task.lines("items.jsonl", TaskItem) if item.id in wanted)
    prompts = {item.id: item.prompt for item in islice(items, len(wanted))}
    first = []
    for record in wrong[:_SHOWN]:
        said = next((sample for sample in record.samples or () if not sample.correct), record)
        texts = [prompts[record.id], record.answer, said.prediction]
        if not is_private("\n".join(texts)):
            extracted = _short(said.extracted) if isinstance(said.extracted, str) else None
            prompt, answer, prediction = map(_short, texts)
            first.append(WrongAnswer(_short(record.id), prompt, answer, prediction, extracted))
    return WrongAnswers(len(wrong), first)
