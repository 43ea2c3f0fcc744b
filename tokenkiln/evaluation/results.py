"""The records of data/eval/M/K, which has the score of a model M on each item of a task K, and on the whole task."""

import json
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from tokenkiln.chat.reading import Fault
from tokenkiln.core.artifact import Artifact, Manifest
from tokenkiln.evaluation.judges.records import JudgedBy
from tokenkiln.evaluation.records import Prediction, TaskItem
from tokenkiln.models.completions import Ended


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
        """Return the metric's name in the files that `dvc metrics show` reads."""
        return "accuracy" if self.is_share else self.metric


class ReasoningLengths(msgspec.Struct, kw_only=True):
    """How many of a model's outputs start with reasoning, and how many tokens that has."""

    outputs: int
    mean: float
    median: float
    max: int


class ResultsManifest(Manifest, kw_only=True, omit_defaults=True):
    """The manifest of data/eval/M/K."""

    score: str
    ended: dict[str, int]
    breakdowns: dict[str, dict[str, Accuracy]]  # such as family → sum → its accuracy
    headline: Headline | None = None  # older results have none
    others: dict[str, float] = {}  # more metrics to show beside it
    warnings: list[str] = []
    faults: dict[str, int] = {}  # how many outputs cannot be read, by the cause
    reasoning: ReasoningLengths | None = None
    prompt_tokens: int = 0  # like the next, what the predictions cost on a server
    tokens: int = 0
    judged_by: JudgedBy | None = None


class Outcome(msgspec.Struct, omit_defaults=True):
    """An item's score without its text. It is enough to compare two models, and all that a private task shares."""

    id: str
    correct: bool
    value: float | None = None  # the main metric's value, where `correct` does not say it all
    weight: float = 1  # in the task's mean. 0 if a judge gave no verdict

    @property
    def score(self) -> float:
        """Return the item's value of the main metric."""
        return float(self.correct) if self.value is None else self.value


class ScoredSample(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One of an item's several samples, and whether it is right."""

    prediction: str
    correct: bool
    extracted: str | UnsetType | None = UNSET
    ended: Ended | None = None
    reasoning: str | None = None
    fault: Fault | None = None
    score: float | UnsetType | None = UNSET


class ScoredItem(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A line of records.jsonl: what the model answered to one item, and how that scored."""

    id: str
    prediction: str  # the model's answer or, with several samples, the first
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
    score: float | UnsetType | None = UNSET  # a judge's. None if it gave no verdict
    mass: float | None = None  # the probability that it put on its options
    warning: str | None = None

    # What the stage adds from the item and its predictions.
    answers: list[str] | None = None  # if there are several
    ended: Ended | None = None
    cause: str = ""  # the server's word, if it stopped or refused the output
    reasoning: str | None = None
    reasoning_tokens: int = 0
    fault: Fault | None = None
    numbers: dict[str, float] | None = None
    groups: dict[str, str] | None = None
    samples: list[ScoredSample] | None = None
    majority: float | None = None  # 1 if most samples agree on a right answer. A tie gives a part

    @classmethod
    def of(cls, item: TaskItem, prediction: str, correct: bool) -> "ScoredItem":
        """Start an item's record with its prediction and its verdict."""
        return cls(id=item.id, prediction=prediction, answer=item.answers[0], correct=correct)

    def describe(self, prediction: Prediction) -> None:
        """Add how the output ended, its reasoning, and why it cannot be read."""
        self.ended, self.cause, self.fault = prediction.ended, prediction.cause, prediction.fault
        self.reasoning, self.reasoning_tokens = prediction.reasoning, prediction.reasoning_tokens

    def with_samples(self, samples: Sequence["ScoredItem"]) -> "ScoredItem":
        """Return a copy that lists the records of all the item's samples."""
        listed = [
            ScoredSample(**{name: getattr(each, name) for name in ScoredSample.__struct_fields__}) for each in samples
        ]
        return msgspec.structs.replace(self, samples=listed)

    def outcome(self, name: str | None = None) -> Outcome:
        """Return the item's score without its text, under its own id or under `name`."""
        return Outcome(name or self.id, self.correct, self.value, self.weight)


class Results(Artifact[ResultsManifest]):
    """The reader of data/eval/M/K."""

    manifest_type = ResultsManifest

    def metrics(self) -> dict[str, Any]:
        """Return metrics.json, whose keys depend on the task's score and groups, and on a generator's numbers."""
        return json.loads(self.file("metrics.json").read_bytes())

    def headline(self) -> Headline:
        """Return the main metric. For a manifest without one, that is the accuracy in metrics.json."""
        if self.manifest.headline:
            return self.manifest.headline
        stored = msgspec.convert(self.metrics(), Accuracy)
        return Headline(value=stored.accuracy, stderr=stored.stderr, n=stored.n)

    def outcomes(self) -> list[Outcome]:
        """Return each item's score in order."""
        return list(self.lines("records.jsonl", Outcome))
