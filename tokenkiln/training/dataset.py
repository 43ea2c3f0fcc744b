"""Turn stored examples into tensors: the pack with its teacher's distributions, or one source in padded batches."""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tokenkiln.core.errors import KilnError, nearest
from tokenkiln.core.json_values import as_text, cell, parse
from tokenkiln.core.sampling import covering_subset, equal_lengths
from tokenkiln.distill.shards import TeacherLogits
from tokenkiln.preparation.records import Examples, PackedData, RawRows
from tokenkiln.training.families import rows_of_families
from tokenkiln.training.guard import TEACHER_IS_DROPPED, guard_collator
from tokenkiln.training.loss import IGNORED
from tokenkiln.training.teaching import unexpected_tokens

Tensors = dict[str, Tensor]


def shifted(values: np.ndarray, fill: int) -> np.ndarray:
    """Move values one place to the left, and put `fill` at the end."""
    return np.append(values[1:], np.array(fill, values.dtype))


class PackedDataset(torch.utils.data.Dataset):
    """One split of the pack as a torch Dataset, of packed sequences or, without `packed`, of single examples.

    An item has `input_ids`, `labels`, `position_ids`, `boundaries` (each example's start, then the end) and `sources`
    (each example's index in the dataset's `sources`). `logits` has the folder of a teacher's shards for each source
    that has a teacher. With any, an item also has
    `teacher_mask`, which is true at each label that has a teacher distribution, and those distributions in order as
    `teacher_ids`, `teacher_logprobs` and `teacher_actual`. A control token that the teacher does not expect has none.
    `markup` has the ids of the tokenizer's control tokens. If a turn's end is spelt in `end_pieces` ordinary tokens,
    those have none either.
    """

    def __init__(
        self,
        data: PackedData,
        split: str,
        logits: Mapping[str, Path],
        *,
        packed: bool = True,
        shift_labels: bool = False,
        verify: bool = True,
        markup: Collection[int] = (),
        end_pieces: int = 0,
    ) -> None:
        self._data, self._split, self._packed, self._shift = data, split, packed, shift_labels
        self._starts = np.ascontiguousarray(data.index(split)["start"])
        # Opening the files checks them, once here and not again in every DataLoader worker.
        data.tokens(split)
        data.mask(split)
        self.teachers: dict[int, TeacherLogits] = {}  # by their sources' places in the pack
        for number, source in enumerate(data.manifest.sources):
            if source.name in logits:
                self.teachers[number] = TeacherLogits(logits[source.name], verify)
                self.teachers[number].require_tokens(source.tokens_hash)
        self.untaught = unexpected_tokens(data, self.teachers, markup)  # for each of those sources
        self._untaught_ids = {source: np.array(list(own), np.int64) for source, own in self.untaught.items()}
        self._end_pieces = end_pieces
        if self.teachers:
            self._share_checks()
        self.top_k, self.temperature = _width_and_temperature(self.teachers.values())
        self.packed_length = data.manifest.seq_len if packed else 0
        self.sources = [source.name for source in data.manifest.sources]
        self.pad_id, self.vocab_size = data.manifest.pad_id, data.manifest.vocab_size
        self.longest = int(data.index(split)["length"].max(initial=0))  # example

    def _share_checks(self) -> None:
        """Share one flag for each shard among DataLoader workers, so that only one of them checks its checksum."""
        counts = [len(teacher.manifest.shards) for teacher in self.teachers.values()]
        flags = torch.zeros(sum(counts), dtype=torch.bool).share_memory_()
        for teacher, own in zip(self.teachers.values(), flags.split(counts), strict=True):
            teacher.checked = own.copy_(torch.from_numpy(teacher.checked))

    def __len__(self) -> int:
        split = self._data.manifest.splits[self._split]
        return split.rows if self._packed else split.examples

    def __iter__(self) -> Iterator[Tensors]:
        return map(self.__getitem__, range(len(self)))

    def in_families(self) -> torch.utils.data.Dataset:
        """Return the same examples in rows that keep those with a long shared prefix together, for tree attention."""
        if not self._packed or (rows := rows_of_families(self._data, self._split)) is None:
            return self
        examples = copy.copy(self)
        examples._packed = False
        return _Rows(examples, rows)

    def __getitem__(self, index: int) -> Tensors:
        guard_collator(self._shift)
        index, table = range(len(self))[index], self._data.index(self._split)
        if self._packed:
            start = index * self._data.manifest.seq_len
            end = min(start + self._data.manifest.seq_len, len(self._data.tokens(self._split)))
            # With `concat`, a packed sequence may begin inside an example.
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
            "sources": entries["source"].copy(),
        }
        if self.teachers:
            for _ in range(self._end_pieces):  # takes the last token off each run of targets
                targets = targets & shifted(targets, False)
            item |= self._teacher_distributions(entries, start, boundaries, tokens, targets)
        return {name: torch.from_numpy(array) for name, array in item.items()}

    def _teacher_distributions(
        self, entries: np.ndarray, start: int, boundaries: np.ndarray, tokens: np.ndarray, targets: np.ndarray
    ) -> dict[str, np.ndarray]:
        taught = np.zeros(len(targets), bool)
        ids, logprobs = [np.empty((0, self.top_k), np.int64)], [np.empty((0, self.top_k), np.float32)]
        actual = [np.empty(0, np.float32)]
        for (source, example, first, _), (left, right) in zip(entries.tolist(), pairwise(boundaries), strict=True):
            if (teacher := self.teachers.get(source)) and example < len(teacher):
                stored, places = teacher[example], np.flatnonzero(targets[left:right]) + left
                places = places[(tokens[places, None] != self._untaught_ids[source]).all(1)]
                described = teacher.row_positions(self._data.mask(self._split)[first : start + right])
                rows = described.searchsorted(places + start - first)
                taught[places] = stored.counts[rows] > 0
                rows = rows[taught[places]]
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
        """Make a batch for `model(**batch)`. With `unpack`, each example is a right-padded sequence of its own."""
        if self.teachers and "teacher_ids" not in items[0]:
            raise KilnError(TEACHER_IS_DROPPED)
        if unpack and "boundaries" not in items[0]:
            raise KilnError(
                "Trainer has removed the items' boundaries, which unpack needs. Set remove_unused_columns=False."
            )
        fills = {
            "input_ids": self.pad_id,
            "labels": IGNORED,
            "position_ids": 0,
            "teacher_mask": False,
        }
        spans = _sequences(items, unpack)
        batch = {
            name: pad_sequence([item[name][span] for item, span in spans], batch_first=True, padding_value=fill)
            for name, fill in fills.items()
            if name in items[0]
        }
        if unpack or not self._packed:
            batch["attention_mask"] = pad_sequence(
                [torch.ones_like(item["labels"][span]) for item, span in spans], batch_first=True
            )
            batch.pop("position_ids", None)  # Trainer has removed them already if the model takes none
        else:
            # transformers keeps examples apart by position_ids only when there is no attention mask and no cache.
            batch["use_cache"] = torch.tensor(False)
        if self.teachers:
            names = ("teacher_ids", "teacher_logprobs", "teacher_actual")
            batch |= {name: torch.cat([item[name] for item in items]) for name in names if name in items[0]}
            batch["teacher_temperature"] = torch.tensor(self.temperature)
        if self._shift:
            batch["labels_are_shifted"] = torch.tensor(True)
        return batch

    def source_of_tokens(self, items: Sequence[Tensors], unpack: bool = False) -> Tensor:
        """Return each token's index in `sources`, or -1 for padding, in the shape that `collate` gives the batch."""
        spread = []
        for item in items:
            own = item["sources"].repeat_interleave(item["boundaries"].diff())
            padded = torch.nn.functional.pad(own, (0, len(item["input_ids"]) - len(own)), value=-1)
            spread.append({"boundaries": item["boundaries"], "sources": padded})
        parts = [item["sources"][span] for item, span in _sequences(spread, unpack)]
        return pad_sequence(parts, batch_first=True, padding_value=-1)


class _Rows(torch.utils.data.Dataset):
    """Rows of chosen examples, each with the keys of a packed sequence, and with no padding."""

    def __init__(self, examples: PackedDataset, rows: list[np.ndarray]) -> None:
        self._examples, self._rows = examples, rows

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Tensors:
        return joined([self._examples[entry] for entry in self._rows[index].tolist()])


def joined(items: Sequence[Tensors]) -> Tensors:
    """Join single examples into one item with the keys of a packed sequence."""
    boundaries = torch.tensor([0, *(len(item["input_ids"]) for item in items)]).cumsum(0)
    return {name: torch.cat([item[name] for item in items]) for name in items[0]} | {"boundaries": boundaries}


def _width_and_temperature(teachers: Iterable[TeacherLogits]) -> tuple[int, float]:
    """Return the most entries in a distribution, and the temperature, which a batch has only one of."""
    stored = [teacher for teacher in teachers if len(teacher)]
    for folder in {teacher.path.parent for teacher in stored}:
        own = [teacher.manifest for teacher in stored if teacher.path.parent == folder]
        # A top_k above the vocabulary's size stores fewer entries, and a student's added tokens change that size.
        widths, asked = {each.top_k for each in own}, {each.asked_top_k or each.top_k for each in own}
        if min(len(widths), len(asked)) > 1 or len({each.temperature for each in own}) > 1:
            raise KilnError(f"{folder} mixes results of different settings. Run `dvc repro`, or `dvc pull` all of it.")
    if len(temperatures := {float(teacher.manifest.temperature) for teacher in stored}) > 1:
        raise KilnError("these teachers have different temperatures, and a batch has only one. Give them the same.")
    return max((teacher.manifest.top_k for teacher in stored), default=1), min(temperatures, default=1.0)


def _sequences(items: Sequence[Tensors], unpack: bool) -> list[tuple[Tensors, slice]]:
    """Return the item and the part of it that make each sequence of a batch."""
    if not unpack:
        return [(item, slice(None)) for item in items]
    return [(item, slice(start, end)) for item in items for start, end in pairwise(item["boundaries"].tolist())]


def select_examples(
    examples: Examples,
    raw: Callable[[], RawRows],
    families: Sequence[str] | None,
    max_items: int | None,
    max_tokens: int | None,
) -> list[int]:
    """Return the indices of a source's examples that pass these filters. `raw` opens its rows, for families."""
    chosen = np.flatnonzero(np.diff(examples.offsets) <= (max_tokens or np.inf)).tolist()
    if examples.manifest.has_pairs:  # never a rejected answer
        chosen = [i for i in chosen if i % 2 == 0]
    if families is not None or max_items:
        with raw().file("rows.jsonl").open("rb") as lines:
            of_row = [as_text(cell(parse(line), "family")) or "" for line in lines]
        wanted = [families] if isinstance(families, str) else families
        for family in wanted or ():
            if family not in of_row:
                raise KilnError(f'families: there is no "{family}". {nearest(family, sorted(set(of_row) - {""}))}')
        family_of = {i: of_row[examples.rows[i] - 1] for i in chosen}
        chosen = [i for i in chosen if wanted is None or family_of[i] in wanted]
        chosen = [chosen[i] for i in covering_subset([family_of[i] for i in chosen], max_items, seed=0)]
    if not chosen:
        raise KilnError(f"no example of {examples.path.name} is left by families and max_tokens.")
    return chosen


class Batches:
    """Right-padded batches of the `chosen` examples. With `everything`, all tokens are labels, not only targets."""

    def __init__(
        self, examples: Examples, chosen: list[int], pad_id: int, everything: bool, shift_labels: bool
    ) -> None:
        self._examples, self._chosen, self._pad_id = examples, chosen, pad_id
        self._everything, self._shift = everything, shift_labels

    def __len__(self) -> int:
        return len(self._chosen)

    def sequential(self, batch_size: int) -> Iterator[Tensors]:
        """Yield batches of all examples in order."""
        for start in range(0, len(self), batch_size):
            yield self._collate(self._chosen[start : start + batch_size])

    def random(self, batch_size: int, seed: int) -> Iterator[Tensors]:
        """Yield batches without end, drawn with replacement."""
        rng = np.random.default_rng(seed)
        while True:
            yield self._collate([self._chosen[i] for i in rng.integers(0, len(self), batch_size)])

    def prompt_buckets(self, batch_size: int) -> Iterator[Tensors]:
        """Yield batches of equally long prompts as `input_ids`, with each one's index as `example`."""
        lengths = [int(self._examples[i].mask.argmax()) for i in self._chosen]
        for bucket in equal_lengths(lengths, range(len(self)), lambda _: batch_size):
            prompts = np.stack([self._examples[self._chosen[i]].tokens[: lengths[i]] for i in bucket])
            yield {
                "input_ids": torch.from_numpy(prompts.astype(np.int64)),
                "example": torch.tensor([self._chosen[i] for i in bucket]),
            }

    def _collate(self, chosen: list[int]) -> Tensors:
        examples = [self._examples[i] for i in chosen]
        shape = len(examples), max(len(example.tokens) for example in examples)
        ids, labels, real = np.full(shape, self._pad_id), np.full(shape, IGNORED), np.zeros(shape, np.int64)
        for row, example in enumerate(examples):
            n = len(example.tokens)
            ids[row, :n], real[row, :n] = example.tokens, 1
            labels[row, 1:n] = np.where((example.mask[1:] == 1) | self._everything, ids[row, 1:n], IGNORED)
            if self._shift:
                labels[row] = shifted(labels[row], IGNORED)
        return {
            "input_ids": torch.from_numpy(ids),
            "attention_mask": torch.from_numpy(real),
            "labels": torch.from_numpy(labels),
        }
