"""The teacher stage on a CPU.

python -m benchmarks.teacher [xquad] [alpaca] [windows] [storage] [memory] [edit]
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from benchmarks.architectures import build
from benchmarks.common import LARGE, SMALL, data, instructions, process, run_stages, timed, workspace, write_rows
from benchmarks.teacher_loop import matmul_rate, one_at_a_time, useful_flops
from tokenkiln import Workspace
from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.distill.compute import ShardMaker
from tokenkiln.distill.sharding import shards
from tokenkiln.models.inference.forest import Forest, lexical_order
from tokenkiln.models.inference.requests import Request
from tokenkiln.models.inference.routes import fastest
from tokenkiln.models.inference.scoring import ScoringPass
from tokenkiln.models.open import open_engine
from tokenkiln.training.loss import sparse_kl

PREPARE = ("download", "tokenizer", "format")


def _plain(repo: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(repo, dtype=torch.float32).eval()


class TeacherPass:
    """The stage's own work on one source, from its examples to its shards' files, with the model loaded."""

    def __init__(self, root: Path, source: dict[str, Any], teacher: dict[str, Any], runtime: Any = None) -> None:
        params = {"sources": {"s": source}, "teachers": {"t": {"repo": SMALL} | teacher}, "runtime": runtime or {}}
        planned = run_stages(root, params, *PREPARE)
        self.plan, self.ctx = planned.plans["logits", "t-s"].scoring, planned.ctx
        self.examples, self._tokenizer = Workspace(root).examples("s"), Tokenizer(root / "data/tokenizer")
        self.engine: Any = open_engine(self.plan.model, self.ctx, self._tokenizer)
        self.engine.start(self.plan.storing.top_k).report("teacher")
        inputs = [example.tokens[: np.flatnonzero(example.mask)[-1]] for example in self.examples]
        self._distinct = len(Forest.grow([inputs[i] for i in lexical_order(inputs)]).tokens)

    def run(self) -> None:
        vocab_size = self._tokenizer.vocab_size
        ShardMaker(self.engine, self.plan.storing, vocab_size).run(
            shards(self.examples, self.plan, vocab_size),
            lambda work, content: (self.ctx.root / work.file).write_bytes(content),
        )

    def describe(self) -> str:
        return f"{len(self.examples)} examples, {len(self.examples.tokens):,} tokens, {self._distinct:,} distinct"

    def share(self, seconds: float) -> str:
        model = self.engine.model.model
        achieved = useful_flops(model, self._distinct, self.examples.manifest.targets) / seconds
        rate = matmul_rate(torch.device("cpu"), model.dtype)
        return f"{achieved / 1e9:.0f} of {rate / 1e9:.0f} GFLOP/s, {achieved / rate:.0%}"


def xquad_questions(root: Path) -> dict[str, Any]:
    """Every tenth passage, with all of its questions."""
    articles = json.loads(data("context_qa/xquad.en.json").read_bytes())["data"]
    passages = [passage for article in articles for passage in article["paragraphs"]]
    (root / "xquad.json").write_text(json.dumps({"data": [{"paragraphs": passages[5::10]}]}))
    return {"path": "xquad.json", "format": "context_qa"}


def alpaca_rows(count: int) -> dict[str, Any]:
    return {"path": str(data("alpaca/alpaca_en_demo.json")), "format": "alpaca", "limit": count}


def _speed(root: Path, source: dict[str, Any]) -> None:
    """Loading the model is left out on both sides, and the loop is given its ids for free."""
    ours = TeacherPass(root, source, {})
    plain, ids = _plain(SMALL), [example.tokens.tolist() for example in ours.examples]
    one_at_a_time(plain, ids[:2], 100)
    loop, _ = timed(lambda: one_at_a_time(plain, ids, 100))
    seconds, _ = timed(ours.run)
    print(f"{ours.describe()}: loop {loop:.1f} s, tokenkiln {seconds:.1f} s")
    print(f"  {loop / seconds:.2f}x; {ours.share(seconds)}")


def xquad(root: Path) -> None:
    _speed(root, xquad_questions(root))


def alpaca(root: Path) -> None:
    _speed(root, alpaca_rows(50))


def windows(root: Path) -> None:
    """Contexts of four windows with five questions each, as in XQuAD, on the forest route and on the padded one."""
    rng, requests = np.random.default_rng(0), []
    for context in rng.integers(2, 4096, (12, 4 * 128)):
        for question, answer in zip(rng.integers(10, 30, 5), rng.integers(3, 12, 5), strict=True):
            tokens = np.append(context, rng.integers(2, 4096, question + answer))
            requests.append(Request(tokens, np.arange(len(tokens) - answer, len(tokens))))
    shape = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "sliding_window": 128}
    shape |= {"num_hidden_layers": 4, "max_position_embeddings": 1024, "initializer_range": 0.05}
    for name in ("gemma3", "gpt_oss"):
        build(name, **shape, layer_types=["sliding_attention", "full_attention"] * 2).save_pretrained(root / name)
        model, best, scores = fastest(_plain(str(root / name))), {}, {}
        for route in ("padded", "forest") * 3:
            model.route = route
            seconds, scores[route] = timed(lambda model=model: ScoringPass(model).submit(requests, 100)())
            best[route] = min(seconds, best.get(route, seconds))
        apart = np.abs(scores["padded"].logprobs - scores["forest"].logprobs).max()
        print(
            f"{name}: padded {best['padded']:.2f} s, forest {best['forest']:.2f} s: "
            f"{best['padded'] / best['forest']:.2f}x; largest difference {apart:.1g}"
        )


def storage(root: Path) -> None:
    """The error is the relative L2 error of the gradient on the student's logits, against full distillation."""
    source = alpaca_rows(40)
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
    n_bytes, targets = sum(path.stat().st_size for path in stored.path.iterdir()), stored.manifest.targets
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
    parts = {part.__name__: part for part in (xquad, alpaca, windows, storage, memory, edit)}
    for name in sys.argv[1:] or parts:
        with workspace() as folder:
            parts[name](folder)
