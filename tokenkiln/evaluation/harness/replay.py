"""Hands stored predictions to lm-eval, which filters and scores them."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from tokenkiln.artifacts.predictions import Prediction
from tokenkiln.artifacts.site import Site
from tokenkiln.artifacts.tasks import Ask, TaskItem
from tokenkiln.config.plans import HarnessPlan, Job
from tokenkiln.evaluation.harness.jobs import REQUEST_TYPES
from tokenkiln.evaluation.harness.tasks import loaded_tasks
from tokenkiln.util.errors import KilnError

_BOOTSTRAP_ROUNDS = 1000  # for the errors of metrics that are no means. lm-eval's 100,000 would take minutes
Answered = list[tuple[Ask, list[Prediction]]]  # an item's requests, each with its samples


def answered(items: Sequence[TaskItem], jobs: list[Job], predictions: list[Prediction], chat: bool) -> list[Answered]:
    asks = [item.chat_asks if chat else item.asks for item in items]
    if sum(jobs[ask.job].samples for own in asks for ask in own) != len(predictions):
        raise KilnError("the predictions were made for other requests. Run `dvc repro`.")
    left = iter(predictions)
    return [[(ask, list(islice(left, jobs[ask.job].samples))) for ask in own] for own in asks]


def _texts(ask: Ask) -> Iterator[tuple[str, ...]]:
    for ending in ask.continuations:
        yield from [(ask.context, ending)] * ask.repeats
    if not ask.continuations:
        yield from [(ask.context,)] * ask.repeats


def _responses(ask: Ask, job: Job, samples: list[Prediction]) -> Iterator[object]:
    first = samples[0]
    if job.kind == "generate":
        yield from (samples[number % len(samples)].text or "" for number in range(ask.repeats))
    else:
        for response in first.logprobs if job.kind == "rolling" else zip(first.logprobs, first.greedy, strict=True):
            yield from [response] * ask.repeats


class _Replay:
    """Stands where lm-eval expects a model. It answers a request only if that is the one that was stored."""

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


def replay(
    plan: HarnessPlan, site: Site, items: Sequence[TaskItem], jobs: list[Job], responses: list[Answered]
) -> tuple[dict[str, Any], list[str]]:
    """What `lm_eval.evaluate` returns, and what it warned of while scoring."""
    model = _Replay(plan.key, items, jobs, responses)
    with loaded_tasks(plan, site) as loaded:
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
