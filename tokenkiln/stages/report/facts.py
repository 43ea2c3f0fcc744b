"""Gathers the figures of a run from its manifests and indexes."""

import json
from itertools import combinations
from typing import Any

import numpy as np

from tokenkiln.artifacts.examples import Examples
from tokenkiln.artifacts.folder import Artifact
from tokenkiln.artifacts.packed import Packed
from tokenkiln.artifacts.site import Site
from tokenkiln.artifacts.teacher import TeacherLogits
from tokenkiln.config.plans import ReportPlan
from tokenkiln.evaluation.statistics import paired_difference

_BINS = 30


class Facts:
    def __init__(self, plan: ReportPlan, site: Site) -> None:
        self.packed = Packed(site.input("packed"))
        self.sources = {name: Examples(site.input("formatted", name)) for name in plan.sources}
        self.logits = {t: {s: TeacherLogits(site.input("logits", t, s)) for s in plan.sources} for t in plan.teachers}
        self.students = {name: Artifact(site.input("students", name)).manifest for name in plan.students}
        self._scored, self._tasks = [*plan.models, *plan.students], plan.tasks
        self._evals = {(m, k): Artifact(site.input("eval", m, k)) for k in plan.tasks for m in self._scored}
        for covered in self.logits.values():
            for source, logits in covered.items():
                logits.require_tokens(self.sources[source].tokens_hash)

    def mix(self) -> list[dict[str, Any]]:
        total = max(self.packed.manifest["splits"]["train"]["tokens"], 1)
        return [
            self.sources[packed["name"]].manifest
            | {"packed": packed, "name": packed["name"], "share": packed["train"]["tokens"] / total}
            for packed in self.packed.manifest["sources"]
        ]

    def lengths(self) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """Bin edges, and each source's histogram."""
        lengths = {name: np.diff(examples.offsets) for name, examples in self.sources.items()}
        step = max((int(each.max()) for each in lengths.values()), default=0) // _BINS + 1
        edges = np.arange(_BINS + 1) * step
        return edges, {name: np.histogram(each, edges)[0] for name, each in lengths.items()}

    def teachers(self) -> dict[str, dict[str, Any]]:
        """Means over all of a teacher's sources, by target."""
        summaries = {}
        for name, covered in self.logits.items():
            if parts := [logits.manifest for logits in covered.values() if len(logits)]:
                weights = [part["targets"] for part in parts]
                means = {
                    key: float(np.average([p[key] for p in parts], weights=weights))
                    for key in ("loss", "mass", "shard_bytes_per_target")
                }
                curve = {
                    int(k): float(np.average([p["mass_by_k"][k] for p in parts], weights=weights))
                    for k in parts[0]["mass_by_k"]
                }
                summaries[name] = means | {"targets": sum(weights), "mass_by_k": curve}
        return summaries

    def scores(self) -> list[dict[str, Any]]:
        return [
            {
                "model": model,
                "task": task,
                "metrics": json.loads(result.file("metrics.json").read_bytes()),
                **result.manifest,
            }
            for (model, task), result in self._evals.items()
        ]

    def comparisons(self) -> list[dict[str, Any]]:
        found = []
        for task in self._tasks:
            records = {model: list(self._evals[model, task].records("records.jsonl")) for model in self._scored}
            for second, first in combinations(self._scored, 2):
                found.append(
                    {"task": task, "first": first, "second": second}
                    | paired_difference(records[first], records[second])
                )
        return found
