"""tasks/K: the items that models are scored on."""

import msgspec

from tokenkiln.artifacts.folder import Artifact
from tokenkiln.artifacts.manifest import Manifest


class TaskManifest(Manifest, kw_only=True):
    rows: int
    items: int


class TaskItem(msgspec.Struct, kw_only=True, omit_defaults=True):
    id: str
    description: str  # stands before the few-shot examples
    prompt: str
    groups: dict[str, str]  # such as family → sum. Scores are broken down by these
    choices: list[str] = []
    answers: list[str]  # each of them is right
    shots: list[tuple[str, str]] = []  # few-shot examples: a prompt and its answer


class TaskItems(Artifact[TaskManifest]):
    manifest_type = TaskManifest

    def read(self) -> list[TaskItem]:
        return list(self.lines("items.jsonl", TaskItem))
