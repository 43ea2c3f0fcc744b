"""lm-eval's documents as items, each with the requests that lm-eval builds for it."""

import re
from collections import defaultdict
from typing import Any

from tokenkiln.artifacts.site import Site
from tokenkiln.artifacts.tasks import Ask, Objects, TaskItem, TaskManifest
from tokenkiln.config.plans import HarnessPlan, Job
from tokenkiln.evaluation.harness.jobs import generation_job
from tokenkiln.evaluation.harness.tasks import Loaded, loaded_tasks
from tokenkiln.evaluation.prepared import PreparedTask
from tokenkiln.util.errors import KilnError

_MARK = "\0conversation\0"
_WARNINGS_KEPT = 5
_NO_NEWS = re.compile(
    "Custom kwargs can be passed|is defined, but .* using default|overrides existing task|Duplicate task"
)


def from_harness(plan: HarnessPlan, site: Site, chat: bool) -> PreparedTask:
    items, questions, answers = [], [], []
    jobs: list[Job] = []
    with loaded_tasks(plan, site) as loaded:
        for name, task in loaded.tasks.items():
            described = [_described(task, document) for document in task.eval_docs]
            questions += [[question] for question, _, _ in described]
            answers += [gold for _, gold, _ in described]
            asks = _Builder(plan, loaded, name, jobs).build(as_chat=False)
            chat_asks = _Builder(plan, loaded, name, jobs).build(as_chat=True) if chat else {}
            for number, own in asks.items():
                index = loaded.subset[name][number] if loaded.subset else number
                question, gold, choices = described[index]
                item = TaskItem(
                    id=f"{name}/{index}",
                    description="",
                    prompt="" if jobs[own[0].job].kind == "rolling" else question,
                    groups={"family": name} if len(loaded.tasks) > 1 else {},
                    choices=choices,
                    answers=gold,
                    asks=own,
                    chat_asks=chat_asks.get(number, []),
                )
                items.append(item)
    logged = [f"lm-eval: {text.rstrip('.')}" for text in dict.fromkeys(loaded.logged) if not _NO_NEWS.search(text)]
    manifest = TaskManifest(
        rows=len(questions), items=len(items), warnings=logged[:_WARNINGS_KEPT], lm_eval=plan.version, jobs=jobs
    )
    return PreparedTask(items, questions, answers, manifest)


def _described(task: Any, document: dict[str, Any]) -> tuple[str, list[str], list[str]]:
    """Its question, gold answers and choices, for decontamination and for people. lm-eval scores without these."""
    question, target = task.doc_to_text(document), task.doc_to_target(document)
    if task.OUTPUT_TYPE == "loglikelihood_rolling":
        return str(target), [""], []
    choices = [str(each) for each in task.doc_to_choice(document)] if task.get_config("doc_to_choice") else []
    if isinstance(question, int) and choices:  # the choices are contexts, as in WinoGrande
        question, target = f"{choices[question]} {target}", question
    gold = [
        choices[each] if isinstance(each, int) and 0 <= each < len(choices) else str(each)
        for each in (target if isinstance(target, list) else [target])
    ]
    return str(question), gold or [""], choices


class _Builder:
    """Has lm-eval build one task's requests. No model is known yet, so a mark stands for each rendered conversation."""

    def __init__(self, plan: HarnessPlan, loaded: Loaded, name: str, jobs: list[Job]) -> None:
        """A job that `jobs` does not have yet is added to it."""
        self._plan, self._task, self._jobs = plan, loaded.tasks[name], jobs
        self._key, self._subset = f"{plan.key}: {name}", loaded.subset and loaded.subset[name]
        self._conversations: list[Objects] = []

    def build(self, as_chat: bool) -> dict[int, list[Ask]]:
        self._task.set_fewshot_seed(seed=self._plan.seed)
        self._task.build_all_requests(
            limit=self._plan.limit,
            samples=self._subset,
            system_instruction=self._plan.system,
            apply_chat_template=as_chat,
            fewshot_as_multiturn=True,
            chat_template=self._mark if as_chat else None,
        )
        asks: defaultdict[int, list[Ask]] = defaultdict(list)
        for request in self._task.instances:
            ask, earlier = self._ask(request), asks[request.doc_id]
            if ask.continuations and earlier and _same_prompt(earlier[-1], ask):
                earlier[-1].continuations += ask.continuations
            else:
                earlier.append(ask)
        return asks

    def _mark(self, messages: Objects, add_generation_prompt: bool = True) -> str:
        self._conversations.append(messages)
        return f"{_MARK}{len(self._conversations) - 1}{_MARK}"

    def _ask(self, request: Any) -> Ask:
        context, *rest = request.args
        if not isinstance(context, str) or len(rest) > 1:
            raise KilnError(f"{self._key}: its requests hold more than text, and tokenkiln's engines take only text.")
        if request.request_type == "generate_until":
            job, continuations = generation_job(self._key, rest[0], request.repeats), []
        else:
            job, continuations = Job("likelihood" if rest else "rolling"), rest
        if not all(isinstance(text, str) for text in continuations):
            raise KilnError(f"{self._key}: the target of document {request.doc_id} is not text.")
        if job not in self._jobs:
            self._jobs.append(job)
        ask = Ask(job=self._jobs.index(job), context=context, continuations=continuations, repeats=request.repeats)
        if _MARK in context:
            before, number, ask.context = context.split(_MARK, 2)
            if before or _MARK in ask.context:
                raise KilnError(f"{self._key}: it puts text before the chat template's. Use mode: raw.")
            ask.messages = self._conversations[int(number)]
        return ask


def _same_prompt(first: Ask, second: Ask) -> bool:
    return (first.job, first.context, first.messages) == (second.job, second.context, second.messages)
