"""`engine: vllm` with no server listed. The program is a stand-in; test_vllm_peer.py starts the real one."""

import json
import os
import signal
import sys
import threading

import pytest
from support.kiln import CHARS, pairs
from support.processes import has_ended
from support.vllm import Vllm, is_probe

from tokenkiln import KilnError
from tokenkiln.models.resident import keeping_models

pytestmark = pytest.mark.slow

# Like vLLM, it has a child that outlives it. It notes how it was started, and passes requests on to the test's server.
PROGRAM = """#!{python}
import json, os, socket, subprocess, sys, threading
child = subprocess.Popen(["sleep", "600"])
flags = dict(zip(sys.argv[3::2], sys.argv[4::2]))
start = dict(flags, folder=sys.argv[2], pids=[os.getpid(), child.pid], key=os.environ["VLLM_API_KEY"])
print(json.dumps(start), file=open({starts!r}, "a"), flush=True)
if flags.get("--fail") == "silently":
    os.kill(os.getpid(), 9)
if "--fail" in flags:
    sys.exit("ValueError: No available memory for the cache blocks")

def copy(source, target):
    while data := source.recv(65536):
        target.sendall(data)
    target.shutdown(socket.SHUT_WR)

listener = socket.create_server((flags["--host"], int(flags["--port"])))
while True:
    pair = listener.accept()[0], socket.create_connection(("127.0.0.1", {port}))
    for ends in (pair, pair[::-1]):
        threading.Thread(target=copy, args=ends, daemon=True).start()
"""


@pytest.fixture
def server(tmp_path):
    server = Vllm(name="teachers.t")
    program = tmp_path / "vllm"
    program.write_text(PROGRAM.format(python=sys.executable, starts=str(tmp_path / "starts"), port=server.server_port))
    program.chmod(0o755)
    yield server
    server.stop()


def starts(tmp_path):
    return [json.loads(line) for line in (tmp_path / "starts").read_text().splitlines()]


def params(kiln, tiny, **runtime):
    sources = {"a": kiln.source(pairs(4), name="a.jsonl"), "b": kiln.source(pairs(4, 10), name="b.jsonl")}
    teachers = {"t": {"path": tiny, "top_k": 4, "engine": "vllm"}}
    return CHARS | {"sources": sources, "teachers": teachers, "runtime": runtime}


def test_one_private_server_does_all_of_a_models_work_and_is_stopped(kiln, tiny, tmp_path, server, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    with keeping_models():
        kiln.run(params(kiln, tiny, vllm_args="--host 0.0.0.0 --max-model-len 512"))
    (start,) = starts(tmp_path)
    assert (start["folder"], start["--host"], start["--max-model-len"]) == (tiny, "127.0.0.1", "512")
    assert int(start["--max-logprobs"]) >= 4
    assert (len(server.work()), server.keys) == (8, {f"Bearer {start['key']}"})
    assert all(has_ended(pid, seconds=0) for pid in start["pids"])

    kiln.run(params(kiln, tiny))
    assert len(starts(tmp_path)) == 1  # the shards are there, so no server is started


@pytest.mark.parametrize(("how", "cause"), [("loudly", "No available memory"), ("silently", "signal: Killed")])
def test_a_server_that_does_not_start_is_quoted_and_leaves_nothing_behind(kiln, tiny, tmp_path, server, how, cause):
    with pytest.raises(KilnError, match=f"(?s)vLLM did not start.*runtime.vllm_args.*{cause}"):
        kiln.run(params(kiln, tiny, vllm=str(tmp_path / "vllm"), vllm_args=f"--fail {how}"))
    assert all(has_ended(pid, seconds=0) for pid in starts(tmp_path)[0]["pids"])


def test_the_server_ends_when_the_whole_run_is_killed(kiln, tiny, tmp_path, server):
    is_working = threading.Event()
    server.before = lambda body: None if is_probe(body) else is_working.set() or 503
    kiln.params(params(kiln, tiny, vllm=str(tmp_path / "vllm")))
    with kiln.start("dvc", "repro", "logits") as run:
        while not is_working.wait(0.1):
            assert run.poll() is None, run.communicate()[0]
        os.killpg(run.pid, signal.SIGKILL)
    assert all(map(has_ended, starts(tmp_path)[0]["pids"]))
