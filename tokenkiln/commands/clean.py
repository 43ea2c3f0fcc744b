"""`tokenkiln clean`: deletes what unfinished and trial runs left behind."""

import shutil
from contextlib import ExitStack, suppress
from pathlib import Path

from tokenkiln.artifacts.site import Site
from tokenkiln.stages.table import STAGES
from tokenkiln.util.terminal import say, size


def clean_workspace(root: Path) -> None:
    """Refused while any stage runs, since its unfinished work looks like a leftover."""
    site = Site(root)
    scratch = site.data / "scratch"
    folders = [site.work / "resume", site.work / "drafts", *(scratch / stage.folder for stage in STAGES.values())]
    with ExitStack() as locks:
        for lock in site.work.glob("locks/*"):
            locks.enter_context(site.lock(lock.name))
        freed = sum(path.stat().st_size for folder in folders for path in folder.rglob("*") if path.is_file())
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):  # it is absent, or holds something that no stage wrote
        scratch.rmdir()
    say(f"clean: freed {size(freed)}")
