"""`tokenkiln verify`: check each artifact on its own, and against those that it was made from.

With `--repair`, a good copy of a file in data/, in DVC's cache or on the remote first replaces the damaged copies.
"""

import dataclasses
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenkiln.core.artifact import AnyArtifact, FileSum
from tokenkiln.core.context import RunContext, with_environment
from tokenkiln.core.dvc_store import DvcStore, RemoteUnreachable, file_md5, is_intact, open_store
from tokenkiln.core.errors import KilnError
from tokenkiln.core.files import copy_atomic, read_cached_json, to_json, write_atomic
from tokenkiln.core.ownership import MANIFEST, entries, first_link
from tokenkiln.core.stage import Stage
from tokenkiln.core.terminal import say, warn
from tokenkiln.distill.shards import TeacherLogits
from tokenkiln.distill.verify import recompute_sample
from tokenkiln.pipeline.configure import plan_run
from tokenkiln.pipeline.registry import STAGES


def verify_workspace(root: Path, recompute: int, repair: bool = False) -> bool:
    """Print every fault in the workspace's artifacts and DVC's cache, and return whether there was none."""
    store = open_store(root)
    if repair and store:
        repair_workspace(RunContext(root), store)
    damaged = store.damaged_objects() if store else []
    if store and damaged:
        names = {md5: name for name, md5 in (store.locked | store.locked_files(root)).items()}
        for md5 in damaged:
            say(f"FAULT DVC's cache: its copy of {names.get(md5, 'an earlier result')} is damaged ({md5})")
        say("Run `tokenkiln verify --repair` before `dvc checkout` or `dvc push`, which would pass that on.")
    checked = faulty = 0
    for stage in STAGES.values():
        for path in sorted((root / "data").glob(stage.outputs)):
            if not path.is_dir() or not _is_an_output(path, store):
                continue
            faults = list(_faults(stage, path, root, recompute))
            for fault in faults:
                if repair:
                    fault = fault.replace("`tokenkiln verify --repair`", "`dvc repro`, which makes it again")
                say(f"FAULT {path.relative_to(root)}: {fault}")
            checked += 1
            if faults:
                faulty += 1
    if not (checked or damaged):
        raise KilnError("there are no artifacts to verify. Run `dvc repro`, or `dvc pull`.")
    in_cache = f"; damaged objects in DVC's cache: {len(damaged)}" if damaged else ""
    if recompute:
        say(f"verify: up to {recompute:,} examples of each teacher and source were computed again")
    say(f"verify: {checked} artifacts checked, {faulty} with faults{in_cache}")
    return not (faulty or damaged)


def _is_an_output(folder: Path, store: DvcStore | None) -> bool:
    """Tell a stage's output, even an incomplete one, from a user's own folder beside it."""
    if (folder / MANIFEST).exists():
        return True
    return any((folder / name).exists() for name in store.locked_files(folder)) if store else any(folder.iterdir())


def _recompute(root: Path, logits: TeacherLogits, count: int) -> Iterator[str]:
    planned = plan_run(root)
    plan = planned.plans.get(("logits", f"{logits.path.parent.name}-{logits.path.name}"))
    if plan and plan.scoring:
        ctx = dataclasses.replace(planned.ctx, runtime=with_environment(planned.ctx.runtime))
        yield from recompute_sample(logits, plan, count, ctx)
    else:
        yield "params.yaml no longer asks for it, so it cannot be recomputed"


def _faults(stage: Stage[Any], path: Path, root: Path, recompute: int) -> Iterator[str]:
    if not (path / MANIFEST).exists():
        yield "it has no manifest, so it is incomplete"
        return
    try:
        AnyArtifact(path).check()
        yield from stage.verify(path, RunContext(root))
        if recompute and stage.name == "logits" and len(logits := TeacherLogits(path, verify=False)):
            yield from _recompute(root, logits, recompute)
    except KilnError as error:
        yield str(error)


class Repair:
    """One run of `tokenkiln verify --repair`. `scratch` is a folder for its temporary copies."""

    def __init__(self, ctx: RunContext, store: DvcStore, scratch: Path) -> None:
        self._ctx, self._store, self._copy = ctx, store, scratch / "copy"
        self._remote = True
        # Objects that were damaged here, and so may have been pushed or pulled like that.
        self._suspects_file = ctx.work / "suspects.json"
        self._suspects = set(read_cached_json(self._suspects_file, list[str]) or ())

    def run(self) -> None:
        """Mend DVC's cache, then the artifacts under data/, and then the remote."""
        self._mend_cache()
        for stage in STAGES.values():
            for folder in sorted(self._ctx.data.glob(stage.outputs)):
                if (folder / MANIFEST).exists() and not first_link(self._ctx.data, folder):
                    self._mend_artifact(folder)
        self._mend_remote()

    def _fetch(self, md5: str) -> bool:
        try:
            return self._store.fetch(md5, self._copy, self._remote)
        except RemoteUnreachable as error:
            warn(f"{error}, so only this machine's copies are used.")
            self._remote = False
            return False

    def _mend_cache(self) -> None:
        store, damaged = self._store, self._store.damaged_objects()
        self._suspects.update(damaged)
        write_atomic(self._suspects_file, to_json(sorted(self._suspects)))
        for md5 in damaged:
            store.cached(md5).unlink()
        for path, md5 in store.locked.items():  # lists of files first, since they say where the others belong
            if md5.endswith(".dir") and md5 in damaged:
                self._copy.write_bytes(_listing_of(self._ctx.root / path))
                self._restore_object(md5, [self._copy])
        places: dict[str, list[Path]] = {}
        for name, md5 in store.locked_files(self._ctx.root).items():
            places.setdefault(md5, []).append(self._ctx.root / name)
        for md5 in damaged:
            if store.cached(md5).exists() or self._restore_object(md5, places.get(md5, [])):
                say(f"repair: mended {md5} in DVC's cache")
            else:
                say(f"repair: removed {md5} from DVC's cache, since there is no good copy of it")

    def _restore_object(self, md5: str, candidates: list[Path]) -> bool:
        good = next((path for path in candidates if is_intact(path, md5)), None)
        if good or self._fetch(md5):
            self._store.put(md5, good or self._copy)
        return self._store.cached(md5).exists()

    def _mend_artifact(self, folder: Path) -> None:
        locked = self._store.locked_files(folder)
        for name, expected in _damaged_files(folder):
            shown = (folder / name).relative_to(self._ctx.root)
            # The output may be newer than dvc.lock, so its own manifest has the last word.
            if name in locked and self._fetch(locked[name]) and expected in (None, FileSum.of(self._copy)):
                copy_atomic(self._copy, folder / name)
                say(f"repair: mended {shown}")
            else:
                say(f"repair: there is no good copy of {shown}. Run `dvc repro`, which makes it again.")
            if name in locked:
                self._suspects.add(locked[name])

    def _mend_remote(self) -> None:
        store = self._store
        try:
            if self._remote and store.has_remote:
                current = {*store.locked.values(), *store.locked_files(self._ctx.root).values()}
                self._suspects.update(filter(store.other_size_on_remote, current))
            for md5 in sorted(self._suspects):
                if self._remote and self._store.cached(md5).exists():
                    if self._store.mend_remote(md5):
                        say(f"repair: mended {md5} on the remote")
                    self._suspects.remove(md5)
        except RemoteUnreachable as error:
            warn(f"{error}.")
        write_atomic(self._suspects_file, to_json(sorted(self._suspects)))
        if self._store.has_remote and not self._suspects.isdisjoint(self._store.locked_files(self._ctx.root).values()):
            warn("the remote may hold a damaged copy too. After `dvc repro`, run `tokenkiln verify --repair` again.")


def _damaged_files(folder: Path) -> Iterator[tuple[str, FileSum | None]]:
    """Yield each damaged file of an artifact with its right checksum. The manifest comes first, with None."""
    try:
        AnyArtifact(folder)
    except KilnError as error:
        if "damaged" in str(error):  # and not from a newer release
            yield MANIFEST, None
    try:
        files = AnyArtifact(folder).manifest.files
    except KilnError:
        return
    for name, expected in files.items():
        if not (folder / name).is_file() or FileSum.of(folder / name) != expected:
            yield name, expected


def _listing_of(folder: Path) -> bytes:
    """Rebuild the list of a folder's files as DVC stores it. It is used only if its hash comes out right."""
    files = [{"md5": file_md5(folder / name), "relpath": name} for name in sorted(entries(folder))]
    return json.dumps(files).encode()


def repair_workspace(ctx: RunContext, store: DvcStore) -> None:
    """Repair damaged files, while no stage may run."""
    ctx.work.mkdir(parents=True, exist_ok=True)
    with ctx.lock_all(), tempfile.TemporaryDirectory(dir=ctx.work) as scratch:
        Repair(ctx, store, Path(scratch)).run()
