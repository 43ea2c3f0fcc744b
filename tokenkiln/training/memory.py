"""Refuse a student that cannot fit this machine, before its weights are fetched or loaded.

The estimate is a lower bound from the model's config, so a run that would fit is never refused.
"""

import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import KilnError
from tokenkiln.core.terminal import size
from tokenkiln.models.inference.model import find_body
from tokenkiln.models.loading import UNPACKED, outline, pick_dtype, quantisation
from tokenkiln.training.config import TrainPlan

_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
_KEPT_TENSORS = 8  # of the hidden states' size, which a layer keeps for the backward pass. Most keep twice as many


@dataclass(frozen=True)
class Needs:
    """The least bytes that training takes in one process, before any sharding."""

    weights: int
    updates: int  # gradients and the optimizer's state
    activations: int


def estimate(plan: TrainPlan, config: Any, device: torch.device, seq_len: int) -> Needs:
    """Estimate what training a student takes, from its config and the length of the packed sequences."""
    training, model = plan.training, outline(plan.model, config)
    body, head = find_body(model), model.get_output_embeddings()
    number_bytes = pick_dtype(plan.model.loading.dtype, device).itemsize
    if training.lora is None:
        weights = 4 * model.num_parameters()
        trained = sum(weight.numel() for weight in {*body.parameters(), *(head.parameters() if head else ())})
        updates = trained * (4 + _optimizer_bytes(str(training.args.get("optim", "adamw_torch"))))
    else:
        packed, bits = _quantised(plan, config, model)
        weights, updates = number_bytes * (model.num_parameters() - packed) + packed * bits // 8, 0
    if training.is_baseline:
        return Needs(weights, 0, 0)
    layers, width = (getattr(body.config, name, None) or 0 for name in ("num_hidden_layers", "hidden_size"))
    kept = 1 if training.recomputes or training.args.get("fsdp") else _KEPT_TENSORS  # FSDP has its own setting
    per_token = layers * kept * width * 2  # in half precision
    return Needs(weights, updates, training.batch_rows * seq_len * per_token)


def _optimizer_bytes(name: str) -> int:
    """Return the least bytes of state that an optimizer keeps on the device for each weight."""
    if not name.startswith("adamw") or "anyprecision" in name:  # others page, factor or drop their state
        return 0
    return 1 if "4bit" in name else 2 if "8bit" in name else 8


def _quantised(plan: TrainPlan, config: Any, model: Any) -> tuple[int, int]:
    """Return the most weights that are held in few bits, and the least bits for each."""
    body, settings = find_body(model), quantisation(config)
    if plan.training.quantize:  # bitsandbytes takes linear layers only, and so leaves fused experts as they are
        linear = [part for part in model.modules() if type(part).__name__ in ("Linear", "Conv1D")]
        count = sum(part.weight.numel() for part in linear if part is not model.get_output_embeddings())
        return count, 8 if plan.training.quantize == "8bit" else 4
    if not settings or settings.get("quant_method") in UNPACKED:
        return 0, 0
    bits = 8 if settings.get("load_in_8bit") else settings.get("bits") or 4
    return model.num_parameters() - body.get_input_embeddings().weight.numel(), bits


def host_memory() -> int:
    """Return the bytes of main memory and swap, or the container's limit if that is lower."""
    limits = [psutil.virtual_memory().total]
    for file in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # there is no such file, or it says "max"
            limits.append(int(file.read_text()))
    return min(limits) + psutil.swap_memory().total


def loads_in_turn(plan: TrainPlan, needs: Needs, processes: int) -> bool:
    """Say whether FSDP's processes load the model one at a time, which is slower and holds one copy in main memory.

    A LoRA student's do not: accelerate would tie its embeddings again, over peft's wrappers.
    """
    training, settings = plan.training, plan.training.args.get("fsdp_config") or {}
    if processes == 1 or not training.args.get("fsdp") or training.lora is not None or not isinstance(settings, dict):
        return False
    given = {name.removeprefix("fsdp_"): str(value).lower() for name, value in settings.items()}
    is_tight = processes * needs.weights > host_memory() / 2
    return given.get("version", "2") == "2" and given.get("cpu_ram_efficient_loading", str(is_tight).lower()) == "true"


def require_room(
    plan: TrainPlan, ctx: RunContext, needs: Needs, device: torch.device, processes: int, in_turn: bool = False
) -> None:
    """Raise an error if the GPUs, the main memory or the disk cannot hold what training needs."""
    key, training = f"students.{plan.student}", plan.training
    is_sharded = processes > 1 and bool(training.args.get("fsdp"))
    each = (needs.weights + needs.updates) // (processes if is_sharded else 1) + needs.activations
    on_host = processes * each
    if device.type == "cuda":
        on_host = 0
        card = torch.cuda.get_device_properties(device).total_memory
        is_offloaded = is_sharded and "offload" in f"{training.args['fsdp']}{training.args.get('fsdp_config')}"
        if each > card and not (is_offloaded or training.args.get("deepspeed")):
            raise KilnError(
                f"{key}: training needs at least {size(each)} of memory on each GPU, and one has {size(card)}. "
                f"{_parts(needs)} {memory_advice(plan)}"
            )
    if is_sharded and training.lora is None:  # a process reads all weights before they are sharded
        on_host = max(on_host, (1 if in_turn else processes) * needs.weights)
    if on_host > (host := host_memory()):
        has_copies = processes > 1 and not in_turn
        fewer = " Each process holds the whole model, so lower runtime.train_processes." if has_copies else ""
        raise KilnError(
            f"{key}: training needs at least {size(on_host)} of main memory, and this machine has {size(host)}. "
            f"{_parts(needs)}{fewer} {memory_advice(plan)}"
        )
    if training.lora is None and needs.weights > (free := shutil.disk_usage(ctx.data).free):
        raise KilnError(f"{key}: the trained model takes {size(needs.weights)}, and the disk has {size(free)} free.")


def _parts(needs: Needs) -> str:
    return (
        f"The weights take {size(needs.weights)}, their gradients and the optimizer {size(needs.updates)}, "
        f"and a batch's activations {size(needs.activations)} or more."
    )


def memory_advice(plan: TrainPlan) -> str:
    """Name the settings that would lower a student's need for memory, and that it does not have yet."""
    training = plan.training
    ways = {
        "lora: {r: 16}": training.lora is None,
        "lora: {quantize: 4bit}": not training.quantize,
        "args.gradient_checkpointing: true": not training.recomputes,
        "args.fsdp: true on several GPUs": not training.args.get("fsdp"),
        "a lower args.per_device_train_batch_size": training.batch_rows > 1,
    }
    left = [way for way, helps in ways.items() if helps]
    return f"Try {', '.join(left) or 'a smaller model'}, or a lower pack.seq_len."
