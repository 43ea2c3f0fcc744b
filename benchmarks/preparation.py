"""Preparation, as whole processes: `dvc repro` in a new workspace, beside what it replaces.

python -m benchmarks.preparation [loop] [trl]
"""

import json
import random
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from typing import Any

from ruamel.yaml import YAML

from benchmarks.common import (
    REPO,
    SMALL,
    instructions,
    process,
    prose,
    run_stages,
    timed,
    workspace,
    write_rows,
)
from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.core.files import file_sha256

_ROUNDS = 3

Params = dict[str, Any]


def _recipe(folder: Path, scale: int) -> Params:
    """About 29M tokens for each unit of `scale`, in the proportions of the real recipe."""
    params = YAML(typ="safe").load(REPO / "examples/alpaca_fineweb/params.yaml")
    rng = random.Random(1)
    web = write_rows(folder / "web.jsonl", ({"text": prose(rng, 2, 64)} for _ in range(33_000 * scale)))
    params["sources"] = {
        "alpaca": {"path": write_rows(folder / "alpaca.jsonl", instructions(17_000 * scale)), "format": "alpaca"},
        "web": {"path": web, "format": "continuation", "cut": "words"},
    }
    return params


def _of_chats(folder: Path, chats: Iterator[list[dict[str, str]]]) -> Params:
    path = write_rows(folder / "chats.jsonl", ({"messages": chat} for chat in chats))
    sources = {"chats": {"path": path, "format": "messages"}}
    return {"tokenizer": {"repo": SMALL}, "sources": sources, "pack": {"val_fraction": 0}}


def _chats(count: int) -> Iterator[list[dict[str, str]]]:
    rng, turns = random.Random(2), (("user", 1, 3), ("assistant", 1, 14))
    for _ in range(count):
        yield [{"role": role, "content": prose(rng, *span)} for role, *span in turns * rng.choice((1, 1, 1, 2, 3))]


def _repro(params: Params, look: Callable[[Path], object] = lambda root: None) -> float:
    """Nothing of the data is cached. The tokenizer's files are, as they are for the baselines."""
    with workspace() as root:
        run_stages(root, params, "tokenizer")
        for made in ("plans", "tokenizer", ".work"):
            shutil.rmtree(root / "data" / made)
        seconds, _ = process(root, "dvc", "repro", "--quiet")
        look(root)
    return seconds


def _describe(root: Path) -> None:
    split = json.loads((root / "data/packed/manifest.json").read_bytes())["splits"]["train"]
    print(f"  {split['tokens']:,} tokens, fill {split['fill']:.2%}")


def _hashes(folder: Path) -> list[str]:
    return [file_sha256(folder / name) for name in ("train.bin", "train_mask.bin")]


def _tokenizer_alone(root: Path, texts: list[str]) -> None:
    fast = Tokenizer(root / "data/tokenizer").backend.fast()
    batches = [texts[start : start + 1000] for start in range(0, len(texts), 1000)]
    seconds, count = timed(lambda: sum(len(fast.encode_batch_flat(batch)[0]) // 4 for batch in batches))
    print(f"  fastokens alone, on text in memory: {count / seconds / 1e6:.1f}M tokens/s")


def _in_turns(ours: Callable[[], float], theirs: Callable[[], float]) -> float:
    """Prints the medians, and returns the baseline's."""
    rounds = [(ours(), theirs()) for _ in range(_ROUNDS)]
    print("  rounds:", ", ".join(f"{a:.1f} s against {b:.1f} s" for a, b in rounds))
    a, b = (median(side) for side in zip(*rounds, strict=True))
    print(f"  dvc repro {a:.1f} s, baseline {b:.1f} s: {b / a:.2f}x", flush=True)
    return b


def loop(folder: Path) -> None:
    """The loop holds all tokens in lists, which would not fit at ten times the size. So its time is scaled up."""
    params = _recipe(folder, 1)
    theirs = _in_turns(
        lambda: _repro(params),
        lambda: process(folder, "benchmarks.baselines", "loop", "alpaca.jsonl", "web.jsonl", ".")[0],
    )

    def look(root: Path) -> None:
        _describe(root)
        print(f"  same bytes: {_hashes(root / 'data/packed') == _hashes(folder)}")
        _tokenizer_alone(root, [json.loads(line)["text"] for line in (folder / "web.jsonl").open(encoding="utf-8")])

    _repro(params, look)
    ours = _repro(_recipe(folder, 10), _describe)
    print(f"  ten times the rows: dvc repro {ours:.1f} s, baseline {10 * theirs:.0f} s: {10 * theirs / ours:.2f}x")


def trl(folder: Path) -> None:
    params = _of_chats(folder, _chats(25_000))

    def theirs() -> float:
        shutil.rmtree(folder / "trl", ignore_errors=True)
        return process(folder, "benchmarks.baselines", "trl", "chats.jsonl", "trl")[0]

    _in_turns(lambda: _repro(params), theirs)
    print("  TRL's preparation alone:", (folder / "trl/trl.json").read_text())
    _repro(params, _describe)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (loop, trl)}
    for name in sys.argv[1:] or parts:
        print(f"{name}:", flush=True)
        with tempfile.TemporaryDirectory() as inputs:
            parts[name](Path(inputs))
