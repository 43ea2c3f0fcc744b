"""FSDP's processes hold one copy of a large student in main memory."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from support.architectures import build

from tokenkiln import KilnError
from tokenkiln.training import memory
from tokenkiln.training.config import TrainingConfig
from tokenkiln.training.launch import keep_first_copy, own_turn

GB = 10**9
NEEDS = memory.Needs(32 * GB, 96 * GB, GB)


def plan(lora=None, **args):
    return SimpleNamespace(student="u", training=TrainingConfig(lora=lora, args=args))


@pytest.mark.parametrize(
    ("student", "processes", "expected"),
    [
        (plan(fsdp=True), 8, True),
        (plan(fsdp=True), 2, False),
        (plan(), 8, False),
        (plan({"r": 2}, fsdp=True), 8, False),
        (plan(fsdp=True, fsdp_config={"version": 1}), 8, False),
        (plan(fsdp=True, fsdp_config={"cpu_ram_efficient_loading": False}), 8, False),
        (plan(fsdp=True, fsdp_config={"cpu_ram_efficient_loading": True}), 2, True),
    ],
)
def test_processes_take_turns_where_memory_is_tight(monkeypatch, student, processes, expected):
    monkeypatch.setattr(memory, "host_memory", lambda: 200 * GB)
    assert memory.loads_in_turn(student, NEEDS, processes) == expected


def test_one_copy_must_fit(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 * GB))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000 * GB))
    arguments = plan(fsdp=True), SimpleNamespace(data=tmp_path), NEEDS, torch.device("cuda"), 8
    monkeypatch.setattr(memory, "host_memory", lambda: 40 * GB)
    memory.require_room(*arguments, in_turn=True)
    monkeypatch.setattr(memory, "host_memory", lambda: 30 * GB)
    with pytest.raises(KilnError, match=r"32\.0 GB of main memory"):
        memory.require_room(*arguments, in_turn=True)


def test_the_first_process_goes_last(monkeypatch):
    meeting, order = threading.Barrier(3, timeout=10), []
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda _: meeting.wait())

    def member(rank):
        with own_turn(rank, 3):
            order.append(rank)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(member, range(3)))
    assert order == [2, 1, 0]


@pytest.mark.parametrize("rank", [0, 1])
def test_only_the_first_process_keeps_its_weights(rank):
    model, state = build(tie_word_embeddings=True), SimpleNamespace(fsdp_plugin=SimpleNamespace())
    arguments, accelerator = SimpleNamespace(process_index=rank), SimpleNamespace(state=state)
    keep_first_copy(SimpleNamespace(model=model, args=arguments, accelerator=accelerator))
    assert {weight.untyped_storage().nbytes() > 4 for weight in model.parameters()} == {rank == 0}
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert state.fsdp_plugin.cpu_ram_efficient_loading
