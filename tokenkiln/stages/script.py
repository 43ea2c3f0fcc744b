"""What a script in a workspace's stages/ folder calls. Under DVC it hands the stage to the run's worker."""

import atexit
import gc
import os
import sys
from pathlib import Path

from tokenkiln.stages.shipped import has_edits
from tokenkiln.stages.worker.client import run_in_worker, stop_worker
from tokenkiln.util.dvc_run import current_run
from tokenkiln.util.errors import reported

# `configure` starts a run, and `train` needs all of the GPU and a torch that nothing else has set up.
_NEVER_IN_WORKER = ("configure", "train")


def run_stage(name: str) -> None:
    """Run a stage as its command line says: `python -m stages.STAGE [NAME ...] [key=value ...]`."""
    atexit.register(gc.freeze)  # otherwise Python searches all objects for garbage just before it exits
    overrides = [word for word in sys.argv[1:] if "=" in word or word.startswith("~")]
    names = [word for word in sys.argv[1:] if word not in overrides]
    with reported():
        run = current_run()
        if run and os.name == "posix":
            if name not in _NEVER_IN_WORKER and not overrides and _is_as_shipped(name):
                status = run_in_worker(run, name, names)
                if status:
                    sys.exit(status)
                if status == 0:
                    return
            stop_worker(run)
        from tokenkiln.stages.runner import run_here

        run_here(name, names, overrides, run)


def _is_as_shipped(name: str) -> bool:
    """Say whether this process runs only our own script. Code that a user has added must run beside the stage."""
    return sys.orig_argv[1:3] == ["-m", f"stages.{name}"] and not has_edits(Path(sys.argv[0]))
