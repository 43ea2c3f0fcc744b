"""Have lm-eval filter and score stored predictions, and turn its results into our records and metrics.

One of a task's metrics is the main one, by which models are compared.
"""

import json
import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from numbers import Real
from statistics import fmean
from typing import Any

import numpy as np

from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import KilnError, nearest
from tokenkiln.core.terminal import one_line
from tokenkiln.evaluation.config import LmEvalPlan
from tokenkiln.evaluation.lm_eval.requests import REQUEST_TYPES
from tokenkiln.evaluation.lm_eval.tasks import loaded_tasks
from tokenkiln.evaluation.records import Job, LmEvalRequest, Prediction, TaskItem
from tokenkiln.evaluation.results import Headline, ScoredItem
from tokenkiln.evaluation.statistics import mean_of
from tokenkiln.evaluation.summary import Summary

_BOOTSTRAP_ROUNDS = 1000  # for the errors of metrics that are no means. lm-eval's 100,000 would take minutes
Answered = list[tuple[LmEvalRequest, list[Prediction]]]  # an item's requests, each with its samples

_BITS = "bits_per_byte"


def group_responses(
    items: Sequence[TaskItem], jobs: list[Job], predictions: list[Prediction], chat: bool
) -> list[Answered]:
    """Pair each item's requests with their predictions, which are stored in one flat list."""
    asks = [item.chat_asks if chat else item.asks for item in items]
    if sum(jobs[ask.job].samples for own in asks for ask in own) != len(predictions):
        raise KilnError("the predictions were made for other requests. Run `dvc repro`.")
    left = iter(predictions)
    return [[(ask, list(islice(left, jobs[ask.job].samples))) for ask in own] for own in asks]


def _texts(ask: LmEvalRequest) -> Iterator[tuple[str, ...]]:
    for ending in ask.continuations:
        yield from [(ask.context, ending)] * ask.repeats
    if not ask.continuations:
        yield from [(ask.context,)] * ask.repeats


def _responses(ask: LmEvalRequest, job: Job, samples: list[Prediction]) -> Iterator[object]:
    first = samples[0]
    if job.kind == "generate":
        yield from (samples[number % len(samples)].answer for number in range(ask.repeats))
    else:
        for response in first.logprobs if job.kind == "rolling" else zip(first.logprobs, first.greedy, strict=True):
            yield from [response] * ask.repeats


class _Replay:
    """A stand-in for a model, which answers each of lm-eval's requests only if it is the one that was stored."""

    rank, world_size = 0, 1

    def __init__(self, key: str, items: Sequence[TaskItem], jobs: list[Job], responses: list[Answered]) -> None:
        self._key, numbers = key, Counter[str]()
        self._waiting: defaultdict[tuple[str, int, str], deque[tuple[object, object]]] = defaultdict(deque)
        for item, own in zip(items, responses, strict=True):
            name = item.id.rpartition("/")[0]
            asked = [(jobs[ask.job].kind, texts) for ask in item.asks for texts in _texts(ask)]
            given = [response for ask, samples in own for response in _responses(ask, jobs[ask.job], samples)]
            for (kind, texts), response in zip(asked, given, strict=True):
                self._waiting[name, numbers[name], REQUEST_TYPES[kind]].append((texts, response))
            numbers[name] += 1

    def _answer(self, requests: list[Any]) -> list[object]:
        responses = []
        for request in requests:
            waiting = self._waiting[request.task_name, request.doc_id, request.request_type]
            if not waiting or waiting[0][0] != tuple(part for part in request.args if isinstance(part, str)):
                raise self._changed()
            responses.append(waiting.popleft()[1])
        return responses

    loglikelihood = loglikelihood_rolling = generate_until = _answer

    def require_all_used(self) -> None:
        if any(self._waiting.values()):
            raise self._changed()

    def _changed(self) -> KilnError:
        stage = self._key.replace("tasks.", "task@")
        return KilnError(
            f"{self._key}: lm-eval now builds other requests than the model was given, so the task's data has changed "
            f"or it draws at random without a seed. Run `dvc repro --force --downstream {stage}`."
        )


def replay_responses(
    plan: LmEvalPlan, ctx: RunContext, items: Sequence[TaskItem], jobs: list[Job], responses: list[Answered]
) -> tuple[dict[str, Any], list[str]]:
    """Run `lm_eval.evaluate` on stored responses. Return its results, and its warnings while scoring."""
    model = _Replay(plan.key, items, jobs, responses)
    with loaded_tasks(plan, ctx) as loaded:
        from lm_eval import evaluate

        loaded.logged.clear()  # the task's own stage has said these
        # Metrics see only documents and responses, so the requests need no chat template here.
        results = evaluate(
            lm=model,
            task_dict={"tasks": loaded.tasks, "groups": loaded.groups},
            limit=plan.limit,
            samples=loaded.subset,
            bootstrap_iters=_BOOTSTRAP_ROUNDS,
            system_instruction=plan.system,
            fewshot_as_multiturn=True,
            confirm_run_unsafe_code=plan.allow_code,
        )
    model.require_all_used()
    return results, list(dict.fromkeys(loaded.logged))


def _short(key: str) -> str:
    """Shorten lm-eval's name for a metric without a filter, such as "acc,none" to "acc"."""
    return one_line(key.removesuffix(",none"))


def _figures(results: dict[str, Any]) -> dict[str, float | None]:
    numbers = {_short(key): value for key, value in results.items() if "," in key and isinstance(value, Real)}
    return {name: float(value) if math.isfinite(value) else None for name, value in numbers.items()}


def _is_error(name: str) -> bool:
    return name.partition(",")[0].endswith("_stderr")


def _error_of(name: str) -> str:
    metric, comma, way = name.partition(",")
    return f"{metric}_stderr{comma}{way}"


def _plain(value: object) -> object:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


@dataclass
class _Subtask:
    figures: dict[str, float | None]
    records: list[ScoredItem]
    filtered: list[dict[str, object]]  # for each item, what each filter made of its first response
    higher_is_better: dict[str, bool | None]

    def values(self, name: str) -> list[tuple[float, float]] | None:
        """Return each item's value and weight if the metric is their mean, or else None."""
        given, whole = [(record.metrics or {}).get(name) for record in self.records], self.figures.get(name)
        if name == _BITS and all(isinstance(pair, list) and len(pair) == 2 for pair in given):
            return [(-logprob / math.log(2) / max(size, 1), size) for logprob, size in filter(None, given)]
        numbers = [float(value) for value in given if isinstance(value, Real)]
        is_mean = len(numbers) == len(given) and whole is not None and math.isclose(fmean(numbers), whole, abs_tol=1e-6)
        return [(number, 1) for number in numbers] if is_mean else None

    def is_share(self, name: str) -> bool:
        inside = all(0 <= value <= 1 for value, _ in self.values(name) or ())
        return name != _BITS and inside and self.higher_is_better.get(name.partition(",")[0]) is not False

    def main_metric(self, key: str, wanted: str | None, preferred: Sequence[str]) -> str | None:
        names = [name for name in self.figures if not _is_error(name)]
        if not wanted:
            ranked = [name for name in (*preferred, *names) if name in names]
            return next((name for name in ranked if self.values(name)), next(iter(ranked), None))
        found = [name for name in names if _short(wanted) in (name, name.partition(",")[0])]
        if not found:
            task = self.records[0].id.rpartition("/")[0]
            raise KilnError(f'{key}.metric: {task} has no "{wanted}". {nearest(wanted, names)}')
        return found[0]


def _record(item: TaskItem, responses: Answered) -> ScoredItem:
    record, first = ScoredItem.of(item, "", correct=False), responses[0][1][0]
    record.metrics, record.groups = {}, item.groups
    logprobs = [value for _, samples in responses for value in samples[0].logprobs]
    if first.text is not None:
        record.prediction = first.text
        record.describe(first)
    elif 0 < len(item.choices) <= len(logprobs):
        record.prediction = item.choices[int(np.argmax(logprobs[: len(item.choices)]))]
    elif first.texts:
        record.prediction = first.texts[0]
    record.logprobs = logprobs or None
    return record


def _subtasks(results: dict[str, Any], items: Sequence[TaskItem], responses: list[Answered]) -> dict[str, _Subtask]:
    records = {item.id: _record(item, own) for item, own in zip(items, responses, strict=True)}
    subtasks = {}
    for name, samples in results["samples"].items():
        filtered: defaultdict[str, dict[str, object]] = defaultdict(dict)
        for sample in samples:
            record = records[f"{name}/{sample['doc_id']}"]
            values = {_short(f"{metric},{sample['filter']}"): sample[metric] for metric in sample["metrics"]}
            record.metrics = (record.metrics or {}) | json.loads(json.dumps(values, default=_plain))
            filtered[record.id][sample["filter"]] = sample["filtered_resps"][0]
        own = [records[each] for each in filtered]
        figures, directions = _figures(results["results"][name]), results["higher_is_better"].get(name, {})
        subtasks[name] = _Subtask(figures, own, list(filtered.values()), directions)
    return subtasks


def summarize_lm_eval(
    key: str,
    name: str,
    wanted: str | None,
    results: dict[str, Any],
    items: Sequence[TaskItem],
    responses: list[Answered],
) -> Summary:
    """Summarise lm-eval's results for the task or group `name`. `wanted` is the user's main metric, if set."""
    subtasks, overall = _subtasks(results, items, responses), _figures(results["results"].get(name, {}))
    mains = {task: part.main_metric(key, wanted, list(overall)) for task, part in subtasks.items()}
    headline = _paired_headline(subtasks, mains, overall) or _unpaired_headline(
        key, subtasks, mains, overall, len(items)
    )
    metrics: dict[str, object] = dict(overall)
    if list(subtasks) != [name]:
        parts = {task: _figures(values) for task, values in results["results"].items() if task != name}
        metrics["subtasks"] = {one_line(task): figures for task, figures in parts.items() if figures}
    others = {each: value for each, value in overall.items() if value is not None and not _is_error(each)}
    others.pop(headline.metric, None)
    return Summary([record for part in subtasks.values() for record in part.records], headline, metrics, others)


def _paired_headline(
    subtasks: dict[str, _Subtask], mains: dict[str, str | None], overall: dict[str, float | None]
) -> Headline | None:
    """Give each record its value, and return their mean. Return None unless the main metrics are like means."""
    chosen = {task: name for task, name in mains.items() if name and subtasks[task].values(name)}
    names, is_share = set(chosen.values()), all(subtasks[task].is_share(name) for task, name in chosen.items())
    if len(chosen) < len(subtasks) or not (is_share or len(names) == 1):
        return None
    for task, name in chosen.items():
        part = subtasks[task]
        for record, filtered, (value, weight) in zip(part.records, part.filtered, part.values(name) or (), strict=True):
            record.correct, record.weight = is_share and value == 1, weight
            record.value = None if is_share and value in (0, 1) else value
            if isinstance(found := filtered.get(name.partition(",")[2]), str):
                record.extracted = found
    metric = names.pop() if len(names) == 1 else "accuracy"
    records = [record for part in subtasks.values() for record in part.records]
    mean, theirs = mean_of([record.outcome() for record in records]), overall.get(metric)
    if metric != _BITS and theirs is not None and not math.isclose(mean.accuracy, theirs, abs_tol=1e-6):
        sizes = Counter(record.id.rpartition("/")[0] for record in records)  # the group weighs its subtasks alike
        for record in records:
            record.weight = 1 / sizes[record.id.rpartition("/")[0]]
        mean = mean_of([record.outcome() for record in records])
    error = overall.get(_error_of(metric))
    return Headline(
        metric=metric, value=mean.accuracy, stderr=mean.stderr if error is None else error, n=mean.n, is_share=is_share
    )


def _unpaired_headline(
    key: str, subtasks: dict[str, _Subtask], mains: dict[str, str | None], overall: dict[str, float | None], n: int
) -> Headline:
    """Return lm-eval's figure for the whole task or, where it gives none, for the first subtask."""
    for task, name in mains.items():
        figures, label = (overall, name) if name in overall else (subtasks[task].figures, f"{name} of {task}")
        if name and (value := figures[name]) is not None:
            error = figures.get(_error_of(name))
            return Headline(metric=str(label), value=value, stderr=error, n=n, is_share=False, pairs=False)
    raise KilnError(f"{key}: lm-eval gives no finite number for its main metric. Name another in {key}.metric.")
