"""`tokenkiln clean`: deletes what unfinished and trial runs left behind."""

import shutil
from contextlib import suppress
from pathlib import Path

from tokenkiln.artifacts.ownership import entries, first_link, remove_artifact
from tokenkiln.artifacts.site import Site
from tokenkiln.stages.table import STAGES
from tokenkiln.util.terminal import say, size


def clean_workspace(root: Path) -> None:
    """Refused while any stage runs, since its unfinished work looks like a leftover."""
    site = Site.load(root)
    scratch = site.data / "scratch"
    with site.lock_all():
        freed = 0
        for folder in (site.work / "resume", site.work / "drafts"):
            if not folder.is_symlink():
                freed += sum((folder / name).lstat().st_size for name in entries(folder))
                shutil.rmtree(folder, ignore_errors=True)
        trials = [folder for stage in STAGES.values() for folder in scratch.glob(stage.outputs)]
        for folder in trials:
            if not first_link(site.data, folder) and not _is_read(folder, site):
                freed += remove_artifact(folder)
                _remove_if_empty(folder.parent, site.data)
    say(f"clean: freed {size(freed)}")


def _is_read(folder: Path, site: Site) -> bool:
    """Whether params.yaml names a trial's output, such as a student, as an input."""
    return any(Path(place).resolve().is_relative_to(folder.resolve()) for place in site.locations.values())


def _remove_if_empty(folder: Path, top: Path) -> None:
    with suppress(OSError):
        while folder != top:
            folder.rmdir()
            folder = folder.parent
