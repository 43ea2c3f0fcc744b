"""A real two-node Ray cluster on loopback."""

import os
import signal
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest
from support.kiln import CHARS, Kiln, pairs, tree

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


def wait_for(condition, process, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


@pytest.fixture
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


def test_the_output_equals_the_local_one_though_a_worker_is_killed(kiln, tiny, cluster):
    address, kiln.env, head = cluster
    assert address.startswith("127.0.0.1:")
    params = CHARS | {
        "sources": {"s": kiln.source(pairs(2000))},
        "teachers": {"t": {"path": tiny, "top_k": 4, "shard_rows": 4}},
    }
    kiln.run(params)
    local = tree(kiln.data / "logits/t/s")
    kiln.run(params | {"runtime": {"engine": "ray", "ray_address": address, "threads": 1}}, "")

    def workers():
        found = []
        for member in head.children(recursive=True):
            try:
                found += [member] * member.cmdline()[0].startswith("ray::Worker")
            except (psutil.Error, IndexError):
                continue
        return found

    with kiln.start(sys.executable, "-m", "stages.logits", "t-s") as process:
        wait_for(lambda: list(kiln.data.glob(".work/resume/*/*.safetensors")), process)
        both = workers()
        assert len({worker.ppid() for worker in both}) == 2  # one under each node's raylet
        both[0].kill()
        output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    assert "a Ray worker died" in output
    assert tree(kiln.data / "logits/t/s") == local
