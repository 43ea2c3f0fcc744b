"""Load lm-eval's tasks from the pinned data, and turn their documents and requests into items."""

import io
import logging
import os
import random
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import chdir, contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import KilnError
from tokenkiln.core.hub import hub_errors
from tokenkiln.core.settings import Options
from tokenkiln.core.terminal import one_line
from tokenkiln.evaluation.config import LmEvalPlan
from tokenkiln.evaluation.lm_eval.planning import own_tasks, runs_code
from tokenkiln.evaluation.lm_eval.requests import generation_job
from tokenkiln.evaluation.lm_eval.templates import limit_patterns, own_templates
from tokenkiln.evaluation.records import (
    Job,
    LmEvalRequest,
    Objects,
    PreparedTask,
    TaskItem,
    TaskManifest,
    choose_subset,
)

_PYTHON_SEED, _NUMPY_SEED = 0, 1234  # lm-eval's. Some tasks shuffle their choices with these
_MOST_SAID = 300  # characters of one of its messages

Commits = dict[Any, str | None]  # a Hub data set → its pinned commit

_MARK = "\0conversation\0"
_WARNINGS_KEPT = 5
_NO_NEWS = re.compile(
    "Custom kwargs can be passed|is defined, but .* using default|overrides existing task|Duplicate task"
)


@dataclass
class LoadedTasks:
    """lm-eval's own task and group objects by name, and what it logged about them."""

    tasks: dict[str, Any] = field(default_factory=dict)
    groups: dict[str, Any] = field(default_factory=dict)
    subset: dict[str, list[int]] | None = None  # the chosen documents of each task
    logged: list[str] = field(default_factory=list)  # lm-eval's warnings


class _Listener(logging.Handler):
    def __init__(self, logged: list[str]) -> None:
        super().__init__(logging.WARNING)
        self._logged = logged

    def emit(self, record: logging.LogRecord) -> None:
        self._logged.append(one_line(" ".join(record.getMessage().split())[:_MOST_SAID]))


@contextmanager
def loaded_tasks(plan: LmEvalPlan, ctx: RunContext) -> Iterator[LoadedTasks]:
    """Load the plan's tasks as `simple_evaluate` would. Use them only in the block, which explains their errors."""
    folders = [own_tasks() / name for name in sorted(plan.folders, reverse=True)]  # of two names, the later counts
    if plan.own_folder:
        folders.append(ctx.locate(plan.own_folder))
    loaded = LoadedTasks()
    with _surroundings(plan, ctx, loaded.logged):
        try:
            _load(plan, folders, loaded)
            with redirect_stderr(io.StringIO()):  # lm-eval's progress bars
                yield loaded
        except KilnError:
            raise
        except Exception as error:  # the task's own code and templates
            if isinstance(error, OSError) and error.errno and not isinstance(error, FileNotFoundError):
                raise
            advice = " Install what it names." if isinstance(error, ImportError) else ""
            if "Sample larger than population" in str(error):
                advice = f" It has too few examples to draw from: lower {plan.key}.fewshot."
            cause = f"{type(error).__name__}: {one_line(str(error))[:_MOST_SAID]}".rstrip(".")
            raise KilnError(f"{plan.key}: lm-eval's task {plan.name} failed with {cause}.{advice}") from error


def _load(plan: LmEvalPlan, folders: list[Path], loaded: LoadedTasks) -> None:
    from lm_eval.tasks import TaskManager

    random.seed(_PYTHON_SEED)
    np.random.seed(_NUMPY_SEED)
    # Only the folders that it needs, since listing all of lm-eval's takes many seconds.
    manager = TaskManager(include_path=[str(folder) for folder in folders], include_defaults=False)
    for tag, members in plan.tags.items():  # of folders given one by one, a tag would keep only the last one's tasks
        manager.task_index[tag].tags = set(members)
    commits = {pinned.repo: pinned.commit for pinned in plan.data if pinned.repo}
    _pin_data(manager.task_index, {"task": plan.name}, {}, commits)
    with hub_errors(plan.key, ", ".join(commits)) if commits else nullcontext():
        found = manager.load([plan.name])
    loaded.tasks, loaded.groups = found["tasks"], found["groups"]
    for name, task in loaded.tasks.items():
        if getattr(task, "UNSAFE_CODE", False) and not plan.allow_code:
            raise runs_code(plan.key, name)
        if unpinned := _unpinned_data(task, commits):
            loaded.logged.append(f"its data from {unpinned} cannot be pinned, and may change")
        if task.get_config("output_type") == "generate_until" and plan.generation:
            task.set_config(key="generation_kwargs", value=plan.generation, update=True)
        own = task.get_config("num_fewshot")
        if own == 0 and plan.fewshot:
            loaded.logged.append("fewshot is ignored for a task whose file sets num_fewshot: 0")
        task.set_config(key="num_fewshot", value=(own or 0) if plan.fewshot is None or own == 0 else plan.fewshot)
        task.set_fewshot_seed(seed=plan.seed)
        if plan.own_folder:
            limit_patterns(plan.key, task)
    if plan.subset:
        documents = [(name, i) for name, task in loaded.tasks.items() for i in range(len(task.eval_docs))]
        loaded.subset = {name: [] for name in loaded.tasks}
        for chosen in choose_subset(plan.key, [name for name, _ in documents], plan.subset, plan.seed):
            name, index = documents[chosen]
            loaded.subset[name].append(index)


def _pin_data(index: dict[str, Any], member: Options, above: Options, commits: Commits) -> None:
    """Add the pinned revision to the `dataset_kwargs` of every task that a member of a group stands for.

    As in lm-eval, a member's own settings count before those of the groups `above` it, and those before its file's.
    """
    from lm_eval.tasks._yaml_loader import load_yaml

    entry = index.get(member.get("group") or member["task"])
    if entry and entry.yaml_path:
        entry.cfg, entry.yaml_path = load_yaml(entry.yaml_path, resolve_func=True), None
    own = entry.cfg if entry and entry.cfg else member
    settings = own | above | member
    data = {name: settings[name] for name in ("dataset_path", "dataset_kwargs") if name in settings}
    if entry and not entry.cfg:  # a tag
        for name in entry.tags:
            _pin_data(index, {"task": name}, data, commits)
    elif isinstance(own.get("task"), list):
        own["task"] = [each if isinstance(each, dict) else {"task": each} for each in own["task"]]
        for each in own["task"]:
            _pin_data(index, each, data, commits)
    elif (commit := commits.get(settings.get("dataset_path"))) and "custom_dataset" not in settings:
        own["dataset_kwargs"] = member["dataset_kwargs"] = (settings.get("dataset_kwargs") or {}) | {"revision": commit}


def _unpinned_data(task: Any, commits: Commits) -> object:
    """Return where a loaded task's data comes from, if that is a URL or the Hub without the pinned revision."""
    path, options = task.get_config("dataset_path"), task.get_config("dataset_kwargs") or {}
    if "://" in str(options.get("data_files")):
        return options["data_files"]
    if path in commits:
        return None if options.get("revision") == commits[path] else path
    return path if path and "/" in path and not os.path.exists(path) else None


@contextmanager
def _surroundings(plan: LmEvalPlan, ctx: RunContext, logged: list[str]) -> Iterator[None]:
    """Set the folder and the environment that lm-eval's tasks expect, and catch what they print and log."""
    import datasets
    from lm_eval import utils

    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    # lm-eval compiles a template anew for every document, which would be nearly all of a stage's time.
    with suppress(AttributeError):
        compile_template = partial(type(utils.env).from_string, utils.env)
        utils.env.from_string = lru_cache(own_templates(plan.key, utils.env) if plan.own_folder else compile_template)
    variables = {"DISABLE_MULTIPROC": "1", "HF_ALLOW_CODE_EVAL": str(int(plan.allow_code))}
    logger, listener, before = logging.getLogger("lm_eval"), _Listener(logged), dict(os.environ)
    usual_logging = logger.handlers, logger.propagate
    os.environ.update(variables)
    logger.handlers, logger.propagate = [listener], False
    try:
        with chdir(_base_of_paths(plan, ctx)), redirect_stdout(io.StringIO()):
            yield
    finally:
        logger.handlers, logger.propagate = usual_logging
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _base_of_paths(plan: LmEvalPlan, ctx: RunContext) -> Path:
    """Return the folder that a task's paths start from. A queued experiment's copy may lack untracked files."""
    folders = [ctx.locate(pinned) for pinned in plan.data if pinned.files]
    is_whole = all(folder.is_relative_to(ctx.root.absolute()) for folder in folders)
    return ctx.root if is_whole else Path(os.environ.get("DVC_ROOT", ctx.root))


def prepare_lm_eval_task(plan: LmEvalPlan, ctx: RunContext, chat: bool) -> PreparedTask:
    """Have lm-eval build a task's requests, and return them as items. With `chat`, add their chat form."""
    items, questions, answers = [], [], []
    jobs: list[Job] = []
    with loaded_tasks(plan, ctx) as loaded:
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
    """Return a document's question, gold answers and choices, for decontamination and for people to read."""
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
    """A builder of one task's requests. No model is known yet, so a mark stands for each rendered conversation."""

    def __init__(self, plan: LmEvalPlan, loaded: LoadedTasks, name: str, jobs: list[Job]) -> None:
        """Prepare to build the task `name`. Each new kind of job is appended to `jobs`."""
        self._plan, self._task, self._jobs = plan, loaded.tasks[name], jobs
        self._key, self._subset = f"{plan.key}: {name}", loaded.subset and loaded.subset[name]
        self._conversations: list[Objects] = []

    def build(self, as_chat: bool) -> dict[int, list[LmEvalRequest]]:
        self._task.set_fewshot_seed(seed=self._plan.seed)
        self._task.build_all_requests(
            limit=self._plan.limit,
            samples=self._subset,
            system_instruction=self._plan.system,
            apply_chat_template=as_chat,
            fewshot_as_multiturn=True,
            chat_template=self._mark if as_chat else None,
        )
        asks: defaultdict[int, list[LmEvalRequest]] = defaultdict(list)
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

    def _ask(self, request: Any) -> LmEvalRequest:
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
        ask = LmEvalRequest(
            job=self._jobs.index(job), context=context, continuations=continuations, repeats=request.repeats
        )
        if _MARK in context:
            before, number, ask.context = context.split(_MARK, 2)
            if before or _MARK in ask.context:
                raise KilnError(f"{self._key}: it puts text before the chat template's. Use mode: raw.")
            ask.messages = self._conversations[int(number)]
        return ask


def _same_prompt(first: LmEvalRequest, second: LmEvalRequest) -> bool:
    return (first.job, first.context, first.messages) == (second.job, second.context, second.messages)
