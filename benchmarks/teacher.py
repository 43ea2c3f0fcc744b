"""The teacher stage on a CPU.

python -m benchmarks.teacher [xquad] [alpaca] [storage] [memory] [edit]
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenkiln.models import load_model
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from benchmarks.common import LARGE, SMALL, data, instructions, process, run_stages, timed, workspace, write_rows
from benchmarks.teacher_loop import matmul_rate, one_at_a_time, useful_flops
from tokenkiln import Workspace
from tokenkiln.inference.forest import Forest, lexical_order
from tokenkiln.loading.loss import sparse_kl
from tokenkiln.logits.compute import Teacher
from tokenkiln.logits.sharding import shards

PREPARE = ("download", "tokenizer", "format")


def _plain(repo: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(repo, dtype=torch.float32).eval()


def _speed(root: Path, source: dict[str, Any]) -> None:
    """Loading the model is left out on both sides, and the loop is given its ids for free."""
    resolved = run_stages(root, {"sources": {"s": source}, "teachers": {"t": {"repo": SMALL}}}, *PREPARE)
    plan, examples = resolved.plans["logits", "t-s"].scoring, Workspace(root).examples("s")
    plain, ids = _plain(SMALL), [example.tokens.tolist() for example in examples]
    model = load_model(plan.model, resolved.site.locate(plan.model.origin), resolved.site.runtime)
    teacher = Teacher("t", model, plan.storing, model.vocab_size, None)
    one_at_a_time(plain, ids[:2], 100)
    loop, _ = timed(lambda: one_at_a_time(plain, ids, 100))
    works = shards(examples, plan, model.vocab_size)
    ours, _ = timed(lambda: teacher.run(works, lambda work, content: (root / work.file).write_bytes(content)))
    inputs = [example.tokens[: np.flatnonzero(example.mask)[-1]] for example in examples]
    distinct = len(Forest.grow([inputs[i] for i in lexical_order(inputs)]).tokens)
    achieved = useful_flops(plain, distinct, examples.manifest["targets"]) / ours
    rate = matmul_rate(torch.device("cpu"), torch.float32)
    print(
        f"{len(examples)} examples, {len(examples.tokens):,} tokens, {distinct:,} distinct: "
        f"loop {loop:.1f} s, tokenkiln {ours:.1f} s"
    )
    print(f"  {loop / ours:.2f}x; {achieved / 1e9:.0f} of {rate / 1e9:.0f} GFLOP/s, {achieved / rate:.0%}")


def xquad(root: Path) -> None:
    """Every tenth passage, with all of its questions."""
    passages = [
        passage
        for article in json.loads(data("context_qa/xquad.en.json").read_bytes())["data"]
        for passage in article["paragraphs"]
    ]
    (root / "xquad.json").write_text(json.dumps({"data": [{"paragraphs": passages[5::10]}]}))
    _speed(root, {"path": "xquad.json", "format": "context_qa"})


def alpaca(root: Path) -> None:
    _speed(root, {"path": str(data("alpaca/alpaca_en_demo.json")), "format": "alpaca", "limit": 50})


def storage(root: Path) -> None:
    """The error is the relative L2 error of the gradient on the student's logits, against full distillation."""
    source = {"path": str(data("alpaca/alpaca_en_demo.json")), "format": "alpaca", "limit": 40}
    run_stages(
        root,
        {"sources": {"s": source}, "teachers": {"t": {"repo": LARGE, "top_k": 128, "min_prob": 0.001}}},
        *PREPARE,
        "logits",
    )
    examples, stored = Workspace(root).examples("s"), Workspace(root).teacher("t", "s")
    models, error, norm = (_plain(LARGE), _plain(SMALL)), 0.0, 0.0
    for example, rows in zip(examples, stored, strict=True):
        with torch.no_grad():
            teacher, student = (
                model(torch.tensor([example.tokens.tolist()])).logits[0, np.flatnonzero(example.mask) - 1]
                for model in models
            )
        ids, logprobs = rows.dense(128)
        sparse_kl(student.requires_grad_(), torch.tensor(ids.astype(np.int64)), torch.tensor(logprobs)).sum().backward()
        full = student.detach().softmax(-1) - teacher.softmax(-1)
        error, norm = error + float((student.grad - full).square().sum()), norm + float(full.square().sum())
    n_bytes, targets = sum(path.stat().st_size for path in stored.path.iterdir()), stored.manifest["targets"]
    print(f"{targets:,} targets: {n_bytes / targets:.1f} bytes each, gradient error {(error / norm) ** 0.5:.2%}")


def _tiny_teacher(root: Path, rows: list[dict[str, str]]) -> dict[str, Any]:
    """A small model, so that the stage's own memory is not hidden by the weights'."""
    if not (root / "tiny").exists():
        shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
        LlamaForCausalLM(LlamaConfig(vocab_size=99, max_position_embeddings=8192, **shape)).save_pretrained(
            root / "tiny"
        )
    sources = {"s": {"path": write_rows(root / "rows.jsonl", rows), "format": "alpaca"}}
    teachers = {"t": {"path": "tiny", "top_k": 32}}
    return {"tokenizer": {"char": True}, "template": "instruction", "sources": sources, "teachers": teachers}


def _ascii_rows(count: int) -> list[dict[str, str]]:
    return [
        {key: text.encode("ascii", "ignore").decode()[:300] for key, text in row.items()} for row in instructions(count)
    ]


def memory(root: Path) -> None:
    for count in (1000, 10_000):
        run_stages(root, _tiny_teacher(root, _ascii_rows(count)), *PREPARE)
        print(f"{count:,} rows: peak {process(root, 'stages.logits', 't-s')[1] / 1e6:.0f} MB")


def edit(root: Path) -> None:
    """The share of rows in shards whose key changes, which are the ones that the stage computes."""
    rows, rng = _ascii_rows(10_000), random.Random(0)

    def keys(version: list[dict[str, str]]) -> dict[str, int]:
        plan = run_stages(root, _tiny_teacher(root, version), *PREPARE).plans["logits", "t-s"].scoring
        return {work.file: len(work.rows) for work in shards(Workspace(root).examples("s"), plan, 99)}

    before, shares = keys(rows), []
    for i in rng.sample(range(len(rows)), 20):
        after = keys([*rows[:i], rows[i] | {"output": "Edited."}, *rows[i + 1 :]])
        shares.append(sum(n for key, n in after.items() if key not in before) / sum(after.values()))
    print(f"one row of 10,000 edited, 20 times: mean {np.mean(shares):.2%}, worst {max(shares):.2%} recomputed")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (xquad, alpaca, storage, memory, edit)}
    for name in sys.argv[1:] or parts:
        with workspace() as folder:
            parts[name](folder)
