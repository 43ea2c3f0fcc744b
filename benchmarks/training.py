"""A training step: the head and loss beside full logits, and DistillationTrainer beside TRL's SFTTrainer.

python -m benchmarks.training [loss] [trl] [trl_toy]

Each side runs in a process of its own, in float32. Linux only, since it resets the kernel's record of peak memory.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers

from benchmarks.common import SMALL, run_stages, timed, workspace
from benchmarks.full_logits import full_logits_loss, random_batch
from benchmarks.teacher import alpaca_rows
from tokenkiln import DistillationTrainer, Workspace
from tokenkiln.cli.export import export_rows
from tokenkiln.training.chunked_loss import StudentPass
from tokenkiln.training.exports.base import Selection
from tokenkiln.training.loss import Objective


def _memory(name: str) -> float:
    return int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1e3


def measured(work: Callable[[], float]) -> None:
    Path("/proc/self/clear_refs").write_text("5")
    before, seconds = _memory("VmRSS"), work()
    print(json.dumps({"seconds": seconds, "peak": _memory("VmHWM"), "rise": _memory("VmHWM") - before}))


def _toy(vocab: int) -> Any:
    torch.manual_seed(0)
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=vocab, tie_word_embeddings=True, **shape)
    return transformers.AutoModelForCausalLM.from_config(config)


def _loss_side(side: str) -> None:
    """Full logits for 8,192 targets would take over 30 GB, so that side takes them in 8 passes."""
    model, student_pass = (toy := _toy(151_936)), StudentPass(toy)

    def step() -> None:
        if side == "chunks":
            student_pass(model, random_batch(8, 1025, 151_936, 100), Objective(), None)[0].backward()
        for _ in range(8 if side == "full" else 0):
            full_logits_loss(model, random_batch(1, 1025, 151_936, 100), 0.5).backward()

    measured(lambda: timed(step)[0])


class _Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        self.ends.append(time.perf_counter())


def _trainer_side(side: str, size: str, root: str) -> None:
    """Both train on the same packed rows in the same order, with cross-entropy and no activation checkpointing."""
    import datasets
    from trl import SFTConfig, SFTTrainer

    model = _toy(49_152) if size == "toy" else transformers.AutoModelForCausalLM.from_pretrained(SMALL, dtype="float32")
    clock, rows = _Clock(), 4 if size == "toy" else 1
    options = {"max_steps": 4, "per_device_train_batch_size": rows, "use_cpu": True, "bf16": False, "report_to": "none"}
    options |= {"gradient_checkpointing": False, "save_strategy": "no", "output_dir": tempfile.mkdtemp(dir=root)}
    options |= {"learning_rate": 5e-5}  # their defaults differ
    if side == "trl":
        config = SFTConfig(packing=False, padding_free=True, max_length=None, **options)
        given = {"train_dataset": datasets.load_from_disk(f"{root}/export"), "callbacks": [clock]}
        trainer = SFTTrainer(model, config, processing_class=transformers.AutoTokenizer.from_pretrained(SMALL), **given)
    else:
        arguments = transformers.TrainingArguments(**options)
        trainer = DistillationTrainer(model, arguments, train_dataset=Workspace(root).dataset(), callbacks=[clock])

    def steps() -> float:
        print(f"  {side}: mean loss {trainer.train().training_loss:.4f}", file=sys.stderr)
        return median(b - a for a, b in pairwise(clock.ends))

    measured(steps)


def in_a_process(module: str, function: str, *arguments: str) -> None:
    code = f"import sys, {module} as t; t.{function}(*sys.argv[1:])"
    output = subprocess.run([sys.executable, "-c", code, *arguments], stdout=subprocess.PIPE, check=True).stdout
    figures = json.loads(output.splitlines()[-1])
    text = "{seconds:.1f} s; a peak of {peak:,.0f} MB, {rise:,.0f} MB more than before the first step"
    print(f"{' '.join(arguments[:2])}: {text.format(**figures)}", flush=True)


def loss(root: Path) -> None:
    for side in ("full", "chunks"):
        in_a_process("benchmarks.training", "_loss_side", side)


def _beside_trl(root: Path, size: str, seq_len: int) -> None:
    params = {"sources": {"s": alpaca_rows(400)}, "pack": {"seq_len": seq_len, "val_fraction": 0}}
    run_stages(root, params, "tokenizer", "download", "format", "pack")
    export_rows(root, Selection(Workspace(root), "train", None, None, True), "trl", root / "export")
    for side in ("trl", "tokenkiln"):
        in_a_process("benchmarks.training", "_trainer_side", side, size, str(root))


def trl(root: Path) -> None:
    _beside_trl(root, "135M", 1024)


def trl_toy(root: Path) -> None:
    _beside_trl(root, "toy", 2048)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (loss, trl, trl_toy)}
    for name in sys.argv[1:] or parts:
        with workspace() as folder:
            parts[name](folder)
