"""eval/M/K: how one model did on each item of a task, and on the whole."""

import json
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from tokenkiln.artifacts.folder import Artifact
from tokenkiln.artifacts.manifest import Manifest
from tokenkiln.artifacts.predictions import Ended
from tokenkiln.artifacts.tasks import TaskItem


class Accuracy(msgspec.Struct, kw_only=True):
    accuracy: float
    stderr: float
    n: int


class Headline(Accuracy, kw_only=True):
    """The part of metrics.json that the report shows."""

    by_family: dict[str, float]
    perplexity: float | None = None


class ResultsManifest(Manifest, kw_only=True):
    score: str
    ended: dict[str, int]
    breakdowns: dict[str, dict[str, Accuracy]]  # such as family → sum → its accuracy


class Outcome(msgspec.Struct):
    """Enough to pair two models. It is all that a private task shares of an item."""

    id: str
    correct: bool


class ScoredItem(msgspec.Struct, kw_only=True, omit_defaults=True):
    id: str
    prediction: str
    answer: str  # the first gold one
    correct: bool

    # What single scorers add.
    extracted: str | UnsetType | None = UNSET  # None if `extract` matched nothing
    logprob: float | None = None
    correct_norm: bool | None = None
    logprobs: list[float] | None = None

    # What the stage adds from the item and its prediction.
    answers: list[str] | None = None  # if there are several
    ended: Ended | None = None
    numbers: dict[str, float] | None = None
    groups: dict[str, str] | None = None

    @classmethod
    def of(cls, item: TaskItem, prediction: str, correct: bool) -> "ScoredItem":
        return cls(id=item.id, prediction=prediction, answer=item.answers[0], correct=correct)


class Results(Artifact[ResultsManifest]):
    manifest_type = ResultsManifest

    def metrics(self) -> dict[str, Any]:
        """Its keys depend on the task's groups and on a generator's own numbers."""
        return json.loads(self.file("metrics.json").read_bytes())

    def headline(self) -> Headline:
        return msgspec.convert(self.metrics(), Headline)

    def outcomes(self) -> list[Outcome]:
        return list(self.lines("records.jsonl", Outcome))
