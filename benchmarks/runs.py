"""Whole commands, start-up included, beside the release `bc41a28` or the `lm_eval` command.

python -m benchmarks.runs [sample] [many_stages] [many_tasks] [lm_eval_command] [high_limit]

Each run is a `dvc repro` in a new workspace, with an empty user cache and the models downloaded.
"""

import json
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from benchmarks import lm_eval_tasks
from benchmarks.architectures import build
from benchmarks.common import LARGE, REPO, SMALL, instructions, process, release, write_rows
from benchmarks.evaluation import read_rows
from tokenkiln import Workspace
from tokenkiln.core import hub

_BASELINE = "bc41a28"

Params = dict[str, Any]


def _repro(root: Path, params: Params | None, code: Path = REPO, files: Path | None = None) -> tuple[float, int]:
    """Make a workspace with this code, and return the seconds and the peak memory of its run."""
    root.mkdir()
    script = tomllib.loads((code / "pyproject.toml").read_text())["project"]["scripts"]["tokenkiln"]
    (root / "command.py").write_text(f"from {script.partition(':')[0]} import main; main()")
    process(root, "command", "init", ".", code=code)
    if params:
        (root / "params.yaml").write_text(json.dumps(params))
    if files:
        shutil.copytree(files, root / files.name)
    return process(root, "dvc", "repro", code=code, variables={"TOKENKILN_CACHE": str(root / "cache")})


def _results(root: Path) -> dict[Path, bytes]:
    files = [*root.glob("data/logits/*/*/*.safetensors"), *root.glob("data/eval/*/*/records.jsonl")]
    return {file.relative_to(root): file.read_bytes() for file in files}


def _beside_baseline(folder: Path, params: Params | None) -> None:
    with release(_BASELINE) as old:
        (theirs, _), (ours, _) = _repro(folder / "old", params, old), _repro(folder / "new", params)
    before, after = _results(folder / "old"), _results(folder / "new")
    print(f"  {_BASELINE} {theirs:.1f} s, tokenkiln {ours:.1f} s: {theirs / ours:.2f}x", end="; ")
    print(f"same bytes: {sum(after.get(name) == content for name, content in before.items())} of {len(before)} files")


def _tiny_models(folder: Path, count: int) -> dict[str, Params]:
    tokenizer, entries = AutoTokenizer.from_pretrained(SMALL), {}
    for number in range(count):
        path = folder / f"tiny{number}"
        build(seed=number, vocab_size=len(tokenizer), max_position_embeddings=2048).save_pretrained(path)
        tokenizer.save_pretrained(path)
        entries[f"m{number}"] = {"path": str(path)}
    return entries


def _tasks(folder: Path, count: int) -> dict[str, Params]:
    tasks = {}
    for number in range(count):
        rows = ({"prompt": f"What is {number} times {item}?", "answer": str(number * item)} for item in range(6))
        tasks[f"k{number}"] = {"path": write_rows(folder / f"task{number}.jsonl", rows), "max_new_tokens": 8}
    return tasks


def sample(folder: Path) -> None:
    for repo in (SMALL, LARGE):
        snapshot_download(repo, allow_patterns=hub.MODEL_FILES, ignore_patterns="*/*")
    _beside_baseline(folder, None)


def many_stages(folder: Path) -> None:
    """8 sources of 6 rows with 2 teachers, and 4 tasks with 2 models."""
    models = _tiny_models(folder, 2)
    sources = {
        f"s{number}": {"path": write_rows(folder / f"{number}.jsonl", instructions(6, number)), "format": "alpaca"}
        for number in range(8)
    }
    params = {"sources": sources, "teachers": models, "tasks": _tasks(folder, 4), "models": models}
    _beside_baseline(folder, {"tokenizer": models["m0"]} | params)


def many_tasks(folder: Path) -> None:
    few, many = (
        _repro(folder / f"{models}", {"models": _tiny_models(folder, models), "tasks": _tasks(folder, tasks)})[0]
        for models, tasks in ((2, 4), (5, 20))
    )
    print(f"  2 models on 4 tasks {few:.1f} s, 5 models on 20 tasks {many:.1f} s: {many / few:.2f}x")


def lm_eval_command(folder: Path) -> None:
    """A task of each of lm-eval's four types, from the same task files."""
    tasks = lm_eval_tasks.write_four_tasks(folder)
    params = {
        "models": {"m": {"repo": SMALL, "dtype": "float32"}},
        "tasks": {name: {"lm_eval": name, "lm_eval_path": "evals"} for name in tasks},
    }
    ours, _ = _repro(folder / "new", params, files=folder / "evals")
    command = ["lm_eval", "--model_args", f"pretrained={SMALL},dtype=float32", "--device", "cpu"]
    command += ["--include_path", "evals", "--tasks", ",".join(tasks), "--output_path", "results"]
    theirs, _ = process(folder, *command, "--batch_size", "8")  # its best size in benchmarks.lm_eval_tasks
    print(f"  tokenkiln {ours:.1f} s, lm_eval {theirs:.1f} s: {theirs / ours:.2f}x")
    results = json.loads(max(folder.glob("results/*/*.json")).read_bytes())["results"]
    for name in tasks:
        print(f"  {name}: {Workspace(folder / 'new').metrics('m', name)}\n    lm_eval: {results[name]}")


def high_limit(folder: Path) -> None:
    """64 GSM8K questions whose answers stop at their first full stop or line break."""
    rows = ({"prompt": row["question"], "answer": "?"} for row in read_rows("eval/gsm8k_test.jsonl")[:64])
    task = {"path": write_rows(folder / "questions.jsonl", rows), "stop": [".", "\n"]}
    for limit in (256, 4096):
        root = folder / str(limit)
        seconds, peak = _repro(
            root, {"models": {"m": {"repo": SMALL}}, "tasks": {"k": task | {"max_new_tokens": limit}}}
        )
        print(f"  max_new_tokens {limit}: {seconds:.1f} s, {peak / 1e6:,.0f} MB", flush=True)
    print(f"  same answers: {_results(folder / '256') == _results(folder / '4096')}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (sample, many_stages, many_tasks, lm_eval_command, high_limit)}
    for part in sys.argv[1:] or parts:
        print(f"{part}:", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](Path(scratch))
