"""The students of the handbook examples over several seeds. Each time is a whole `dvc repro`.

python -m benchmarks.examples [handbook] [gpt2] [on_policy]
"""

import json
import shutil
import sys
from pathlib import Path
from statistics import mean

from ruamel.yaml import YAML

from benchmarks.common import REPO, process, workspace
from tokenkiln import Workspace

SEEDS = {"handbook": 3, "gpt2": 1, "on_policy": 3}
FILES = {"handbook": "handbook/params.yaml", "gpt2": "handbook/gpt2.yaml", "on_policy": "on_policy/params.yaml"}


def run_seeds(root: Path, part: str) -> None:
    """Run an example once for each seed of its students, and print every model's accuracy on the exam."""
    shutil.copytree(REPO / "examples/handbook", root, dirs_exist_ok=True)
    loaded = YAML(typ="safe", pure=True).load(REPO / "examples" / FILES[part])
    params = json.loads(json.dumps(loaded))  # without the shared objects of anchors
    scores: dict[str, list[float]] = {name: [] for name in [*params.get("models", ()), *params["students"]]}
    for seed in range(SEEDS[part]):
        for student in params["students"].values():
            student["args"]["seed"] = seed
        (root / "params.yaml").write_text(json.dumps(params))
        seconds, _ = process(root, "dvc", "repro")
        for name, values in scores.items():
            values.append(Workspace(root).metrics(name, "exam")["accuracy"])
        rounds = [json.loads(file.read_bytes()).get("rounds") for file in root.glob("data/students/*/manifest.json")]
        latest = ", ".join(f"{name} {values[-1]:.1%}" for name, values in scores.items())
        print(f"{part}, seed {seed}: {seconds:.0f} s, {latest}", *filter(None, rounds), flush=True)
    print(f"{part}, means:", ", ".join(f"{name} {mean(values):.1%}" for name, values in scores.items()), flush=True)


if __name__ == "__main__":
    with workspace() as folder:
        for name in sys.argv[1:] or FILES:
            run_seeds(folder, name)
