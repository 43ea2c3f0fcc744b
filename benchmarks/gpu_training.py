"""Training steps for the GPU check."""

import copy
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.nn.utils import parameters_to_vector

from benchmarks.architectures import VOCAB, build
from benchmarks.full_logits import full_logits_loss, random_batch
from benchmarks.gpu_checks import Result
from benchmarks.teacher_loop import seconds
from tokenkiln.models.inference.attention import BlockAttention
from tokenkiln.models.inference.flash import FlashAttention
from tokenkiln.models.loading import pick_dtype
from tokenkiln.training import trainer as ours
from tokenkiln.training.chunked_loss import StudentPass
from tokenkiln.training.loss import Objective
from tokenkiln.training.trainer import DistillationTrainer
from tokenkiln.training.tree_attention import TreeAttention


def _gradient(model: Any, loss: torch.Tensor) -> torch.Tensor:
    trained = [part for part in model.parameters() if part.requires_grad]
    return torch.cat([part.flatten().float() for part in torch.autograd.grad(loss, trained, materialize_grads=True)])


def _arguments(folder: str, device: torch.device, half: torch.dtype, **options: Any) -> Any:
    precision = {"bf16": half == torch.bfloat16, "fp16": half == torch.float16, "use_cpu": device.type == "cpu"}
    quiet = {"logging_steps": 1, "report_to": "none", "disable_tqdm": True, "save_strategy": "no"}
    return transformers.TrainingArguments(folder, **precision, **quiet, **options)


def check_training(name: str, device: torch.device, lora: bool) -> Result:
    """Under autocast, the chunked gradient may be twice as far from float32 as that of full logits."""
    half = pick_dtype("auto", device) if device.type == "cuda" else torch.bfloat16
    model, batch = build(name).to(device), random_batch(2, 40, VOCAB, 8, prompt=5)
    if lora:
        model = get_peft_model(model, LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
    on_device = {key: value.to(device) for key, value in batch.items()}
    exact = _gradient(model, full_logits_loss(model, on_device, 0.5))
    model = copy.deepcopy(model)
    for part in model.parameters():
        part.data = part.data if part.requires_grad else part.data.to(half)
    student_pass = StudentPass(model)
    with torch.autocast(device.type, half):
        losses = full_logits_loss(model, on_device, 0.5), student_pass(model, on_device, Objective(), None)[0]
    full, chunked = (float((_gradient(model, loss) - exact).norm() / exact.norm()) for loss in losses)
    with tempfile.TemporaryDirectory() as folder:
        arguments = _arguments(folder, device, half, max_steps=8, learning_rate=3e-3)
        trainer = DistillationTrainer(model, arguments, lambda _: batch, train_dataset=[{}])
        trainer.train()
    steps = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    ok = student_pass.chunked and chunked <= 2 * full + 1e-4 and steps[-1] < steps[0]
    return {"ok": ok, "gradient_errors": {"full logits": full, "chunks": chunked}, "losses": steps}


def packed_batch(rows: int, lengths: list[int], vocab: int, k: int) -> dict[str, torch.Tensor]:
    """Each row holds examples of these lengths, in an order of its own."""
    batch = random_batch(rows, sum(lengths), vocab, k)
    orders = [lengths[row % len(lengths) :] + lengths[: row % len(lengths)] for row in range(rows)]
    positions = torch.stack([torch.cat([torch.arange(length) for length in order]) for order in orders])
    return batch | {"position_ids": positions, "labels": batch["labels"].masked_fill(positions == 0, -100)}


def _kernel_for(device: torch.device) -> AbstractContextManager[object]:
    """A CPU has no FlashAttention, so the smoke run puts torch's portable attention in its place."""
    if device.type == "cuda":
        return nullcontext()
    return patch.object(FlashAttention, "attend", BlockAttention.attend)


def _one_at_a_time(model: Any, batch: dict[str, torch.Tensor]) -> torch.Tensor:
    """The mean cross-entropy of a packed batch, with a plain forward pass for each example."""
    starts = (batch["position_ids"].flatten() == 0).nonzero()[1:, 0].tolist()
    examples = batch["input_ids"].flatten().tensor_split(starts)
    logits = torch.cat([model(input_ids=ids[None], use_cache=False).logits[0, :-1] for ids in examples])
    return torch.nn.functional.cross_entropy(logits.float(), torch.cat([ids[1:] for ids in examples]))


def check_packed_attention(name: str, device: torch.device) -> Result:
    """A step of the trainer, with checkpointing, may be twice as far from float32 as plain passes under autocast."""
    if device.type == "cuda" and pick_dtype("auto", device) != torch.bfloat16:
        return {"ok": True, "uses_kernel": False}  # FlashAttention needs Ampere, as bfloat16 does
    half = torch.bfloat16
    changes = {"router_aux_loss_coef": 0.0} if "moe" in name else {}
    model, batch = build(name, initializer_range=0.1, **changes).to(device), packed_batch(2, [45, 2, 17, 30], VOCAB, 8)
    is_shared = batch["position_ids"] < 12  # so that the examples make one tree
    batch["input_ids"] = torch.where(is_shared, batch["position_ids"] + 2, batch["input_ids"])
    batch["labels"] = batch["input_ids"].masked_fill(batch["position_ids"] == 0, -100)
    on_device = {key: value.to(device) for key, value in batch.items()}
    exact = _gradient(model, _one_at_a_time(model, on_device))
    with torch.autocast(device.type, half):
        loss = _one_at_a_time(model, on_device)
    plain, before = _gradient(model, loss), parameters_to_vector(model.parameters()).detach()
    anywhere = patch.object(ours, "KERNEL_DEVICES", (device.type,))
    with tempfile.TemporaryDirectory() as folder, _kernel_for(device), anywhere:
        # With these, the step is the gradient itself.
        step = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}
        arguments = _arguments(folder, device, half, gradient_checkpointing=True, **step)
        trainer = DistillationTrainer(model, arguments, lambda _: batch, train_dataset=[{}], alpha=0)
        trainer.train()
    packed = before - parameters_to_vector(model.parameters()).detach()
    errors = {"plain": plain, "packed": packed}
    errors = {label: float((found - exact).norm() / exact.norm()) for label, found in errors.items()}
    uses_kernel = bool(trainer.tree_attention and trainer.tree_attention.kernel_dtype)
    ok = uses_kernel and errors["packed"] <= 2 * errors["plain"] + 1e-3
    return {"ok": ok, "uses_kernel": uses_kernel, "gradient_errors": errors}


def measure_packed_attention(shape: dict[str, Any], device: torch.device, length: int) -> Result:
    """A forward and a backward pass over one sequence of 16 examples, with the kernel and with a dense mask."""
    if device.type == "cuda" and pick_dtype("auto", device) != torch.bfloat16:
        return {"ok": True, "uses_kernel": False}
    half = torch.bfloat16
    with device:
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**shape), dtype=half)
    batch = packed_batch(1, [length // 16] * 16, shape["vocab_size"], 100)
    batch, student_pass = {key: value.to(device) for key, value in batch.items()}, StudentPass(model)

    def step(attention: TreeAttention | None) -> None:
        with attention.over(batch) if attention else nullcontext(batch) as given:
            student_pass(model, given, Objective(), None).loss.backward()
        model.zero_grad()

    with _kernel_for(device):
        (kernel := TreeAttention(model)).use_kernel(device, half)
        sides = {"variable length": kernel, "dense mask": None}
        return {"ok": True} | {label: _measured(partial(step, side), device) for label, side in sides.items()}


def _measured(step: Callable[[], None], device: torch.device) -> Result:
    step()
    if on_cuda := device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    taken = seconds(step, device)
    return {"seconds": taken, "peak_gb": torch.cuda.max_memory_allocated(device) / 1e9 if on_cuda else None}


def measure_training(shape: dict[str, Any], device: torch.device, rows: int, length: int) -> Result:
    """A forward and a backward pass over float32 weights under autocast, as the train stage makes them."""
    with device:
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**shape))
    batch = {key: value.to(device) for key, value in random_batch(rows, length, shape["vocab_size"], 100).items()}
    student_pass, on_cuda = StudentPass(model), device.type == "cuda"

    def step(chunked: bool) -> None:
        with torch.autocast(device.type, pick_dtype("auto", device), enabled=on_cuda):
            loss = student_pass(model, batch, Objective(), None)[0] if chunked else full_logits_loss(model, batch, 0.5)
        loss.backward()
        model.zero_grad()

    sides = {"chunks": True, "full logits": False}
    return {"ok": student_pass.chunked} | {label: _measured(partial(step, on), device) for label, on in sides.items()}
