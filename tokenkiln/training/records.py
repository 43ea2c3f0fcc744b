"""The artifact data/students/U: the trained student U, and how it did on the validation split."""

import msgspec

from tokenkiln.core.artifact import Artifact, Manifest


class Validation(msgspec.Struct, omit_defaults=True):
    """One point of a student's validation curve."""

    step: int
    val_loss: float
    val_kl: float | None = None


class StudentManifest(Manifest, kw_only=True, omit_defaults=True):
    """The manifest of data/students/U."""

    steps: int
    val_loss: float | None = None  # None if the validation split is empty
    val_kl: float | None = None  # None without a teacher, too
    tokenizer: str
    rows_per_step: int | None = None
    curve: list[Validation] = []
    base: str | None = None  # for an adapter, a hash of the model that it changes


class TrainedStudent(Artifact[StudentManifest]):
    """The reader of data/students/U, whose model is in the folder model/."""

    manifest_type = StudentManifest
