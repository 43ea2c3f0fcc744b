"""Right-padded batches of one source, for a hand-written training or generation loop."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from tokenkiln.artifacts.examples import Examples
from tokenkiln.artifacts.raw import RawRows
from tokenkiln.loading.dataset import IGNORED, Tensors, shifted
from tokenkiln.rows.values import as_text, cell, parse
from tokenkiln.util.errors import KilnError, nearest
from tokenkiln.util.sampling import covering_subset, equal_lengths


def select(
    examples: Examples,
    raw: Callable[[], RawRows],
    families: Sequence[str] | None,
    max_items: int | None,
    max_tokens: int | None,
) -> list[int]:
    chosen = np.flatnonzero(np.diff(examples.offsets) <= (max_tokens or np.inf)).tolist()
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
    def __init__(
        self, examples: Examples, chosen: list[int], pad_id: int, everything: bool, shift_labels: bool
    ) -> None:
        self._examples, self._chosen, self._pad_id = examples, chosen, pad_id
        self._everything, self._shift = everything, shift_labels

    def __len__(self) -> int:
        return len(self._chosen)

    def sequential(self, batch_size: int) -> Iterator[Tensors]:
        for start in range(0, len(self), batch_size):
            yield self._collate(self._chosen[start : start + batch_size])

    def random(self, batch_size: int, seed: int) -> Iterator[Tensors]:
        """Without end, drawn with replacement."""
        rng = np.random.default_rng(seed)
        while True:
            yield self._collate([self._chosen[i] for i in rng.integers(0, len(self), batch_size)])

    def prompt_buckets(self, batch_size: int) -> Iterator[Tensors]:
        """`input_ids` of equally long prompts (all before the first target), and each one's `example` number."""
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
