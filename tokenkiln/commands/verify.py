"""`tokenkiln verify`: checks each artifact on its own, and against those that it was made from."""

from collections.abc import Iterator
from pathlib import Path

from tokenkiln.artifacts.folder import MANIFEST, AnyArtifact
from tokenkiln.artifacts.teacher import TeacherLogits
from tokenkiln.commands import checks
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


def verify_workspace(root: Path, recompute: int) -> bool:
    checked = faulty = 0
    for stage in STAGES.values():
        for path in sorted((root / "data").glob(stage.outputs)):
            if not (path.is_dir() and any(path.iterdir())):
                continue
            faults = list(_faults(stage, path, root, recompute))
            for fault in faults:
                say(f"FAULT {path.relative_to(root)}: {fault}")
            checked += 1
            if faults:
                faulty += 1
    if not checked:
        raise KilnError("there are no artifacts to verify. Run `dvc repro`, or `dvc pull`.")
    say(f"verify: {checked} artifacts checked, {faulty} with faults")
    return not faulty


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
