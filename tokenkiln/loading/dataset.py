"""Packed rows, joined with their teacher rows through the pack's index."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tokenkiln.artifacts.packed import Packed
from tokenkiln.artifacts.teacher import TeacherLogits
from tokenkiln.loading.loss import IGNORED
from tokenkiln.util.errors import KilnError

Tensors = dict[str, Tensor]


def shifted(values: np.ndarray, fill: int) -> np.ndarray:
    return np.append(values[1:], np.array(fill, values.dtype))


class PackedDataset(torch.utils.data.Dataset):
    """Items hold `input_ids`, `labels`, `position_ids` and `boundaries` (each example's start, then the end).

    With a teacher they also hold `teacher_mask`, true at each label that has a teacher row, and those rows in order
    as `teacher_ids`, `teacher_logprobs` and `teacher_actual`.
    """

    def __init__(
        self, data: Packed, split: str, logits: Path | None, packed: bool, shift_labels: bool, verify: bool
    ) -> None:
        self._data, self._split, self._packed, self._shift = data, split, packed, shift_labels
        self._starts = np.ascontiguousarray(data.index(split)["start"])
        # Opening the files checks them, once here and not again in every DataLoader worker.
        data.tokens(split)
        data.mask(split)
        self._teachers: list[TeacherLogits] = []  # one for each source
        if logits:
            for source in data.manifest.sources:
                self._teachers.append(TeacherLogits(logits / source.name, verify))
                self._teachers[-1].require_tokens(source.tokens_hash)
            self._share_checks()
        settings = {
            (teacher.manifest.top_k, teacher.manifest.temperature) for teacher in self._teachers if len(teacher)
        }
        if len(settings) > 1:
            raise KilnError(f"{logits} mixes results of different settings. Run `dvc repro`, or `dvc pull` all of it.")
        width, temperature = settings.pop() if settings else (1, 1.0)
        self.top_k, self.temperature = int(width), float(temperature)
        self.pad_id, self.vocab_size = data.manifest.pad_id, data.manifest.vocab_size
        self.longest = int(data.index(split)["length"].max(initial=0))  # example

    def _share_checks(self) -> None:
        """Each shard's checksum is then checked once, by whichever DataLoader worker first needs it."""
        counts = [len(teacher.manifest.shards) for teacher in self._teachers]
        flags = torch.zeros(sum(counts), dtype=torch.bool).share_memory_()
        for teacher, own in zip(self._teachers, flags.split(counts), strict=True):
            teacher.checked = own

    def __len__(self) -> int:
        split = self._data.manifest.splits[self._split]
        return split.rows if self._packed else split.examples

    def __iter__(self) -> Iterator[Tensors]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Tensors:
        index, table = range(len(self))[index], self._data.index(self._split)
        if self._packed:
            start = index * self._data.manifest.seq_len
            end = min(start + self._data.manifest.seq_len, len(self._data.tokens(self._split)))
            # With `concat`, a row may begin inside an example.
            entries = table[self._starts.searchsorted(start, "right") - 1 : self._starts.searchsorted(end)]
        else:
            entries = table[index : index + 1]
            start, end = entries["start"][0], entries["start"][0] + entries["length"][0]
        boundaries = np.append(entries["start"], entries["start"][-1] + entries["length"][-1]).clip(start, end) - start
        tokens = self._data.tokens(self._split)[start:end].astype(np.int64)
        targets = self._data.mask(self._split)[start:end].astype(bool)
        targets[boundaries[:-1]] = False  # no token is predicted from another example
        labels = np.where(targets, tokens, IGNORED)
        item = {
            "input_ids": tokens,
            "labels": shifted(labels, IGNORED) if self._shift else labels,
            "position_ids": np.arange(len(tokens)) - np.repeat(boundaries, np.diff(boundaries, append=len(tokens))),
            "boundaries": boundaries,
        }
        if self._teachers:
            item |= self._teacher_rows(entries, start, boundaries, targets)
        return {name: torch.from_numpy(array) for name, array in item.items()}

    def _teacher_rows(
        self, entries: np.ndarray, start: int, boundaries: np.ndarray, targets: np.ndarray
    ) -> dict[str, np.ndarray]:
        taught = np.zeros(len(targets), bool)
        ids, logprobs = [np.empty((0, self.top_k), np.int64)], [np.empty((0, self.top_k), np.float32)]
        actual = [np.empty(0, np.float32)]
        for (source, example, first, _), (left, right) in zip(entries.tolist(), pairwise(boundaries), strict=True):
            teacher = self._teachers[source]
            if example < len(teacher):
                taught[left:right] = targets[left:right]
                described = teacher.row_positions(self._data.mask(self._split)[first : start + right])
                rows = described.searchsorted(np.flatnonzero(targets[left:right]) + start + left - first)
                stored = teacher[example]
                all_ids, all_logprobs = stored.dense(self.top_k)
                chosen = slice(None) if len(rows) == len(all_ids) else rows
                ids.append(all_ids[chosen])
                logprobs.append(all_logprobs[chosen])
                if stored.actual is None or self.temperature != 1:  # it is stored at temperature 1
                    actual.append(np.full(len(rows), np.nan, np.float32))
                else:
                    actual.append(stored.actual[chosen])
        return {
            "teacher_mask": shifted(taught, False) if self._shift else taught,
            "teacher_ids": np.concatenate(ids),
            "teacher_logprobs": np.concatenate(logprobs),
            "teacher_actual": np.concatenate(actual),
        }

    def collate(self, items: Sequence[Tensors], unpack: bool = False) -> Tensors:
        """A batch for `model(**batch)`. With `unpack`, each example gets a right-padded row of its own."""
        if self._teachers and "teacher_ids" not in items[0]:
            raise KilnError(
                "Trainer has removed the teacher's rows from these items, and its own loss would ignore them. "
                "Use tokenkiln.DistillationTrainer, which takes the same arguments."
            )
        fills = {
            "input_ids": self.pad_id,
            "labels": IGNORED,
            "position_ids": 0,
            "teacher_mask": False,
        }
        spans: list[tuple[Tensors, slice]] = []  # one for each row of the batch
        for item in items:
            if unpack:
                spans += [(item, slice(start, end)) for start, end in pairwise(item["boundaries"].tolist())]
            else:
                spans.append((item, slice(None)))
        batch = {
            name: pad_sequence([item[name][span] for item, span in spans], batch_first=True, padding_value=fill)
            for name, fill in fills.items()
            if name in items[0]
        }
        if unpack or not self._packed:
            batch["attention_mask"] = pad_sequence(
                [torch.ones_like(item["labels"][span]) for item, span in spans], batch_first=True
            )
            del batch["position_ids"]
        else:
            # transformers keeps examples apart by position_ids only when there is no attention mask and no cache.
            batch["use_cache"] = torch.tensor(False)
        if self._teachers:
            names = ("teacher_ids", "teacher_logprobs", "teacher_actual")
            batch |= {name: torch.cat([item[name] for item in items]) for name in names if name in items[0]}
            batch["teacher_temperature"] = torch.tensor(self.temperature)
        if self._shift:
            batch["labels_are_shifted"] = torch.tensor(True)
        return batch
