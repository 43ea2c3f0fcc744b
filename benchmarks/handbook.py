"""The students of examples/handbook over three seeds. Each time is a whole `dvc repro`.

python -m benchmarks.handbook [params] [gpt2]
"""

import json
import shutil
import sys
from pathlib import Path
from statistics import mean, stdev

from ruamel.yaml import YAML

from benchmarks.common import REPO, process, workspace
from tokenkiln import Workspace

SEEDS = (0, 1, 2)


def run_seeds(root: Path, file: Path, task: str) -> None:
    """Run an example once for each seed of its students, and print every model's accuracy on its task."""
    shutil.copytree(file.parent, root, dirs_exist_ok=True)
    params = json.loads(json.dumps(YAML(typ="safe", pure=True).load(file)))  # without the shared objects of anchors
    scores: dict[str, list[float]] = {name: [] for name in [*params.get("models", ()), *params["students"]]}
    for seed in SEEDS:
        for student in params["students"].values():
            student["args"]["seed"] = seed
        (root / "params.yaml").write_text(json.dumps(params))
        seconds, _ = process(root, "dvc", "repro")
        for name, values in scores.items():
            values.append(Workspace(root).metrics(name, task)["accuracy"])
        print(f"{file.name}, seed {seed}: {seconds:.0f} s", flush=True)
    for name, values in scores.items():
        each = ", ".join(f"{value:.1%}" for value in values)
        print(f"{file.name}, {name}: {mean(values):.1%} ± {100 * stdev(values):.1f} ({each})", flush=True)


if __name__ == "__main__":
    with workspace() as folder:
        for part in sys.argv[1:] or ("params", "gpt2"):
            run_seeds(folder, REPO / f"examples/handbook/{part}.yaml", "exam")
