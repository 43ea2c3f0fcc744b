"""The artifact data/students/U: the trained student U, and how it did on the validation split."""

from typing import Any

import msgspec

from tokenkiln.core.artifact import Artifact, Manifest

METRICS, REFERENCE = "metrics.json", "reference.jsonl"


class Validation(msgspec.Struct, omit_defaults=True):
    """One point of a student's validation curve."""

    step: int
    val_loss: float
    val_kl: float | None = None
    val_accuracy: float | None = None  # like the next, only of preference pairs
    val_margin: float | None = None


class Teaching(msgspec.Struct):
    """What a student had from its teachers."""

    teacher: str  # their names
    top_k: int
    rows: str  # a hash of the teacher's shards. Two values of val_kl can be compared only if it is the same
    share: float  # of the training targets, those that have a teacher distribution
    untaught_tokens: list[str]  # control tokens that the teacher does not expect, and that only their labels train


class Round(msgspec.Struct):
    """The samples of one on-policy round."""

    samples: int
    mean_tokens: float
    longest: int
    cut_off: float  # a share of the samples
    kl: float | None = None  # the student's divergence from its teacher, as a mean over the round's steps


class StudentManifest(Manifest, kw_only=True, omit_defaults=True):
    """The manifest of data/students/U."""

    steps: int
    val_loss: float | None = None  # None if the validation split is empty
    val_kl: float | None = None  # None without a teacher, too
    val_accuracy: float | None = None  # the share of held-out pairs whose chosen answer has gained more
    val_margin: float | None = None
    val_loss_by_source: dict[str, float] = {}
    teaching: Teaching | None = None  # None without a teacher, and in older manifests
    tokenizer: str
    rows_per_step: int | None = None
    curve: list[Validation] = []
    base: str | None = None  # for an adapter, a hash of the model that it changes
    made_from: str = ""  # a hash of its settings and its data
    libraries: dict[str, str] = {}
    sources: list[str] = []  # if it has its own. Its curve and val_kl then cover only their validation rows
    measured_on: str = ""  # and then a hash of the pack's validation split, on which val_loss was measured
    rounds: list[Round] = []
    reference: str = ""  # with DPO, a hash of the model whose log-probabilities reference.jsonl has

    def metrics(self) -> dict[str, Any]:
        """Return the content of metrics.json."""
        figures = {
            "steps": self.steps,
            "val_loss": self.val_loss,
            "val_kl": self.val_kl,
            "val_accuracy": self.val_accuracy,
            "val_margin": self.val_margin,
            "top_k": self.teaching.top_k if self.teaching and self.val_kl is not None else None,
            "val_loss_by_source": self.val_loss_by_source or None,
        }
        return {name: value for name, value in figures.items() if value is not None}


class TrainedStudent(Artifact[StudentManifest]):
    """The reader of data/students/U, whose model is in the folder model/."""

    manifest_type = StudentManifest
