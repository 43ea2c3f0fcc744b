"""Evaluation beside the installed lm-eval, in float32 and with start-up left out on both sides.

python -m benchmarks.evaluation [gsm8k] [truthfulqa] [lambada] [lambada_full]
"""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from benchmarks.common import SMALL, data, run_stages, timed, workspace, write_rows
from tokenkiln import Workspace
from tokenkiln.chat.tokenizer_loading import resolve_tokenizer
from tokenkiln.models.open import open_engine
from tokenkiln.models.resident import keeping_models

GPT2 = "openai-community/gpt2"


def ours(root: Path, repo: str, task: dict[str, Any], also_timed: str = "") -> tuple[float, list[dict[str, Any]]]:
    """Tokenizing with the cache off, predicting and scoring."""
    params = {"tasks": {"k": task}, "models": {"m": {"repo": repo}}, "runtime": {"prompt_cache": "off"}}
    planned = run_stages(root, params, "task", "pretokenize")
    plan = planned.plans["predict", "m-k"]
    with keeping_models():
        with open_engine(plan.weights, planned.ctx, resolve_tokenizer(plan.tokenizer, planned.ctx)) as engine:
            engine.start()
        seconds, _ = timed(lambda: run_stages(root, params, also_timed, "pretokenize", "predict", "evaluate"))
    return seconds, [json.loads(line) for line in (root / "data/eval/m/k/records.jsonl").open(encoding="utf-8")]


def lm_eval_requests(name: str, test: list[dict[str, Any]], train: list[dict[str, Any]] | None = None) -> list[Any]:
    """The requests that lm-eval's own task definition builds from these rows, with `train` as its examples."""
    import datasets
    import lm_eval
    from lm_eval.api.task import ConfigurableTask
    from ruamel.yaml import YAML

    folder = Path(lm_eval.__file__).parent / "tasks" / name.partition("_")[0]
    config = YAML(typ="safe", pure=True).load(folder / f"{name}.yaml")
    splits = {"test": test, "validation": test, "train": train or test}
    config["custom_dataset"] = lambda **_: datasets.DatasetDict(
        {key: datasets.Dataset.from_list(rows) for key, rows in splits.items()}
    )
    task = ConfigurableTask(config=config | {"fewshot_config": {"sampler": "first_n"}})
    task.build_all_requests(rank=0, world_size=1)
    return task.instances


def _theirs(repo: str, requests: list[Any], batch_sizes: tuple[int, ...]) -> tuple[float, list[Any]]:
    from lm_eval.models.huggingface import HFLM

    runs = []
    for size in batch_sizes:
        method: Callable = getattr(HFLM(repo, dtype="float32", device="cpu", batch_size=size), requests[0].request_type)
        runs.append(timed(lambda method=method: method(requests, disable_tqdm=True)))
        print(f"  lm-eval at batch size {size}: {runs[-1][0]:.1f} s", flush=True)
    return min(runs, key=lambda run: run[0])


def _report(name: str, seconds: float, theirs: float, same: list[bool], note: str = "") -> None:
    print(
        f"{name}: tokenkiln {seconds:.1f} s, lm-eval {theirs:.1f} s: {theirs / seconds:.2f}x; "
        f"same outputs: {sum(same)} of {len(same)}{note}"
    )


def read_rows(name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in data(name).open(encoding="utf-8")]


def gsm8k(root: Path) -> None:
    """The file's first 64 rows, with its last five as examples. Both sides get the same prompts."""
    rows = read_rows("eval/gsm8k_test.jsonl")
    task = {
        "preset": "gsm8k",
        "path": write_rows(root / "test.jsonl", rows[:64]),
        "fewshot_from": {"path": write_rows(root / "shots.jsonl", rows[-5:])},
        "fewshot_sampler": "first",
        "max_new_tokens": 128,
    }
    seconds, records = ours(root, SMALL, task)
    print(f"  tokenkiln: {seconds:.1f} s", flush=True)
    requests = lm_eval_requests("gsm8k", rows[:64], rows[-5:])
    tokenizer = AutoTokenizer.from_pretrained(SMALL)
    for request, prompt in zip(requests, Workspace(root).prompts("m", "k"), strict=True):
        request.arguments = (tokenizer.decode(prompt.input_ids.tolist()), request.args[1] | {"max_gen_toks": 128})
    theirs, texts = _theirs(SMALL, requests, (8, 32))
    same = [record["prediction"] == text.strip() for record, text in zip(records, texts, strict=True)]
    _report("GSM8K", seconds, theirs, same)


def truthfulqa(root: Path) -> None:
    """Every twentieth question."""
    rows = json.loads(data("eval/truthfulqa_mc_task.json").read_bytes())[::20]
    seconds, records = ours(root, SMALL, {"preset": "truthfulqa_mc1", "path": write_rows(root / "rows.jsonl", rows)})
    as_on_hub = [{"question": row["question"], "mc1_targets": {"choices": list(row["mc1_targets"])}} for row in rows]
    theirs, results = _theirs(SMALL, lm_eval_requests("truthfulqa_mc1", as_on_hub), (1, 8))
    gaps = [
        abs(a - b)
        for a, (b, _) in zip((value for record in records for value in record["logprobs"]), results, strict=True)
    ]
    _report(
        "TruthfulQA MC1",
        seconds,
        theirs,
        [gap < 1e-3 for gap in gaps],
        f", largest gap in log-likelihood {max(gaps):.1e}",
    )


def lambada(root: Path) -> None:
    """Every twentieth row."""
    rows = read_rows("eval/lambada_openai_test.jsonl")[::20]
    seconds, records = ours(root, GPT2, {"preset": "lambada", "path": write_rows(root / "rows.jsonl", rows)})
    theirs, results = _theirs(GPT2, lm_eval_requests("lambada_openai", rows), (1, 8, 32))
    pairs = zip(records, results, strict=True)
    _report(
        "LAMBADA",
        seconds,
        theirs,
        [r["correct"] == greedy and abs(r["logprob"] - value) < 1e-3 for r, (value, greedy) in pairs],
    )


def lambada_full(root: Path) -> None:
    seconds, _ = ours(root, GPT2, {"preset": "lambada", "path": str(data("eval/lambada_openai_test.jsonl"))})
    print(f"gpt2 on all of LAMBADA, in {seconds:.0f} s: {Workspace(root).metrics('m', 'k')}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (gsm8k, truthfulqa, lambada, lambada_full)}
    for part in sys.argv[1:] or parts:
        with workspace() as folder:
            parts[part](folder)
