"""The students of examples/distill, and one that learns from the teacher's own answers, over three seeds.

python -m benchmarks.distillation
"""

import json
import shutil
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from ruamel.yaml import YAML

from benchmarks.common import data, run_stages, workspace
from tokenkiln import Workspace

SEEDS = (0, 1, 2)


def _compare(root: Path, params: dict[str, Any], label: str, student: dict[str, Any], seeds: tuple[int, ...]) -> None:
    """Only the last step is validated, which changes no weight."""
    results = []
    for seed in seeds:
        entry = student | {"args": student["args"] | {"seed": seed, "eval_strategy": "no"}}
        run_stages(root, params | {"students": {"u": entry}}, "train")
        results.append(json.loads((root / "data/students/u/metrics.json").read_bytes()))
    for name in ("val_loss", "val_kl"):
        values = [result[name] for result in results]
        spread = f" ± {stdev(values):.3f}" if len(values) > 1 else ""
        print(f"{label}: {name} {mean(values):.3f}{spread} ({', '.join(f'{v:.3f}' for v in values)})", flush=True)


def main(root: Path) -> None:
    params = YAML(typ="safe", pure=True).load(Path(__file__).parent.parent / "examples/distill/params.yaml")
    shutil.copy(data("alpaca/alpaca_en_demo.json"), root)
    students, sources = params.pop("students"), params["sources"]
    run_stages(root, params, "tokenizer", "download", "generate", "format", "pack", "logits")
    print(f"the teacher: val_loss {Workspace(root).teacher('smol', 'held_out').manifest.loss:.3f}")
    _compare(root, params, "untrained", students["untrained"], SEEDS[:1])
    _compare(root, params, "fine-tuned", students["finetuned"], SEEDS)
    _compare(root, params, "stored logits", students["distilled"], SEEDS)
    sources["given"]["weight"], sources["written"]["weight"] = 0, 1
    run_stages(root, params, "pack")
    _compare(root, params, "teacher-written answers", students["finetuned"], SEEDS)


if __name__ == "__main__":
    with workspace() as folder:
        main(folder)
