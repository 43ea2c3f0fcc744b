"""`tokenkiln status`: what would re-run, and why. It changes nothing that DVC or git tracks."""

import contextlib
import dataclasses
import hashlib
import io
import json
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tokenkiln.artifacts.examples import Examples
from tokenkiln.artifacts.folder import MANIFEST, token_dtype
from tokenkiln.artifacts.site import Site
from tokenkiln.artifacts.teacher import TeacherLogits
from tokenkiln.config.plans import LogitsPlan
from tokenkiln.stages.configure.run import Resolved, resolve
from tokenkiln.stages.download import download
from tokenkiln.stages.format.run import format_source
from tokenkiln.stages.logits.run import finished_shards, side_folder
from tokenkiln.stages.logits.sharding import shards
from tokenkiln.stages.tokenizer import save_tokenizer
from tokenkiln.tokenization.tokenizer import Tokenizer
from tokenkiln.util.errors import KilnError
from tokenkiln.util.terminal import say, size


def show_status(root: Path) -> None:
    resolved = resolve(root)
    stale = dict(_stale_stages(root, resolved.plan_files()))
    if not stale:
        say("Everything is up to date.")
        return
    with tempfile.TemporaryDirectory(dir=resolved.site.work) as scratch:
        site = dataclasses.replace(resolved.site, scratch=Path(scratch))
        for stage, reasons in stale.items():
            say(f"{stage}: {'; '.join(reasons)}")
            if stage.startswith("logits@") and (plan := resolved.plans["logits", stage.partition("@")[2]]).scoring:
                say(f"    {_teacher_cost(plan, resolved, site, stale)}")
    say("A stage is skipped if its inputs come out the same, and restored if DVC's run cache has its result.")


def _stale_stages(root: Path, plans: dict[str, bytes]) -> Iterator[tuple[str, list[str]]]:
    from dvc.exceptions import DvcException
    from dvc.repo import Repo
    from dvc.repo.reproduce import plan_repro

    logging.getLogger("dvc").setLevel(logging.ERROR)
    stale = set()
    try:
        with Repo(str(root)) as repo, contextlib.chdir(root):
            graph, changes = repo.index.graph, repo.status()
            for stage in plan_repro(graph, list(graph)):
                reasons = [
                    why
                    for dep in stage.deps
                    if dep.def_path in plans
                    for why in _plan_changes(root, dep, plans[dep.def_path])
                ]
                if reasons != ["it has not run yet"] and stage.addressing != "configure":
                    reasons += _data_changes(changes.get(stage.addressing, []))
                if earlier := sorted(other.addressing for other in graph.successors(stage) if other in stale):
                    reasons = reasons or [f"may re-run after {', '.join(earlier)}"]
                if reasons:
                    stale.add(stage)
                    yield stage.addressing, reasons
    except DvcException as error:
        raise KilnError(f"DVC cannot read the pipeline: {error}") from None


def _plan_changes(root: Path, dependency: Any, new: bytes) -> list[str]:
    locked, path = dependency.hash_info.value, root / dependency.def_path
    if not locked:
        return ["it has not run yet"]
    if _md5(new) == locked:
        return []
    if not path.exists() or _md5(path.read_bytes()) != locked:
        return ["its settings, input files or code changed"]
    return list(dict.fromkeys(_differences("", json.loads(path.read_bytes()), json.loads(new)))) or [
        "the order of its inputs changed"
    ]


def _md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


def _differences(key: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            if key == "files" and old.get(name) != new.get(name):
                yield f"the file {name} {'is new' if name not in old else 'is gone' if name not in new else 'changed'}"
            elif key != "files":
                yield from _differences(name, old.get(name), new.get(name))
    elif old != new:
        change = f"{json.dumps(old)} → {json.dumps(new)}"
        yield "its code changed" if key == "code" else f"{key}: {change}" if len(change) < 100 else f"{key} changed"


def _data_changes(changes: list[Any]) -> Iterator[str]:
    for change in changes:
        if isinstance(change, str):
            yield change
            continue
        for kind, paths in change.items():
            for path, state in paths.items():
                if not path.startswith("data/plans"):
                    state = "absent (`dvc pull` may have it)" if state in ("deleted", "not in cache") else state
                    yield f"its {'input' if kind == 'changed deps' else 'output'} {path} is {state}"


def _teacher_cost(plan: LogitsPlan, resolved: Resolved, site: Site, stale: dict[str, list[str]]) -> str:
    """Formats the source into a scratch folder if it must, which is quick beside a teacher pass."""
    assert plan.scoring
    steps: list[tuple[str, str, Any, tuple[str, ...]]] = [
        ("tokenizer", "", save_tokenizer, ("tokenizer",)),
        ("download", plan.source, download, ("raw", plan.source)),
        ("format", plan.source, format_source, ("formatted", plan.source)),
    ]
    for stage, name, work, output in steps:
        if (f"{stage}@{name}" if name else stage) in stale and not site.output(*output).exists():
            if stage == "download" and resolved.plans[stage, name].rows.origin.repo:
                return f"its cost is known once `dvc repro download@{name}` has fetched the rows"
            try:
                with site.lock(f"{stage}@{name}" if name else stage), contextlib.redirect_stdout(io.StringIO()):
                    work(resolved.plans[stage, name], site)
            except KilnError as error:
                return f"its cost is not known: {error}"

    vocab_size, storing = Tokenizer(site.input("tokenizer")).vocab_size, plan.scoring.storing
    works = list(shards(Examples(site.input("formatted", plan.source)), plan.scoring, vocab_size))
    earlier = site.data / "logits" / plan.teacher / plan.source
    have = {
        *finished_shards(side_folder(site, plan)),
        *(TeacherLogits(earlier).manifest["files"] if (earlier / MANIFEST).exists() else ()),
    }
    needed = [work for work in works if work.file not in have]
    tokens = sum(len(work.tokens) for work in needed)
    rows = sum(
        len(w.tokens) - len(w.rows) if storing.positions == "all" else int(np.count_nonzero(w.mask)) for w in needed
    )
    entry = token_dtype(vocab_size).itemsize + (4 if storing.store_dtype == "float32" else 2)
    n_bytes = rows * (min(storing.top_k, vocab_size) * entry + 10) + 1000 * len(needed)
    return (
        f"teacher pass: {len(needed):,} of {len(works):,} shards, {tokens:,} tokens, "
        f"{'at most' if storing.min_prob else 'about'} {size(n_bytes)} on disk, and as much again in DVC's cache"
    )
