"""Loads lm-eval's tasks as `simple_evaluate` would, from the pinned data, with its output and errors in our form."""

import io
import logging
import os
import random
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager, nullcontext, redirect_stderr, redirect_stdout, suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import HarnessPlan
from tokenkiln.config.schema import Options
from tokenkiln.evaluation.harness.catalogue import own_tasks, runs_code
from tokenkiln.evaluation.prepared import choose_subset
from tokenkiln.util.errors import KilnError
from tokenkiln.util.hub import hub_errors
from tokenkiln.util.text import one_line

_PYTHON_SEED, _NUMPY_SEED = 0, 1234  # lm-eval's. Some tasks shuffle their choices with these
_MOST_SAID = 300  # characters of one of its messages

Commits = dict[Any, str | None]  # a Hub data set → its pinned commit


@dataclass
class Loaded:
    """`tasks` and `groups` are lm-eval's objects, by name."""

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
def loaded_tasks(plan: HarnessPlan, site: Site) -> Iterator[Loaded]:
    """Use them only inside, since their code goes on running as requests are built and scored."""
    folders = [own_tasks() / name for name in sorted(plan.folders, reverse=True)]  # of two names, the later counts
    if plan.own_folder:
        folders.append(site.locate(plan.own_folder))
    loaded = Loaded()
    with _surroundings(plan, site, loaded.logged):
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


def _load(plan: HarnessPlan, folders: list[Path], loaded: Loaded) -> None:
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
def _surroundings(plan: HarnessPlan, site: Site, logged: list[str]) -> Iterator[None]:
    """Set the folder and the environment that lm-eval's tasks expect, and catch what they print and log."""
    import datasets
    from lm_eval import utils

    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    # lm-eval compiles a template anew for every document, which would be nearly all of a stage's time.
    with suppress(AttributeError):
        utils.env.from_string = lru_cache(partial(type(utils.env).from_string, utils.env))
    variables = {"DISABLE_MULTIPROC": "1", "HF_ALLOW_CODE_EVAL": str(int(plan.allow_code))}
    logger, listener, before = logging.getLogger("lm_eval"), _Listener(logged), dict(os.environ)
    usual_logging = logger.handlers, logger.propagate
    os.environ.update(variables)
    logger.handlers, logger.propagate = [listener], False
    try:
        with chdir(_base_of_paths(plan, site)), redirect_stdout(io.StringIO()):
            yield
    finally:
        logger.handlers, logger.propagate = usual_logging
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _base_of_paths(plan: HarnessPlan, site: Site) -> Path:
    """The workspace. A queued experiment runs in a copy of it, which lacks the files that git does not track."""
    folders = [site.locate(pinned) for pinned in plan.data if pinned.files]
    is_whole = all(folder.is_relative_to(site.root.absolute()) for folder in folders)
    return site.root if is_whole else Path(os.environ.get("DVC_ROOT", site.root))
