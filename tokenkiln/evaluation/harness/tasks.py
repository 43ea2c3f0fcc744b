"""Loads lm-eval's tasks as `simple_evaluate` would, from the pinned data, with its output and errors in our form."""

import io
import logging
import os
import random
import sys
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager, redirect_stdout
from dataclasses import dataclass, field
from functools import lru_cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import HarnessPlan
from tokenkiln.evaluation.harness.catalogue import own_tasks, runs_code
from tokenkiln.evaluation.prepared import choose_subset
from tokenkiln.util.errors import KilnError
from tokenkiln.util.hub import hub_errors
from tokenkiln.util.text import one_line

_PYTHON_SEED, _NUMPY_SEED = 0, 1234  # lm-eval's. Some tasks shuffle their choices with these
_MOST_SAID = 300  # characters of one of its messages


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
    found = manager.load([plan.name])
    loaded.tasks, loaded.groups = found["tasks"], found["groups"]
    for name, task in loaded.tasks.items():
        if getattr(task, "UNSAFE_CODE", False) and not plan.allow_code:
            raise runs_code(plan.key, name)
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


@contextmanager
def _surroundings(plan: HarnessPlan, site: Site, logged: list[str]) -> Iterator[None]:
    import datasets
    from lm_eval import utils
    from lm_eval.api import task

    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    commits = {pinned.repo: pinned.commit for pinned in plan.data if pinned.repo}
    environment = {"DISABLE_MULTIPROC": "1", "HF_ALLOW_CODE_EVAL": str(int(plan.allow_code))}
    logger = logging.getLogger("lm_eval")
    with ExitStack() as stack:
        for manager in (
            chdir(_base_of_paths(plan, site)),
            redirect_stdout(io.StringIO()),
            mock.patch.dict(os.environ, environment),
            mock.patch.object(
                datasets, "load_dataset", partial(_load_pinned, datasets.load_dataset, plan.key, commits, logged)
            ),
            # It compiles a template anew for every document, which would be nearly all of a stage's time.
            mock.patch.object(utils.env, "from_string", lru_cache(utils.env.from_string)),
            mock.patch.object(task, "tqdm", lambda items, **_: items),
            mock.patch.multiple(logger, handlers=[_Listener(logged)], propagate=False),
        ):
            stack.enter_context(manager)
        yield


def _base_of_paths(plan: HarnessPlan, site: Site) -> Path:
    """The workspace. A queued experiment runs in a copy of it, which lacks the files that git does not track."""
    folders = [site.locate(pinned) for pinned in plan.data if pinned.files]
    is_whole = all(folder.is_relative_to(site.root.absolute()) for folder in folders)
    return site.root if is_whole else Path(os.environ.get("DVC_ROOT", site.root))


def _load_pinned(
    load: Any, key: str, commits: dict[str, str | None], logged: list[str], path: str, *args: Any, **options: Any
) -> Any:
    if path not in commits:
        is_remote = "://" in str(options.get("data_files")) or ("/" in path and not os.path.exists(path))
        if is_remote:
            logged.append(f"its data from {options.get('data_files') or path} cannot be pinned, and may change")
        return load(path, *args, **options)
    with hub_errors(key, path):
        return load(path, *args, **options | {"revision": commits[path]})
