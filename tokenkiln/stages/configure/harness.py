"""Pins a task of lm-eval's: its version, the user's task files and the data. Refuses what no engine can serve."""

import glob
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from tokenkiln.config import schema
from tokenkiln.config.plans import HarnessPlan, Pinned
from tokenkiln.evaluation.harness.catalogue import NOT_INSTALLED, Catalogue, Leaf, runs_code
from tokenkiln.evaluation.harness.jobs import generation_job
from tokenkiln.stages.configure.pins import Pins
from tokenkiln.util.errors import KilnError, nearest

_LOADERS = ("json", "csv", "parquet", "arrow", "text", "pandas", "xml")  # what `datasets` takes in place of a name


@dataclass(frozen=True)
class PlannedHarness:
    plan: HarnessPlan
    needs_likelihoods: bool
    starts_answers: bool  # its prompts end inside the assistant's turn


def plan_harness(key: str, task: schema.Task, root: Path, pins: Pins) -> PlannedHarness:
    try:
        pinned = pins.version_of(f"{key}.lm_eval", "lm-eval", version("lm_eval"))
    except PackageNotFoundError:
        raise KilnError(f"{key}.lm_eval: {NOT_INSTALLED}") from None
    own, folder = None, None
    if task.lm_eval_path:
        own = pins.pin(f"{key}.lm_eval_path", schema.Origin(path=task.lm_eval_path), "dataset", _files, "lm-eval")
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
    plan = HarnessPlan(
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
    )
    kinds = {leaf.settings.get("output_type", "generate_until") for leaf in leaves if "class" not in leaf.settings}
    if generation and kinds and "generate_until" not in kinds:
        raise KilnError(
            f"{key}: {task.lm_eval} generates nothing, so max_new_tokens, stop and temperature do not apply."
        )
    return PlannedHarness(
        plan, bool(kinds - {"generate_until"}), any(leaf.settings.get("gen_prefix") for leaf in leaves)
    )


def _generation(task: schema.Task) -> schema.Options:
    given: schema.Options = {"max_gen_toks": task.max_new_tokens, "until": task.stop}
    given = {name: value for name, value in given.items() if value}
    if task.temperature is not None:
        given |= {"temperature": task.temperature, "do_sample": task.temperature > 0}
        given |= {"top_p": task.top_p, "top_k": task.top_k}
    return given


def _check(key: str, leaf: Leaf, allow_code: bool, generation: schema.Options) -> None:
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


def _check_metric(key: str, leaf: Leaf, wanted: str | None) -> None:
    """Where the task's file lists its metrics by name, a mistyped one need not wait for the predictions."""
    listed = [entry.get("metric") for entry in leaf.settings.get("metric_list") or () if isinstance(entry, dict)]
    if not (wanted and listed) or "process_results" in leaf.settings or "class" in leaf.settings:
        return
    names = [str(name).rpartition(".")[2] for name in listed]  # a function is known by its own name
    if (metric := wanted.partition(",")[0]) not in names:
        raise KilnError(f'{key}.metric: {leaf.name} has no "{metric}". {nearest(metric, names)}')


def _data_of(leaf: Leaf, root: Path) -> Iterator[schema.Origin]:
    path, options = leaf.settings.get("dataset_path"), leaf.settings.get("dataset_kwargs") or {}
    if not isinstance(path, str) or not path:
        return
    if path in _LOADERS:
        within = options.get("data_dir") or ""
        for name in list(_names(options.get("data_files"))) or [""]:
            if "://" not in name and (within or name):
                yield schema.Origin(path=os.path.join(within, name))
    elif (root / path).exists() or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", path):
        yield schema.Origin(path=path)
    elif "custom_dataset" not in leaf.settings or "/" in path:
        yield schema.Origin(repo=path, revision=options.get("revision"))


def _names(files: object) -> Iterator[str]:
    if isinstance(files, str):
        yield files
    elif isinstance(files, dict | list):
        for each in files.values() if isinstance(files, dict) else files:
            yield from _names(each)


def _pin_data(key: str, number: int, origin: schema.Origin, pins: Pins) -> Pinned:
    return pins.pin(f"{key}.lm_eval (data {number})", origin, "dataset", _files, "lm-eval")


def _files(path: Path) -> tuple[Path, list[Path]]:
    """Of a file, a folder or a pattern."""
    if path.is_file():
        return path.parent, [path]
    folder = next(each for each in (path, *path.parents) if not glob.has_magic(str(each)))
    pattern = str(path.relative_to(folder)) if folder != path else "**"
    names = glob.glob(pattern, root_dir=folder, recursive=True)
    return folder, sorted(folder / name for name in names if "__pycache__" not in name and (folder / name).is_file())
