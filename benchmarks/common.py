"""Workspaces, timing and a corpus for the benchmarks."""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil

from tokenkiln.cli.scaffold import create
from tokenkiln.pipeline.configure import PlannedRun, configure
from tokenkiln.pipeline.registry import STAGES

REPO = Path(__file__).parent.parent
SMALL, LARGE = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"


def data(name: str) -> Path:
    if "TOKENKILN_TEST_DATA" not in os.environ:
        sys.exit("Set TOKENKILN_TEST_DATA to the folder of public files that docs/benchmarks.md describes.")
    return Path(os.environ["TOKENKILN_TEST_DATA"]).absolute() / name


@contextmanager
def workspace() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        with redirect_stdout(sys.stderr):
            create(Path(folder))
        yield Path(folder)


def write_rows(path: Path, rows: Any) -> str:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    return str(path)


def run_stages(root: Path, params: dict[str, Any], *stages: str) -> PlannedRun:
    """Configure, then run these stages in this process."""
    (root / "params.yaml").write_text(json.dumps(params))
    with redirect_stdout(sys.stderr):
        planned = configure(root)
        for (stage, _), plan in planned.plans.items():
            if stage in stages:
                STAGES[stage].execute(plan, planned.ctx)
    return planned


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def process(
    root: Path, *arguments: str, mapped: bool = False, code: Path = REPO, variables: dict[str, str] | None = None
) -> tuple[float, int]:
    """Seconds for a whole `python -m` process, and the peak of its tree's memory (Linux), `mapped` files included."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(code)} | (variables or {})
    start, peak = time.perf_counter(), 0
    child = psutil.Popen([sys.executable, "-m", *arguments], cwd=root, env=environment, stdout=sys.stderr)
    members: set[psutil.Process] = {child}  # a run's worker outlives the stage that started it, and so leaves the tree
    while True:
        with suppress(psutil.Error):
            members = {member for member in members if member.is_running()} | {*child.children(recursive=True)}
            usage = [member.memory_info() for member in members]
            peak = max(peak, sum(each.rss if mapped else each.rss - each.shared for each in usage))
        with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
            if child.wait(0.1):
                sys.exit(f"{' '.join(arguments)} failed")
            return time.perf_counter() - start, peak


@contextmanager
def release(commit: str) -> Iterator[Path]:
    """Give a folder with an earlier release's files, from this clone's history."""
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", commit], cwd=REPO, capture_output=True, check=True).stdout
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield Path(folder)


@cache
def _sentences() -> list[str]:
    texts = [
        json.loads(line)["text"] for path in sorted(data("web").glob("*.jsonl")) for line in path.open(encoding="utf-8")
    ]
    texts += [row["output"] for path in sorted(data("alpaca").glob("*.json")) for row in json.loads(path.read_bytes())]
    found = (part.strip() for text in texts for part in re.split(r"(?<=[.!?])\s+|\n", text))
    return list(dict.fromkeys(sentence for sentence in found if 20 <= len(sentence) <= 400))


def prose(rng: random.Random, fewest: int, most: int) -> str:
    """Recombined sentences, since repeated documents would flatter a tokenizer's cache."""
    return " ".join(rng.choices(_sentences(), k=rng.randint(fewest, most)))


def instructions(count: int, seed: int = 0) -> Iterator[dict[str, str]]:
    rng = random.Random(seed)
    for _ in range(count):
        yield {"instruction": prose(rng, 1, 1), "input": prose(rng, 0, 1), "output": prose(rng, 1, 12)}
