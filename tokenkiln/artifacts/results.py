"""eval/M/K: how one model did on each item of a task, and on the whole."""

import json
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from tokenkiln.artifacts.folder import Artifact
from tokenkiln.artifacts.manifest import Manifest
from tokenkiln.artifacts.tasks import TaskItem
from tokenkiln.engines.base import Ended


class Accuracy(msgspec.Struct, kw_only=True):
    """The mean of the task's main metric, which for most tasks is an accuracy."""

    accuracy: float
    stderr: float
    n: int


class Headline(msgspec.Struct, kw_only=True):
    """The task's main metric, by which models are compared."""

    metric: str = "accuracy"
    value: float
    stderr: float | None
    n: int
    is_share: bool = True  # from 0 to 1, and higher is better
    pairs: bool = True  # each item has a value of its own, as it has not for BLEU or F1

    @property
    def column(self) -> str:
        """Its name in the files that `dvc metrics show` reads."""
        return "accuracy" if self.is_share else self.metric


class ResultsManifest(Manifest, kw_only=True, omit_defaults=True):
    score: str
    ended: dict[str, int]
    breakdowns: dict[str, dict[str, Accuracy]]  # such as family → sum → its accuracy
    headline: Headline | None = None  # the first release stored none
    others: dict[str, float] = {}  # more metrics to show beside it
    warnings: list[str] = []


class Outcome(msgspec.Struct, omit_defaults=True):
    """Enough to pair two models. It is all that a private task shares of an item."""

    id: str
    correct: bool
    value: float | None = None  # of the main metric, where `correct` does not say it all
    weight: float = 1  # in the task's mean

    @property
    def score(self) -> float:
        return float(self.correct) if self.value is None else self.value


class Sample(msgspec.Struct, kw_only=True, omit_defaults=True):
    prediction: str
    correct: bool
    extracted: str | UnsetType | None = UNSET
    ended: Ended | None = None


class ScoredItem(msgspec.Struct, kw_only=True, omit_defaults=True):
    id: str
    prediction: str  # of several samples, the first
    answer: str  # the first gold one
    correct: bool
    value: float | None = None  # as in `Outcome`
    weight: float = 1

    # What single scorers add.
    extracted: str | UnsetType | None = UNSET  # None if `extract` matched nothing
    logprob: float | None = None
    correct_norm: bool | None = None
    logprobs: list[float] | None = None
    correct_name: bool | None = None
    counts: dict[str, int] | None = None  # a document's tokens, words and bytes
    metrics: dict[str, Any] | None = None  # lm-eval's
    warning: str | None = None

    # What the stage adds from the item and its predictions.
    answers: list[str] | None = None  # if there are several
    ended: Ended | None = None
    numbers: dict[str, float] | None = None
    groups: dict[str, str] | None = None
    samples: list[Sample] | None = None
    majority: float | None = None  # 1 if most samples agree on a right answer. A tie gives a part

    @classmethod
    def of(cls, item: TaskItem, prediction: str, correct: bool) -> "ScoredItem":
        return cls(id=item.id, prediction=prediction, answer=item.answers[0], correct=correct)

    def outcome(self, name: str | None = None) -> Outcome:
        return Outcome(name or self.id, self.correct, self.value, self.weight)


class Results(Artifact[ResultsManifest]):
    manifest_type = ResultsManifest

    def metrics(self) -> dict[str, Any]:
        """Its keys depend on the task's score and groups, and on a generator's own numbers."""
        return json.loads(self.file("metrics.json").read_bytes())

    def headline(self) -> Headline:
        if self.manifest.headline:
            return self.manifest.headline
        stored = msgspec.convert(self.metrics(), Accuracy)
        return Headline(value=stored.accuracy, stderr=stored.stderr, n=stored.n)

    def outcomes(self) -> list[Outcome]:
        return list(self.lines("records.jsonl", Outcome))
