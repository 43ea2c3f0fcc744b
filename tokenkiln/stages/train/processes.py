"""Runs a function once on each of this machine's GPUs, as the process group that accelerate then finds."""

import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException, spawn

from tokenkiln.config.schema import Runtime
from tokenkiln.util.errors import KilnError


def count_processes(runtime: Runtime, device: torch.device) -> int:
    if device.type == "cpu":
        return runtime.train_processes or 1
    cards = torch.cuda.device_count() if device.type == "cuda" and device.index is None else 1
    if (runtime.train_processes or cards) > cards:
        raise KilnError(
            f"runtime.train_processes: each needs its own GPU, and runtime.device ({runtime.device}) gives {cards}."
        )
    return runtime.train_processes or cards


def run_together(label: str, work: Callable[[torch.device], None], count: int, device: torch.device) -> None:
    """If this process dies, so do they."""
    if count == 1:
        work(device)
        return
    with tempfile.TemporaryDirectory() as folder:
        try:
            spawn(_member, (work, count, device.type, Path(folder)), count)
        except (ProcessRaisedException, ProcessExitedException) as error:
            for failure in sorted(Path(folder).glob("failed-*")):
                raise pickle.loads(failure.read_bytes()) from None
            if isinstance(error, ProcessRaisedException):
                raise
            raise KilnError(f"{label}: {error}, as happens when memory runs out. Run again to resume.") from None


def _member(rank: int, work: Callable[[torch.device], None], count: int, kind: str, folder: Path) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count), LOCAL_WORLD_SIZE=str(count))
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):  # they meet through a file, and talk on loopback
        os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(int(os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // count)))))
    device = torch.device("cuda", rank) if kind == "cuda" else torch.device(kind)
    if kind == "cuda":
        torch.cuda.set_device(device)
    elif kind == "cpu":  # accelerate would say "cpu:0", onto which transformers 5.17 cannot load a checkpoint
        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    backend = "cuda:nccl,cpu:gloo" if kind == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, (folder / "meeting").as_uri(), world_size=count, rank=rank)
    try:
        work(device)
    except (KilnError, OSError) as error:
        (folder / f"failed-{rank}").write_bytes(pickle.dumps(error))
        raise
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
