"""Plan a task of lm-eval's: find what its name stands for, refuse what no engine can do, and pin its inputs.

Only task files are read. No task's code runs, and no data is fetched.
"""

import glob
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from tokenkiln.core.errors import KilnError, nearest
from tokenkiln.core.files import digest, file_sha256, read_cached_json, user_cache, write_atomic
from tokenkiln.core.pins import Pinned, Pins
from tokenkiln.core.settings import Options, Origin
from tokenkiln.core.terminal import say
from tokenkiln.evaluation.config import LmEvalPlan, TaskConfig
from tokenkiln.evaluation.lm_eval.requests import generation_job

NOT_INSTALLED = 'lm-eval is not installed. Run `pip install "tokenkiln[lm-eval]"`.'
_KEPT = (
    *("task", "group", "class", "custom_dataset", "dataset_path", "dataset_kwargs", "output_type"),
    *("generation_kwargs", "gen_prefix", "unsafe_code", "metric_list", "doc_to_image", "doc_to_audio"),
    "process_results",
)
_MOST_NESTED = 20

_LOADERS = ("json", "csv", "parquet", "arrow", "text", "pandas", "xml")  # what `datasets` takes in place of a name


class _Entry(msgspec.Struct):
    folder: str | None  # below lm-eval's own tasks/. None for a user's file, and for a tag
    settings: str  # the task's or the group's settings, as JSON
    tagged: list[str]


@dataclass(frozen=True)
class LeafTask:
    """One task, with the settings that its groups lay over it."""

    name: str
    settings: Options


def runs_code(key: str, name: str) -> KilnError:
    """Make the error for a task that runs untrusted code without `allow_code`."""
    return KilnError(
        f"{key}: {name} runs code that the model writes or that comes from the Hub, with your rights and no sandbox. "
        f"To allow that, set {key}.allow_code: true."
    )


def own_tasks() -> Path:
    """Return the folder of the task files that come with lm-eval."""
    spec = find_spec("lm_eval")
    if not (spec and spec.origin):
        raise KilnError(NOT_INSTALLED)
    return Path(spec.origin).parent / "tasks"


def _index(folder: Path, is_own: bool) -> dict[str, _Entry]:
    from lm_eval.tasks import TaskManager

    entries = {}
    for name, found in TaskManager(include_path=str(folder), include_defaults=False).task_index.items():
        settings = {key: value for key, value in (found.cfg or {}).items() if key in _KEPT or not is_own}
        # lm-eval spells a !function with its folder, which differs between machines.
        text = json.dumps(settings, default=str).replace(json.dumps(str(folder.resolve()))[1:-1], "")
        top = found.yaml_path.relative_to(folder).parts[0] if is_own and found.yaml_path else None
        entries[str(name)] = _Entry(top, text, [] if found.cfg else sorted(found.tags))
    return entries


def _refuse_broken_files(key: str, folder: Path) -> None:
    """Raise an error for an unreadable task file, which lm-eval would skip in favour of its own task."""
    import yaml
    from lm_eval.tasks._yaml_loader import load_yaml

    for file in sorted(folder.rglob("*.yaml")):
        try:
            load_yaml(file, resolve_func=False)
        except (OSError, ValueError, yaml.YAMLError) as error:
            raise KilnError(f"{key}.lm_eval_path: {file} cannot be read: {error}") from None


class Catalogue:
    """The names of lm-eval's tasks, groups and tags, and of those in the user's `folder`, which go first."""

    def __init__(self, key: str, version: str, folder: Path | None) -> None:
        self._key, self._version, self._folder = key, version, folder
        self._users: dict[str, _Entry] = {}
        if folder:
            _refuse_broken_files(key, folder)
            self._users = _index(folder, is_own=False)
        self.folders: set[str] = set()  # the folders in the lm-eval package that `leaves` has read
        self.tags: dict[str, list[str]] = {}  # the tags that `leaves` has met, each with its tasks

    @property
    def users_settings(self) -> str:
        """Return a hash of the settings in the user's task files, with all that they include."""
        return digest({name: entry.settings for name, entry in self._users.items()})

    @cached_property
    def _own(self) -> dict[str, _Entry]:
        """Return lm-eval's own names. Reading its 14,000 files is slow, so the result is kept in the user's cache."""
        folder = own_tasks()
        file = user_cache("lm_eval") / digest([self._version, str(folder), file_sha256(Path(__file__))])
        if (entries := read_cached_json(file, dict[str, _Entry])) is None:
            say(f"configure: listing the tasks of lm-eval {self._version}, which is done once")
            entries = _index(folder, is_own=True)
            write_atomic(file, msgspec.json.encode(entries))
        return entries

    def _find(self, name: str) -> _Entry | None:
        return self._users.get(name) or self._own.get(name)

    def leaves(self, name: str) -> list[LeafTask]:
        """Return the single tasks that a task, group or tag stands for."""
        if not self._find(name):
            hint = nearest(name, [*self._users, *self._own])
            if not hint.startswith("Did you mean"):
                hint = "`lm-eval ls tasks` lists its own. Yours need lm_eval_path, and files that end in .yaml."
            raise KilnError(f'{self._key}.lm_eval: lm-eval has no task, group or tag "{name}". {hint}')
        return list(self._walk(name, {}, 0))

    def _walk(self, name: str, above: Options, depth: int) -> Iterator[LeafTask]:
        if depth > _MOST_NESTED:
            raise KilnError(f"{self._key}.lm_eval: the group {name} holds itself.")
        if not (entry := self._find(name)):  # a group defines it in place
            if not above.keys() & {"dataset_path", "custom_dataset", "class"}:
                raise KilnError(f'{self._key}.lm_eval: a group lists "{name}", and lm-eval has no such task.')
            yield LeafTask(name, above)
            return
        if entry.folder:
            self.folders.add(entry.folder)
        settings = json.loads(entry.settings)
        if entry.tagged:
            self.tags[name] = entry.tagged
            for member in entry.tagged:
                yield from self._walk(member, above, depth + 1)
        elif "group" in settings and "class" not in settings:
            yield from self._members(settings, above, depth)
        else:
            yield LeafTask(name, settings | above)

    def _members(self, group: Options, above: Options, depth: int) -> Iterator[LeafTask]:
        for member in group["task"] if isinstance(group.get("task"), list) else ():
            given = member if isinstance(member, dict) else {"task": member}
            shared = _laid_over(group) | above
            if "group" in given and not self._find(str(given["group"])):
                yield from self._members(given, shared, depth + 1)
            else:
                name = str(given.get("group") or given.get("task"))
                yield from self._walk(name, shared | _laid_over(given), depth + 1)


def _laid_over(settings: dict[str, Any]) -> Options:
    return {key: value for key, value in settings.items() if key not in ("group", "task")}


def plan_lm_eval(key: str, task: TaskConfig, root: Path, pins: Pins) -> LmEvalPlan:
    """Check a task of lm-eval's, and pin lm-eval's version, the user's task files and the data."""
    try:
        pinned = pins.version_of(f"{key}.lm_eval", "lm-eval", version("lm_eval"))
    except PackageNotFoundError:
        raise KilnError(f"{key}.lm_eval: {NOT_INSTALLED}") from None
    own, folder = None, None
    if task.lm_eval_path:
        own = pins.pin(f"{key}.lm_eval_path", Origin(path=task.lm_eval_path), "dataset", _files, "lm-eval")
        folder = Path(pins.locations[own.key])
        if not folder.is_dir() or (root / task.lm_eval_path).is_file():
            raise KilnError(
                f'{key}.lm_eval_path: "{task.lm_eval_path}" must be a folder of task files, on this machine.'
            )
    catalogue, generation = Catalogue(key, pinned, folder), _generation(task)
    leaves = catalogue.leaves(str(task.lm_eval))
    for leaf in leaves:
        _check(key, leaf, task.allow_code, generation)
        _check_metric(key, leaf, task.metric)
    origins = dict.fromkeys(origin for leaf in leaves for origin in _data_of(leaf, root))
    kinds = {leaf.settings.get("output_type", "generate_until") for leaf in leaves if "class" not in leaf.settings}
    if generation and kinds and "generate_until" not in kinds:
        raise KilnError(
            f"{key}: {task.lm_eval} generates nothing, so max_new_tokens, stop and temperature do not apply."
        )
    return LmEvalPlan(
        key=key,
        name=str(task.lm_eval),
        version=pinned,
        folders=sorted(catalogue.folders),
        tags=catalogue.tags,
        own_folder=own,
        own_settings=catalogue.users_settings,
        data=[_pin_data(key, number, origin, pins) for number, origin in enumerate(origins, 1)],
        allow_code=task.allow_code,
        fewshot=task.fewshot,
        seed=task.seed,
        limit=task.limit,
        subset=task.subset,
        system=task.system,
        generation=generation,
        needs_likelihoods=bool(kinds - {"generate_until"}),
        starts_answers=any(leaf.settings.get("gen_prefix") for leaf in leaves),
    )


def _generation(task: TaskConfig) -> Options:
    given: Options = {"max_gen_toks": task.max_new_tokens, "until": task.stop}
    given = {name: value for name, value in given.items() if value}
    if task.temperature is not None:
        given |= {"temperature": task.temperature, "do_sample": task.temperature > 0}
        given |= {"top_p": task.top_p, "top_k": task.top_k}
    return given


def _check(key: str, leaf: LeafTask, allow_code: bool, generation: Options) -> None:
    settings = leaf.settings
    from_hub = any(
        isinstance(metric, dict) and metric.get("hf_evaluate") for metric in settings.get("metric_list") or ()
    )
    if not allow_code and (settings.get("unsafe_code", False) is not False or from_hub):
        raise runs_code(key, leaf.name)
    if settings.get("doc_to_image") or settings.get("doc_to_audio"):
        raise KilnError(f"{key}: {leaf.name} has pictures or sound, and tokenkiln's engines take only text.")
    if settings.get("output_type", "generate_until") == "generate_until":
        generation_job(f"{key}: {leaf.name}", (settings.get("generation_kwargs") or {}) | generation)


def _check_metric(key: str, leaf: LeafTask, wanted: str | None) -> None:
    """Raise an error now for a mistyped `metric`, if the task's file lists its metrics by name."""
    listed = [entry.get("metric") for entry in leaf.settings.get("metric_list") or () if isinstance(entry, dict)]
    if not (wanted and listed) or "process_results" in leaf.settings or "class" in leaf.settings:
        return
    names = [str(name).rpartition(".")[2] for name in listed]  # a function is known by its own name
    if (metric := wanted.partition(",")[0]) not in names:
        raise KilnError(f'{key}.metric: {leaf.name} has no "{metric}". {nearest(metric, names)}')


def _data_of(leaf: LeafTask, root: Path) -> Iterator[Origin]:
    path, options = leaf.settings.get("dataset_path"), leaf.settings.get("dataset_kwargs") or {}
    if not isinstance(path, str) or not path:
        return
    if path in _LOADERS:
        within = options.get("data_dir") or ""
        for name in list(_names(options.get("data_files"))) or [""]:
            if "://" not in name and (within or name):
                yield Origin(path=os.path.join(within, name))
    elif (root / path).exists() or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", path):
        yield Origin(path=path)
    elif "custom_dataset" not in leaf.settings or "/" in path:
        yield Origin(repo=path, revision=options.get("revision"))


def _names(files: object) -> Iterator[str]:
    if isinstance(files, str):
        yield files
    elif isinstance(files, dict | list):
        for each in files.values() if isinstance(files, dict) else files:
            yield from _names(each)


def _pin_data(key: str, number: int, origin: Origin, pins: Pins) -> Pinned:
    return pins.pin(f"{key}.lm_eval (data {number})", origin, "dataset", _files, "lm-eval")


def _files(path: Path) -> tuple[Path, list[Path]]:
    """List the files of a path that is a file, a folder or a glob, for `Pins.pin`."""
    if path.is_file():
        return path.parent, [path]
    folder = next(each for each in (path, *path.parents) if not glob.has_magic(str(each)))
    pattern = str(path.relative_to(folder)) if folder != path else "**"
    names = glob.glob(pattern, root_dir=folder, recursive=True)
    return folder, sorted(folder / name for name in names if "__pycache__" not in name and (folder / name).is_file())
