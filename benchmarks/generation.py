"""The `generate` stage beside transformers' batched `generate` and vLLM, in float32 and with loading left out.

python -m benchmarks.generation [transformers] [vllm] [vllm_greedy]
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import vllm_peer
from benchmarks.common import SMALL, data, run_stages, timed, workspace, write_rows
from tokenkiln.models.open import open_engine
from tokenkiln.models.resident import keeping_models
from tokenkiln.preparation.sample_prompts import SourcePrompts
from tokenkiln.preparation.samples import Generated

LIMIT = 128
SAMPLING = {"n": 4, "temperature": 0.8, "top_p": 0.95}


class Stage:
    """The whole stage on the first GSM8K questions, each in the model's chat template."""

    def __init__(self, root: Path, count: int, sampling: dict[str, Any]) -> None:
        lines = data("eval/gsm8k_test.jsonl").read_bytes().splitlines()[:count]
        path = write_rows(root / "rows.jsonl", ({"prompt": json.loads(line)["question"]} for line in lines))
        writer = {"repo": SMALL, "dtype": "float32", "max_new_tokens": LIMIT} | sampling
        self.root, self.params = root, {"sources": {"s": {"path": path, "format": "prompt_answer", "generate": writer}}}
        planned = run_stages(root, self.params, "download")
        plan = planned.plans["generate", "s"].writer
        self.questions = SourcePrompts("s", plan, planned.ctx)
        self.prompts = [record.ids.tolist() for record in self.questions]
        self.folder = planned.ctx.locate_model(plan.model.origin)
        with open_engine(plan.model, planned.ctx, self.questions.tokenizer) as engine:
            engine.start()  # the model stays loaded

    def rate(self) -> float:
        """Generated tokens a second."""
        shutil.rmtree(self.root / "data/generated/s", ignore_errors=True)
        seconds, _ = timed(lambda: run_stages(self.root, self.params, "generate"))
        return json.loads((self.root / "data/generated/s/manifest.json").read_bytes())["tokens"] / seconds

    def texts(self) -> list[str]:
        rows = map(json.loads, Generated(self.root / "data/generated/s").row_lines())
        return [answer["message"]["content"] for row in rows for answer in row["questions"][0]["answers"]]


def _batched(model: Any, tokenizer: Any, prompts: list[list[int]], size: int) -> int:
    """`size` prompts of similar length at a time. Tokens count up to and with each sample's end token."""
    total, prompts = 0, sorted(prompts, key=len)
    options = {"do_sample": True, "temperature": SAMPLING["temperature"], "top_p": SAMPLING["top_p"], "top_k": 0}
    for start in range(0, len(prompts), size):
        batch = tokenizer.pad({"input_ids": prompts[start : start + size]}, padding_side="left", return_tensors="pt")
        ids = model.generate(**batch, max_new_tokens=LIMIT, num_return_sequences=SAMPLING["n"], **options)
        for row in ids[:, batch.input_ids.shape[1] :].tolist():
            total += row.index(tokenizer.eos_token_id) + 1 if tokenizer.eos_token_id in row else len(row)
    return total


def transformers(root: Path) -> None:
    ours = Stage(root, 32, SAMPLING)
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(SMALL, dtype=torch.float32),
        AutoTokenizer.from_pretrained(SMALL),
    )
    torch.manual_seed(0)
    their_rates = []
    for size in (8, 16, 32):
        seconds, tokens = timed(lambda size=size: _batched(model, tokenizer, ours.prompts, size))
        their_rates.append(tokens / seconds)
        print(f"  transformers, {size * SAMPLING['n']} rows at once: {their_rates[-1]:.1f} tokens/s", flush=True)
    _report("transformers", max(their_rates), ours.rate())


def _report(peer: str, theirs: float, ours: float) -> None:
    print(f"tokens/s: {peer} {theirs:.1f}, tokenkiln {ours:.1f}: {ours / theirs:.2f}x", flush=True)


def _beside_vllm(ours: Stage, sampling: dict[str, Any]) -> list[list[int]]:
    with vllm_peer.offline(ours.folder, "float32") as theirs:
        theirs(ours.prompts[:2], sampling | {"max_tokens": 4})
        seconds, outputs = theirs(ours.prompts, sampling | {"max_tokens": LIMIT})
    _report("vLLM", sum(map(len, outputs)) / seconds, ours.rate())
    return outputs


def vllm(root: Path) -> None:
    _beside_vllm(Stage(root, 32, SAMPLING), SAMPLING)


def vllm_greedy(root: Path) -> None:
    ours = Stage(root, 64, {})
    texts = [ours.questions.endings.read(tokens).text for tokens in _beside_vllm(ours, {"temperature": 0})]
    print(f"same texts: {sum(a == b for a, b in zip(texts, ours.texts(), strict=True))} of {len(texts)}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (transformers, vllm, vllm_greedy)}
    for name in sys.argv[1:] or parts:
        with workspace() as folder, keeping_models():
            parts[name](folder)
