"""A real two-node Ray cluster on loopback."""

import json
import os
import shutil
import signal
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support.kiln import CHARS, Kiln, pairs, tree
from support.models import digit_writer, save_tiny

pytestmark = pytest.mark.slow

CLUSTER = """
import os, time
from ray.cluster_utils import Cluster
node = {"num_cpus": 1, "object_store_memory": 10**8}
cluster = Cluster(initialize_head=True, head_node_args=node | {"include_dashboard": False})
cluster.add_node(**node)
open("address.tmp", "w").write(cluster.address)
os.rename("address.tmp", "address")
time.sleep(600)
"""
# A worker loads its model when it gets its first shard. The first to do so leaves its process id, and never answers.
STUCK = """
import os
import time
from transformers import LlamaForCausalLM

class Model(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        try:
            os.symlink(str(os.getpid()), {claim!r})
        except FileExistsError:
            return
        time.sleep(600)
"""


def wait_for(condition, process, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


@pytest.fixture(scope="module")
def cluster():
    with tempfile.TemporaryDirectory(prefix="ray") as home:  # short, since Ray puts sockets below it
        # Without this file a head asks cloud metadata addresses where it runs, even with usage statistics off:
        # see get_cluster_config_to_report in ray/_common/usage/usage_lib.py, and read it again on upgrading Ray.
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}\n")
        host = Kiln(Path(home))
        host.env = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        with host.start(sys.executable, "-c", CLUSTER) as process:
            try:
                wait_for((host.root / "address").exists, process)
                yield (host.root / "address").read_text(), host.env, psutil.Process(process.pid)
            finally:
                members = psutil.Process(process.pid).children(recursive=True)
                os.killpg(process.pid, signal.SIGKILL)
                for member in psutil.wait_procs(members, 1)[1]:
                    member.kill()


def test_the_output_equals_the_local_one_though_a_worker_is_killed(kiln, tiny, cluster, tmp_path):
    address, kiln.env, head = cluster
    assert address.startswith("127.0.0.1:")
    folder, claim = shutil.copytree(tiny, tmp_path / "m"), tmp_path / "claim"
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoModelForCausalLM": "stuck.Model"}}))
    (folder / "stuck.py").write_text(STUCK.format(claim=str(claim)))
    teacher = {"path": folder, "top_k": 4, "shard_rows": 4, "trust_remote_code": True}
    params = CHARS | {"sources": {"s": kiln.source(pairs(60))}, "teachers": {"t": teacher}}
    claim.touch()
    kiln.run(params)
    claim.unlink()
    local, shards = tree(kiln.data / "logits/t/s"), len(kiln.ws.teacher("t", "s").manifest.shards)
    shutil.rmtree(kiln.data / "logits/t")
    kiln.run(params | {"runtime": {"engine": "ray", "ray_address": address, "threads": 1}}, "")

    with kiln.start(sys.executable, "-m", "stages.logits", "t-s") as process:
        # The other worker does all but the two shards that the stuck one was given.
        wait_for(lambda: len(list(kiln.data.glob(".work/resume/*/*.safetensors"))) == shards - 2, process)
        stuck = psutil.Process(int(os.readlink(claim)))
        assert len({worker.ppid() for worker in workers(head)}) == 2  # one under each node's raylet
        stuck.kill()
        output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    assert "a Ray worker died" in output
    assert tree(kiln.data / "logits/t/s") == local


def test_samples_equal_the_local_ones(kiln, cluster, tmp_path):
    address, kiln.env, _ = cluster
    writer = {"path": save_tiny(tmp_path / "m", digit_writer()), "mode": "raw", "n": 3}
    params = CHARS | {"sources": {"s": kiln.source([{"prompt": f"{i}?"} for i in range(20)], generate=writer)}}
    kiln.run(params)
    local = tree(kiln.data / "generated/s")
    shutil.rmtree(kiln.data / "generated/s")
    kiln.run(params | {"runtime": {"engine": "ray", "ray_address": address, "threads": 1}}, "")
    assert "(60 generated)" in kiln.shell(sys.executable, "-m", "stages.generate", "s")
    assert tree(kiln.data / "generated/s") == local


def test_format_spreads_over_both_nodes_and_gives_the_same_bytes(kiln, cluster):
    address, kiln.env, head = cluster
    rows = [{"prompt": f"{i} {'é' * (i % 900 == 0)}{'words ' * 200}", "answer": "ok" * (i % 50)} for i in range(3000)]
    params = CHARS | {"sources": {"s": kiln.source(rows)}}
    kiln.run(params, "download tokenizer format")
    local = tree(kiln.data / "formatted/s")
    shutil.rmtree(kiln.data / "formatted/s")
    kiln.run(params | {"runtime": {"engine": "ray", "ray_address": address}}, "")
    with kiln.start(sys.executable, "-m", "stages.format", "s") as process:
        wait_for(lambda: len({worker.ppid() for worker in workers(head, "_RayWorker")}) == 2, process)
        output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    assert tree(kiln.data / "formatted/s") == local


def workers(head, name="Worker"):
    found = []
    for member in head.children(recursive=True):
        with suppress(psutil.Error, IndexError):
            if member.cmdline()[0].startswith(f"ray::{name}"):
                found.append(member)
    return found
