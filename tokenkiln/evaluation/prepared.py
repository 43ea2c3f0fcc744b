"""A task as the `task` stage stores it, whether its rows are ours or lm-eval's."""

from collections.abc import Sequence
from dataclasses import dataclass

from tokenkiln.artifacts.tasks import TaskItem, TaskManifest
from tokenkiln.util.errors import KilnError
from tokenkiln.util.sampling import covering_subset


@dataclass(frozen=True)
class PreparedTask:
    items: list[TaskItem]
    # The texts by which `pack` recognises each item. Also of those outside a subset, which a later run may score.
    questions: list[list[str]]
    answers: list[list[str]]
    manifest: TaskManifest


def choose_subset(key: str, families: Sequence[str | None], size: int | None, seed: int) -> list[int]:
    if size and size < len(set(families)):
        raise KilnError(f"{key}.subset: {size} items cannot cover {len(set(families))} families.")
    return covering_subset(families, size, seed)
