"""Carrying a teacher's distributions over to another tokenizer: its speed, and what storing only the top k costs.

python -m benchmarks.projection [speed] [error]
"""

import json
import sys
import tempfile
import tracemalloc
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.common import LARGE, data, run_stages, timed, workspace
from tokenkiln import Workspace
from tokenkiln.distill.entries import Targets, TeacherRows
from tokenkiln.distill.projecting import ShardProjection
from tokenkiln.distill.projection import Projected, Projector
from tokenkiln.distill.reuse import PartialShards
from tokenkiln.distill.view import has_row, links_of
from tokenkiln.distill.viewing import teachers_view
from tokenkiln.training.loss import sparse_kl

GPT2 = "openai-community/gpt2"
STAGES = ("tokenizer", "download", "generate", "format")
FILES = {"alpaca": "alpaca/alpaca_en_demo.json", "code": "alpaca/code_alpaca_2k.json"}


def _params(tokenizer: dict[str, str], rows: int) -> dict[str, Any]:
    sources = {name: {"path": str(data(file)), "format": "alpaca", "limit": rows} for name, file in FILES.items()}
    teachers = {"t": {"repo": LARGE, "top_k": 100}}
    settings = {"template": "instruction", "format": {"max_tokens": 1024}}
    return settings | {"tokenizer": tokenizer, "sources": sources, "teachers": teachers}


def _time(projection: ShardProjection) -> tuple[float, float, int]:
    """Seconds for the first run, which builds the trie, and for a second; and the bytes that a third allocates."""

    def project() -> None:
        with tempfile.TemporaryDirectory() as folder:
            projection.store(PartialShards(Path(folder)), "projection")

    first, again = timed(project)[0], timed(project)[0]
    tracemalloc.start()
    project()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return first, again, peak


def speed(root: Path) -> None:
    """From the teacher's stored shards to the student's, which takes one core. Only the first run loads the teacher."""
    students = {name: {"path": str(data(f"tokenizers/{name}"))} for name in ("qwen2", "phi3_mini")}
    for name, tokenizer in ({"gpt2": {"repo": GPT2}} | students).items():
        planned = run_stages(root, _params(tokenizer, 60), *STAGES, "logits")
        for source in FILES:
            plan, examples = planned.plans["logits", f"t-{source}"], Workspace(root).examples(source)
            logits = Workspace(root).teacher("t", source)
            with teachers_view(plan, planned.ctx, examples) as viewing:
                size = viewing.pair.student.tokenizer.vocab_size
                first, again, peak = _time(ShardProjection(logits.own, viewing, examples, plan.scoring, size))
            made = logits.manifest
            print(
                f"{name}, {source}: {made.targets / again:,.0f} targets a second after {first - again:.1f} s, "
                f"{peak / 1e6:.0f} MB; {made.taught_targets / made.targets:.1%} of {made.targets:,} have a row",
                json.dumps(made.without_row),
                flush=True,
            )


def _gradient(logits: torch.Tensor, projected: Projected, labels: np.ndarray) -> torch.Tensor:
    """The gradient of the forward KL on the student's logits. A target without a row takes cross-entropy."""
    logits, taught = logits.clone().requires_grad_(), torch.tensor(projected.ids[:, 0] >= 0)
    ids, logprobs = torch.tensor(projected.ids).long().clamp(min=0), torch.tensor(projected.logprobs)
    loss = torch.nn.functional.cross_entropy(logits[~taught], torch.tensor(labels)[~taught], reduction="sum")
    (loss + sparse_kl(logits[taught], ids[taught], logprobs[taught]).sum()).backward()
    return logits.grad


@torch.no_grad()
def _logits(model: Any, sequence: Any) -> torch.Tensor:
    return model(torch.tensor([sequence.tokens.tolist()])).logits[0, np.flatnonzero(sequence.mask) - 1]


def error(root: Path) -> None:
    """The relative L2 error of GPT-2's gradient, against the projection of SmolLM2's whole distributions."""
    planned = run_stages(root, _params({"repo": GPT2}, 20), *STAGES)
    teacher, student = (
        AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval() for name in (LARGE, GPT2)
    )
    for source in FILES:
        examples, sums = Workspace(root).examples(source), {k: np.zeros(6) for k in (20, 100, 500)}
        with teachers_view(planned.plans["logits", f"t-{source}"], planned.ctx, examples) as viewing:
            size = student.config.vocab_size
            projectors = {k: Projector(viewing.pair, size, k) for k in (size, *sums)}
            for index, example in enumerate(examples):
                links = links_of(viewing.sequences, examples, range(index, index + 1))
                labels = example.tokens[example.mask == 1].astype(np.int64)[has_row(links)]
                logits, links = _logits(student, example)[has_row(links)], links[has_row(links)]
                sequence = viewing.sequences[index]
                real, logprobs = (
                    sequence.tokens[sequence.mask == 1].astype(np.int64),
                    _logits(teacher, sequence).log_softmax(1),
                )
                ranked, actual = logprobs.sort(descending=True), logprobs[range(len(real)), real].numpy()
                whole = TeacherRows(ranked.indices.numpy(), ranked.values.numpy(), real, actual, is_complete=True)
                rows = links["row"].astype(np.int64)
                is_special = np.isin(real[rows], list(viewing.tokenizer.markup))
                targets = Targets(labels, rows, links["cut"].astype(np.int64), links["kind"], is_special)
                full = projectors[size].project(whole, targets)
                expected = _gradient(logits, full, labels)
                for k, total in sums.items():
                    top = replace(
                        whole,
                        ids=whole.ids[:, :k],
                        logprobs=whole.logprobs[:, :k].astype(np.float16),
                        is_complete=False,
                    )
                    projected = projectors[k].project(top, targets)
                    errors, norms = (
                        (_gradient(logits, projected, labels) - expected).square().sum(1),
                        expected.square().sum(1),
                    )
                    taught = projected.ids[:, 0] >= 0
                    total += [
                        errors.sum(),
                        norms.sum(),
                        errors[taught].sum(),
                        norms[taught].sum(),
                        taught.sum(),
                        (full.ids[:, 0] >= 0).sum(),
                    ]
        for k, (error, norm, error_of_rows, norm_of_rows, rows, full_rows) in sums.items():
            print(
                f"{source}, top {k}: gradient error {(error_of_rows / norm_of_rows) ** 0.5:.2%} on its rows, and "
                f"{(error / norm) ** 0.5:.2%} on all targets; rows for {rows / examples.manifest.targets:.1%} of "
                f"{examples.manifest.targets:,} targets, against {full_rows / examples.manifest.targets:.1%}",
                flush=True,
            )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, error)}
    for name in sys.argv[1:] or parts:
        with workspace() as folder:
            parts[name](folder)
