"""Turn preference pairs into tensors. A row holds whole pairs, so that a pair is always in one batch."""

from collections.abc import Sequence

import numpy as np
import torch

from tokenkiln.models.inference.forest import shared_length
from tokenkiln.preparation.corpus import shuffled
from tokenkiln.preparation.records import PackedData
from tokenkiln.training.dataset import PackedDataset, Tensors, joined


class PairDataset(PackedDataset):
    """A split whose index has each chosen answer and then its rejected one, in rows whose trees fit `seq_len`.

    `reference` has the starting model's log-probability of each entry's answer, or NaN while that is not known.
    """

    def __init__(self, data: PackedData, split: str, reference: np.ndarray | None = None) -> None:
        super().__init__(data, split, {})
        self.split, self.examples = split, PackedDataset(data, split, {}, packed=False)
        self.reference = np.full(len(self.examples), np.nan, np.float32) if reference is None else reference
        self.rows = self.rows_of(shuffled(len(self.examples) // 2, 0))
        self.packed_length = max(self.packed_length, 2 * self.longest)

    def rows_of(self, pairs: np.ndarray) -> list[list[int]]:
        """Cut pairs into rows, and return each row's entries. A pair that is longer than a row gets its own."""
        index, tokens, rows, room = self._data.index(self._split), self._data.tokens(self._split), list[list[int]](), 0
        for pair in pairs.tolist():
            chosen, rejected = (
                tokens[start : start + length] for _, _, start, length in index[2 * pair : 2 * pair + 2]
            )
            nodes = len(chosen) + len(rejected) - shared_length(chosen, rejected)
            if nodes > room:
                rows.append([])
                room = self._data.manifest.seq_len
            rows[-1] += [2 * pair, 2 * pair + 1]
            room -= nodes
        return rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Tensors:
        return self.item_of(self.rows[index])

    def item_of(self, entries: list[int]) -> Tensors:
        """Return the row with these entries."""
        return joined([self.examples[entry] for entry in entries]) | {
            "reference": torch.tensor(self.reference[entries])
        }

    def in_families(self) -> torch.utils.data.Dataset:
        """Return this dataset, whose rows keep each prompt's two answers together already."""
        return self

    def collate(self, items: Sequence[Tensors], unpack: bool = False) -> Tensors:
        """Make a batch, with each answer's `reference`, and each token's place among those as `answer_of_token`."""
        reference = torch.cat([item["reference"] for item in items])
        places = torch.arange(len(reference)).split([len(item["reference"]) for item in items])
        numbered = [item | {"sources": own} for item, own in zip(items, places, strict=True)]
        extra = {"reference": reference, "answer_of_token": self.source_of_tokens(numbered, unpack)}
        return super().collate(items, unpack) | extra
