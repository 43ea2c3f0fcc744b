"""Runs a stage's script in a process of its own, forked from one that has imported all but the Hub's clients.

Those clients read their address and their cache's place on import, so each process imports them anew.
"""

import atexit
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from functools import cache
from importlib import import_module

_IMPORTED = (
    "aiohttp",
    "fsspec",
    "pandas",
    "pyarrow.dataset",
    "tokenkiln.pipeline.configure",
    "tokenkiln.pipeline.runner",
    "tokenkiln.pipeline.script",
)


@cache
def _server():
    server = subprocess.Popen(
        [sys.executable, "-P", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    atexit.register(server.communicate)
    return server


def stage(kiln, name, *arguments, ok=True):
    """What `kiln.shell("python", "-m", f"stages.{name}", *arguments)` does."""
    with tempfile.NamedTemporaryFile("r") as log:
        request = [str(kiln.root), os.environ | kiln.env, log.name, name, arguments]
        print(json.dumps(request), file=_server().stdin, flush=True)
        status, output = int(_server().stdout.readline()), log.read()
    assert (status == 0) == ok, output
    assert "Traceback" not in output, output
    return output


def _become(root, env, log, name, arguments):
    signal.alarm(600)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(log, os.O_WRONLY), 1)
    os.dup2(1, 2)
    os.chdir(root)
    os.environ.clear()
    os.environ.update(env)
    sys.path.insert(0, root)
    sys.argv[1:] = arguments
    runpy.run_module(f"stages.{name}", run_name="__main__", alter_sys=True)


def _serve():
    for module in _IMPORTED:
        import_module(module)
    assert "huggingface_hub.constants" not in sys.modules
    for line in sys.stdin:
        if not (child := os.fork()):
            return _become(*json.loads(line))
        print(os.waitpid(child, 0)[1], flush=True)


if __name__ == "__main__":
    _serve()
