"""`tokenkiln verify`: checks each artifact on its own, and against those that it was made from."""

from collections.abc import Iterator
from pathlib import Path

from tokenkiln.artifacts.dvc_store import DvcStore, open_store
from tokenkiln.artifacts.folder import AnyArtifact
from tokenkiln.artifacts.ownership import MANIFEST
from tokenkiln.artifacts.site import Site
from tokenkiln.artifacts.teacher import TeacherLogits
from tokenkiln.commands import checks
from tokenkiln.commands.repair import repair_workspace
from tokenkiln.stages.table import STAGES, Stage
from tokenkiln.util.errors import KilnError
from tokenkiln.util.terminal import say

# Every stage's output has its checksums checked. These have their content checked too.
_CONTENT_CHECKS = {
    "format": checks.check_formatted,
    "pack": checks.check_packed,
    "logits": checks.check_logits,
    "pretokenize": checks.check_prompts,
}


def verify_workspace(root: Path, recompute: int, repair: bool = False) -> bool:
    store = open_store(root)
    if repair and store:
        repair_workspace(Site(root), store)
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
    say(f"verify: {checked} artifacts checked, {faulty} with faults{in_cache}")
    return not (faulty or damaged)


def _is_an_output(folder: Path, store: DvcStore | None) -> bool:
    """A user may keep a folder of their own beside ours, as in data/raw."""
    if (folder / MANIFEST).exists():
        return True
    return any((folder / name).exists() for name in store.locked_files(folder)) if store else any(folder.iterdir())


def _faults(stage: Stage, path: Path, root: Path, recompute: int) -> Iterator[str]:
    if not (path / MANIFEST).exists():
        yield "it has no manifest, so it is incomplete"
        return
    try:
        AnyArtifact(path).check()
        if stage.name in _CONTENT_CHECKS:
            yield from _CONTENT_CHECKS[stage.name](path, root / "data")
        if recompute and stage.name == "logits" and len(logits := TeacherLogits(path, verify=False)):
            from tokenkiln.commands.recompute import recompute_sample

            yield from recompute_sample(root, logits, recompute)
    except KilnError as error:
        yield str(error)
