"""Runs a stage in a process that can be killed or limited. It is forked from one that has imported torch already."""

import contextlib
import multiprocessing
import multiprocessing.forkserver
import os
import resource
import signal
import sys
from unittest import mock

from support import inside

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    [
        "dvc.repo",
        "tokenkiln.cli.main",
        "tokenkiln.models.open",
        "tokenkiln.pipeline.configure",
        "tokenkiln.training.loop",
        "transformers.models.llama.modeling_llama",
    ]
)


def kill_at_rename(count):
    """The process dies by SIGKILL when it is about to move its nth result into place under data/."""
    renames = []

    def watch(event, arguments):
        if event != "os.rename":
            return
        target = str(arguments[1])
        bookkeeping = "/.work/" in target and target.endswith((".json", "-setup"))
        if "/data/" in target and not bookkeeping:
            renames.append(target)
            if len(renames) == count:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


def limit_file_size(n_bytes):
    """Writes fail as on a full disk, and no mount is needed."""
    sys.dont_write_bytecode = True
    resource.setrlimit(resource.RLIMIT_FSIZE, (n_bytes, n_bytes))


def _run(root, words, fault, amount, pipe):
    with inside.as_a_process(root, {}) as output:
        fault(amount)
        succeeded = inside.script(*words)
    pipe.send(output.getvalue())
    sys.exit(0 if succeeded else 1)


def run_stage_with(kiln, words, fault, amount):
    """The exit code, and the output if the process lived to give it."""
    ours, theirs = _PROCESSES.Pipe()
    process = _PROCESSES.Process(target=_run, args=(kiln.root, words, fault, amount, theirs))
    process.start()
    process.join(300)
    return process.exitcode, ours.recv() if ours.poll() else ""


def _member(rank, function, arguments, log):
    with open(log, "a") as output, contextlib.redirect_stdout(output):
        function(rank, *arguments)


@contextlib.contextmanager
def forked_trainers(log):
    """`train` forks its processes from the one that has imported torch, and they print to the file `log`."""
    from torch.multiprocessing import start_processes

    def start(function, arguments, count):
        start_processes(_member, (function, arguments, log), count, start_method="forkserver")

    multiprocessing.forkserver.ensure_running()  # now, since it would keep a stage's folder and environment
    with mock.patch("tokenkiln.training.launch.spawn", start):
        yield
