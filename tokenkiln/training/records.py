"""students/U: a trained model, and how it did on the validation split."""

import msgspec

from tokenkiln.core.artifact import Artifact, Manifest


class Validation(msgspec.Struct, omit_defaults=True):
    step: int
    val_loss: float
    val_kl: float | None = None


class StudentManifest(Manifest, kw_only=True, omit_defaults=True):
    steps: int
    val_loss: float | None = None  # None if the validation split is empty
    val_kl: float | None = None  # None without a teacher, too
    tokenizer: str
    rows_per_step: int | None = None
    curve: list[Validation] = []
    base: str | None = None  # for an adapter, a hash of the model that it changes


class TrainedStudent(Artifact[StudentManifest]):
    manifest_type = StudentManifest
