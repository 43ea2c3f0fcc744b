"""Format and pack, as whole processes.

python -m benchmarks.preparation [loop] [trl] [scale]
"""

import json
import random
import shutil
import sys
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from benchmarks.common import SMALL, instructions, process, prose, run_stages, timed, workspace, write_rows
from tokenkiln.tokenization.tokenizer import Tokenizer
from tokenkiln.util.files import file_sha256


def _recipe(root: Path, scale: int) -> dict[str, Any]:
    """About 30M tokens for each unit of `scale`, in the proportions of the real recipe."""
    params = YAML(typ="safe").load(Path(__file__).parent.parent / "examples/alpaca_fineweb/params.yaml")
    rng = random.Random(1)
    web = write_rows(root / "web.jsonl", ({"text": prose(rng, 2, 64)} for _ in range(33_000 * scale)))
    params["sources"] = {
        "alpaca": {"path": write_rows(root / "alpaca.jsonl", instructions(17_000 * scale)), "format": "alpaca"},
        "web": {"path": web, "format": "continuation", "cut": "words"},
    }
    return params


def _format_and_pack(root: Path, params: dict[str, Any]) -> tuple[float, int, dict[str, Any]]:
    run_stages(root, params, "download", "tokenizer")
    runs = [*(process(root, "stages.format", name) for name in params["sources"]), process(root, "stages.pack")]
    print("  processes:", ", ".join(f"{seconds:.2f} s" for seconds, _ in runs))
    split = json.loads((root / "data/packed/manifest.json").read_bytes())["splits"]["train"]
    return sum(seconds for seconds, _ in runs), max(peak for _, peak in runs), split


def _limits(root: Path, texts: list[str]) -> None:
    tokenizer = Tokenizer(root / "data/tokenizer")
    fast = tokenizer.backend.fast()
    seconds, count = timed(
        lambda: sum(len(fast.encode_batch_flat(texts[i : i + 1000])[0]) // 4 for i in range(0, len(texts), 1000))
    )
    print(f"  fastokens alone, on text in memory: {count / seconds / 1e6:.1f}M tokens/s")
    shutil.rmtree(root / "data")
    print(f"  the whole `dvc repro`: {process(root, 'dvc', 'repro', '--quiet')[0]:.1f} s")


def against_loop() -> None:
    with workspace() as root:
        params = _recipe(root, 1)
        ours, _, split = _format_and_pack(root, params)
        theirs, peak = process(root, "benchmarks.baselines", "loop", "alpaca.jsonl", "web.jsonl", ".")
        same = all(
            file_sha256(root / name) == file_sha256(root / "data/packed" / name)
            for name in ("train.bin", "train_mask.bin")
        )
        print(
            f"{split['tokens']:,} tokens: {ours:.2f} s; loop {theirs:.2f} s and {peak / 1e6:.0f} MB: "
            f"{theirs / ours:.2f}x, same bytes: {same}"
        )
        _limits(root, [json.loads(line)["text"] for line in (root / "web.jsonl").open(encoding="utf-8")])


def against_trl() -> None:
    rng = random.Random(2)
    turns = (("user", 1, 3), ("assistant", 1, 14))
    chats = [
        [{"role": role, "content": prose(rng, *span)} for role, *span in turns * rng.choice((1, 1, 1, 2, 3))]
        for _ in range(25_000)
    ]
    with workspace() as root:
        source = {
            "path": write_rows(root / "chats.jsonl", ({"messages": chat} for chat in chats)),
            "format": "messages",
        }
        params = {"tokenizer": {"repo": SMALL}, "sources": {"chats": source}, "pack": {"val_fraction": 0}}
        ours, _, split = _format_and_pack(root, params)
        whole, _ = process(root, "benchmarks.baselines", "trl", "chats.jsonl", "trl")
        theirs = json.loads((root / "trl/trl.json").read_bytes())
        print(f"{split['tokens']:,} tokens: {ours:.2f} s, fill {split['fill']:.2%}")
        print(f"TRL, {theirs['tokens']:,} tokens, fill {theirs['fill']:.2%}: {whole:.1f} s, {whole / ours:.1f}x")
        print(f"TRL without its start-up and loading: {theirs['seconds']:.1f} s, {theirs['seconds'] / ours:.1f}x")
        _limits(root, [message["content"] for chat in chats for message in chat])


def scaling() -> None:
    for scale in (1, 10):
        with workspace() as root:
            params = _recipe(root, scale) | {
                "format": {},
                "pack": {"val_fraction": 0},
            }  # best fit, shuffled, deduplicated
            seconds, peak, split = _format_and_pack(root, params)
            print(f"{split['tokens']:,} tokens: {seconds:.1f} s, {peak / 1e6:.0f} MB, fill {split['fill']:.2%}")


if __name__ == "__main__":
    parts = {"loop": against_loop, "trl": against_trl, "scale": scaling}
    for name in sys.argv[1:] or parts:
        parts[name]()
