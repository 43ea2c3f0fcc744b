"""`tokenkiln clean`: deletes what unfinished and trial runs left behind."""

import shutil
from contextlib import suppress
from pathlib import Path

from tokenkiln.core.context import RunContext
from tokenkiln.core.ownership import entries, first_link, remove_artifact
from tokenkiln.core.terminal import say, size
from tokenkiln.pipeline.registry import STAGES


def clean_workspace(root: Path) -> None:
    """Delete unfinished work and trial outputs. This is refused while a stage runs, whose work would be lost."""
    ctx = RunContext.load(root)
    scratch = ctx.data / "scratch"
    with ctx.lock_all():
        freed = 0
        for folder in (ctx.work / "resume", ctx.work / "drafts"):
            if not folder.is_symlink():
                freed += sum((folder / name).lstat().st_size for name in entries(folder))
                shutil.rmtree(folder, ignore_errors=True)
        trials = [folder for stage in STAGES.values() for folder in scratch.glob(stage.outputs)]
        for folder in trials:
            if not first_link(ctx.data, folder) and not _is_read(folder, ctx):
                freed += remove_artifact(folder)
                _remove_if_empty(folder.parent, ctx.data)
    say(f"clean: freed {size(freed)}")


def _is_read(folder: Path, ctx: RunContext) -> bool:
    """Say whether params.yaml names a trial's output, such as a student, as an input."""
    return any(Path(place).resolve().is_relative_to(folder.resolve()) for place in ctx.locations.values())


def _remove_if_empty(folder: Path, top: Path) -> None:
    with suppress(OSError):
        while folder != top:
            folder.rmdir()
            folder = folder.parent
