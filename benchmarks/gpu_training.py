"""Training steps for the GPU check."""

import copy
import tempfile
from functools import partial
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model

from benchmarks.architectures import VOCAB, build
from benchmarks.full_logits import full_logits_loss, random_batch
from benchmarks.gpu_checks import Result
from benchmarks.teacher_loop import seconds
from tokenkiln.models.loading import pick_dtype
from tokenkiln.training.chunked_loss import StudentPass
from tokenkiln.training.loss import Objective
from tokenkiln.training.trainer import DistillationTrainer


def _gradient(model: Any, loss: torch.Tensor) -> torch.Tensor:
    trained = [part for part in model.parameters() if part.requires_grad]
    return torch.cat([part.flatten().float() for part in torch.autograd.grad(loss, trained)])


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
        precision = {"bf16": half == torch.bfloat16, "fp16": half == torch.float16, "use_cpu": device.type == "cpu"}
        options = {"max_steps": 8, "learning_rate": 3e-3, "logging_steps": 1, "report_to": "none", "disable_tqdm": True}
        arguments = transformers.TrainingArguments(folder, save_strategy="no", **precision, **options)
        trainer = DistillationTrainer(model, arguments, lambda _: batch, train_dataset=[{}])
        trainer.train()
    steps = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    ok = student_pass.chunked and chunked <= 2 * full + 1e-4 and steps[-1] < steps[0]
    return {"ok": ok, "gradient_errors": {"full logits": full, "chunks": chunked}, "losses": steps}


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

    result: Result = {"ok": student_pass.chunked}
    for label, chunked in (("chunks", True), ("full logits", False)):
        step(chunked)
        if on_cuda:
            torch.cuda.reset_peak_memory_stats(device)
        taken = seconds(partial(step, chunked), device)
        result[label] = {
            "seconds": taken,
            "peak_gb": torch.cuda.max_memory_allocated(device) / 1e9 if on_cuda else None,
        }
    return result
