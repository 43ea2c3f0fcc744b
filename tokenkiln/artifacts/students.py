"""students/U: a trained model, and how it did on the validation split."""

from tokenkiln.artifacts.folder import Artifact
from tokenkiln.artifacts.manifest import Manifest


class StudentManifest(Manifest, kw_only=True, omit_defaults=True):
    steps: int
    val_loss: float | None = None  # None if the validation split is empty
    val_kl: float | None = None  # None without a teacher, too
    tokenizer: str


class TrainedStudent(Artifact[StudentManifest]):
    manifest_type = StudentManifest
