"""`Workspace`, through which a user's own code reads what the pipeline has made."""

import os
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.core.errors import KilnError, choose, nearest
from tokenkiln.core.ownership import MANIFEST
from tokenkiln.core.terminal import warn
from tokenkiln.distill.shards import TeacherLogits
from tokenkiln.evaluation.records import Prompts
from tokenkiln.evaluation.results import Results
from tokenkiln.evaluation.statistics import compare
from tokenkiln.preparation.records import SPLITS, Examples, Packed, RawRows

if TYPE_CHECKING:
    from tokenkiln.training.dataset import Batches, PackedDataset


class Workspace:
    """A reader of a workspace's results. It checks each file's checksum on first use, unless `verify` is off."""

    def __init__(self, root: str | os.PathLike[str] = ".", *, verify: bool = True) -> None:
        self.root, self._verify = Path(root).absolute(), verify
        if not (self.root / "data").is_dir():
            raise KilnError(f"{self.root} is not a workspace: it has no data folder.")

    def _folder(self, *parts: str) -> Path:
        folder = self.root / "data" / parts[0]
        for part in parts[1:]:
            if not (folder / part).is_dir():
                present = sorted(path.name for path in folder.glob("*") if path.is_dir())
                raise KilnError(
                    f"{folder / part} is missing. {nearest(part, present)} `dvc repro` makes it; `dvc pull` fetches it."
                )
            folder /= part
        return folder

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._folder("tokenizer"), self._verify)

    def decode(self, ids: Iterable[int]) -> str:
        """Decode ids of the workspace's tokenizer, special tokens included."""
        return self._tokenizer.decode(ids)

    def examples(self, source: str) -> Examples:
        """Return a source's examples in the order of their rows, each with `tokens`, `mask` and `row`."""
        return Examples(self._folder("formatted", source), self._verify)

    def teacher(self, teacher: str, source: str) -> TeacherLogits:
        """Return a teacher's distributions for a source. Entry i belongs to `examples(source)[i]`."""
        logits = TeacherLogits(self._folder("logits", teacher, source), self._verify)
        if (self.root / "data/formatted" / source / MANIFEST).exists():
            logits.require_tokens(self.examples(source).tokens_hash)
        return logits

    def dataset(
        self,
        split: str = "train",
        teacher: str | Mapping[str, str] | None = None,
        *,
        packed: bool = True,
        shift_labels: bool = False,
    ) -> "PackedDataset":
        """Return a torch Dataset of packed sequences or single examples. It needs only data/packed and data/logits.

        `teacher` is one for all sources, or one for each source that has any. With a teacher, it also reads
        data/tokenizer if that is there, to know the control tokens inside an answer.
        """
        from tokenkiln.training.dataset import PackedDataset

        data = Packed(self._folder("packed"), self._verify)
        names = [source.name for source in data.manifest.sources]
        teachers = dict.fromkeys(names, teacher) if isinstance(teacher, str) else teacher or {}
        logits = {
            choose("teacher", source, names): self._folder("logits", own) / source for source, own in teachers.items()
        }
        split = choose("split", split, SPLITS)
        markup = self._tokenizer.markup if teacher and (self.root / "data/tokenizer" / MANIFEST).exists() else ()
        return PackedDataset(
            data, split, logits, packed=packed, shift_labels=shift_labels, verify=self._verify, markup=markup
        )

    def batches(
        self,
        source: str,
        *,
        loss_span: str = "answer",
        families: Sequence[str] | None = None,
        max_items: int | None = None,
        max_tokens: int | None = None,
        shift_labels: bool = False,
    ) -> "Batches":
        """Return a maker of right-padded batches of one source's examples."""
        from tokenkiln.training.dataset import Batches, select_examples

        examples = self.examples(source)
        chosen = select_examples(
            examples, lambda: RawRows(self._folder("raw", source), self._verify), families, max_items, max_tokens
        )
        everything = choose("loss_span", loss_span, ("answer", "all")) == "all"
        return Batches(examples, chosen, self._tokenizer.pad_id, everything, shift_labels)

    def prompts(self, model: str, task: str) -> Prompts:
        """Return a task's prompts as a model's ids. This needs neither torch nor a tokenizer."""
        return Prompts(self._folder("prompts", model, task), self._verify)

    def metrics(self, model: str, task: str) -> dict[str, Any]:
        """Return a model's metrics on a task, as its metrics.json has them."""
        return Results(self._folder("eval", model, task), self._verify).metrics()

    def compare(self, first: str, second: str, task: str) -> dict[str, float]:
        """Return the first model's main metric less the second's, with the paired difference's standard error."""
        a, b = (Results(self._folder("eval", model, task), self._verify) for model in (first, second))
        if not (found := compare(task, first, second, a, b)):
            raise KilnError(f"tasks.{task}: {a.headline().metric} has no value for each item, so it cannot be paired.")
        for text in found.warnings:
            warn(f"{first} against {second} on {task}: {text}.")
        return {"difference": found.difference, "stderr": found.stderr, "n": found.n}
