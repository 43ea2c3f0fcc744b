"""`lm_eval:` tasks beside lm-eval's own back ends, on the same task files, in float32.

python -m benchmarks.lm_eval_tasks [choice] [gsm8k] [perplexity]

Each side's time runs from the task file to the metrics. Imports and loading the model are left out on both.
With TOKENKILN_TEST_VLLM, lm-eval's `vllm` back end is timed too: that environment then needs lm-eval as well.
"""

import json
import sys
from contextlib import chdir
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from benchmarks import vllm_peer
from benchmarks.common import SMALL, data, timed, workspace, write_rows
from benchmarks.evaluation import GPT2, ours, read_rows

_OWN_TASKS = Path(lm_eval.__file__).parent / "tasks"
_WITH_VLLM = """
import json, sys, time
import lm_eval
from lm_eval.models.vllm_causallms import VLLM
from lm_eval.tasks import TaskManager

model = VLLM(sys.argv[1], dtype="float32", batch_size="auto", max_model_len=int(sys.argv[2]), enforce_eager=True)
start = time.perf_counter()
manager = TaskManager(include_path="evals", include_defaults=False)
results = lm_eval.simple_evaluate(model, tasks=["timed"], task_manager=manager, bootstrap_iters=1000)
print("\\nresult", json.dumps([time.perf_counter() - start, results["results"]["timed"]]), flush=True)
"""


def _write_task(root: Path, name: str, test: list[Any], train: list[Any], **settings: Any) -> None:
    splits = (("test", test), ("train", train))
    files = {split: write_rows(root / f"{name}_{split}.jsonl", rows) for split, rows in splits}
    local = {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": files}}
    local |= {"test_split": "test", "fewshot_split": "train", "training_split": "train", "validation_split": None}
    (root / "evals").mkdir(exist_ok=True)
    (root / f"evals/{name}.yaml").write_text(json.dumps({"task": name} | local | settings))


def _write_choice(root: Path, name: str) -> None:
    """Every twentieth question of TruthfulQA MC1, each with five of the others that lm-eval draws for it."""
    rows = [
        {"question": row["question"], "choices": list(row["mc1_targets"])}
        for row in json.loads(data("eval/truthfulqa_mc_task.json").read_bytes())
    ]
    prompt = {"doc_to_text": "Q: {{question}}\nA:", "doc_to_choice": "choices", "doc_to_target": 0}
    others = [row for number, row in enumerate(rows) if number % 20]
    _write_task(root, name, rows[::20], others, output_type="multiple_choice", num_fewshot=5, **prompt)


def _write_gsm8k(root: Path, name: str) -> None:
    """lm-eval's own task file on the first 32 rows, with examples drawn from the last 500."""
    rows = read_rows("eval/gsm8k_test.jsonl")
    _write_task(root, name, rows[:32], rows[-500:], include=str(_OWN_TASKS / "gsm8k/gsm8k.yaml"))


def _write_perplexity(root: Path, name: str, articles: int) -> None:
    rows = read_rows("web/wikitext2_test.jsonl")[:articles]
    _write_task(root, name, rows, rows, output_type="loglikelihood_rolling", doc_to_text="", doc_to_target="text")


def write_four_tasks(root: Path) -> list[str]:
    """Write a task of each output type to evals/, and return their names."""
    _write_choice(root, "own_choice")
    _write_gsm8k(root, "own_gsm8k")
    _write_perplexity(root, "own_perplexity", articles=1)
    rows = read_rows("eval/lambada_openai_test.jsonl")[::100]
    _write_task(root, "own_lambada", rows, rows, include=str(_OWN_TASKS / "lambada/lambada_openai.yaml"))
    return ["own_choice", "own_gsm8k", "own_perplexity", "own_lambada"]


def _evaluate(model: HFLM) -> dict[str, Any]:
    manager = TaskManager(include_path="evals", include_defaults=False)
    return lm_eval.simple_evaluate(model, tasks=["timed"], task_manager=manager, bootstrap_iters=1000)


def _same(record: dict[str, Any], sample: dict[str, Any]) -> bool:
    responses = [each[0] for each in sample["resps"]]
    if isinstance(responses[0], str):
        return record["prediction"] == responses[0]
    theirs = [each[0] if isinstance(each, tuple) else each for each in responses]
    return all(abs(a - b) < 1e-3 + 1e-5 * abs(b) for a, b in zip(record["logprobs"], theirs, strict=True))


def _compare(name: str, root: Path, repo: str, context: int, batch_sizes: tuple[int, ...]) -> None:
    seconds, records = ours(root, repo, {"lm_eval": "timed", "lm_eval_path": "evals"}, also_timed="task")
    print(f"  tokenkiln: {seconds:.1f} s", flush=True)
    runs = []
    with chdir(root):
        for size in batch_sizes:
            model = HFLM(repo, dtype="float32", device="cpu", batch_size=size)
            runs.append(timed(lambda model=model: _evaluate(model)))
            print(f"  hf at batch size {size}: {runs[-1][0]:.1f} s", flush=True)
        best, results = min(runs, key=lambda run: run[0])
        samples = {sample["doc_id"]: sample for sample in results["samples"]["timed"]}
        same = sum(_same(record, samples[number]) for number, record in enumerate(records))
        print(
            f"{name}: tokenkiln {seconds:.1f} s, hf {best:.1f} s: {best / seconds:.2f}x; same: {same} of {len(records)}"
        )
        print(f"  hf gives {results['results']['timed']}", flush=True)
        if vllm_peer.PYTHON:
            taken, figures = vllm_peer.result_of(_WITH_VLLM, repo, str(context))
            print(f"  vllm {taken:.1f} s: {taken / seconds:.2f}x; it gives {figures}", flush=True)


def choice(root: Path) -> None:
    _write_choice(root, "timed")
    _compare("five-shot choice", root, SMALL, 2048, (1, 8))


def gsm8k(root: Path) -> None:
    _write_gsm8k(root, "timed")
    _compare("GSM8K", root, SMALL, 2048, (8, 32))


def perplexity(root: Path) -> None:
    """The first four articles of WikiText-2, each longer than gpt2's context."""
    _write_perplexity(root, "timed", articles=4)
    _compare("perplexity", root, GPT2, 1024, (1, 4))


if __name__ == "__main__":
    parts = {part.__name__: part for part in (choice, gsm8k, perplexity)}
    for part in sys.argv[1:] or parts:
        with workspace() as folder:
            parts[part](folder)
