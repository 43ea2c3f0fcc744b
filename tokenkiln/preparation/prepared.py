"""What `tokenkiln.prepare` returns: a source's examples in memory."""

import html
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, overload

import numpy as np

from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.core.terminal import counted, tally
from tokenkiln.preparation.display import as_html, as_plain
from tokenkiln.preparation.records import Drop, Example, Examples

_SHOWN = 3  # examples, in a notebook
_IGNORED = -100


@dataclass(frozen=True, repr=False, eq=False)
class PreparedExample(Example):
    """One example. It prints with its targets between ⟦ and ⟧, and a notebook shows them in green."""

    _tokenizer: Tokenizer = field(kw_only=True)

    @property
    def token_texts(self) -> list[str]:
        """Return each token's text."""
        return self._tokenizer.token_texts(self.tokens)

    def __repr__(self) -> str:
        return as_plain(self.token_texts, self.mask)

    def _repr_html_(self) -> str:
        return as_html(self.token_texts, self.mask)


class Prepared(Sequence[PreparedExample]):
    """Examples in the order of their rows. `dropped` has each row that gave none, with its `reason`.

    `unread` counts the rows with each column that nothing used, and `notes` the examples that have lost something.
    """

    def __init__(self, examples: Examples, tokenizer: Tokenizer) -> None:
        """Copy the examples into memory, so that their files may be deleted."""
        self._tokenizer, self._has_pairs = tokenizer, bool(examples.manifest.has_pairs)
        self._tokens, self._mask = examples.copy_of("tokens.bin", examples.dtype), examples.copy_of("mask.bin", "u1")
        self._offsets, self._rows = examples.copy_of("offsets.bin", "<i8"), examples.copy_of("rows.bin", "<i8")
        self.manifest = examples.manifest
        self.dropped: list[Drop] = examples.drops()
        self.unread, self.notes = examples.manifest.unread or {}, examples.manifest.notes

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> PreparedExample: ...

    @overload
    def __getitem__(self, index: slice) -> list[PreparedExample]: ...

    def __getitem__(self, index: int | slice) -> PreparedExample | list[PreparedExample]:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        index = range(len(self))[index]
        own, is_rejected = slice(*self._offsets[index : index + 2]), self._has_pairs and index % 2 == 1
        tokens = self._tokens[own].astype(np.int64)  # torch has next to no use for unsigned ones
        return PreparedExample(tokens, self._mask[own], int(self._rows[index]), is_rejected, _tokenizer=self._tokenizer)

    def to_dataset(self) -> Any:
        """Return a `datasets.Dataset` with `input_ids` and unshifted `labels`. Of a pair, it has the chosen answer."""
        import datasets
        import pyarrow as pa

        ids = self._tokens.astype(np.int32)
        columns = {"input_ids": ids, "labels": np.where(self._mask == 1, ids, _IGNORED)}
        table = pa.table({name: pa.LargeListArray.from_arrays(self._offsets, own) for name, own in columns.items()})
        return datasets.Dataset(table.take(np.arange(0, len(self), 2)) if self._has_pairs else table)

    def __repr__(self) -> str:
        made = self.manifest
        size = f"{counted(made.examples, 'example')} from {counted(made.rows, 'row')}, {counted(made.tokens, 'token')}"
        return f"{size}, {counted(made.targets, 'target')}" + (
            f"; dropped: {tally(made.dropped)}" if made.dropped else ""
        )

    def _repr_html_(self) -> str:
        return f"<p>{html.escape(repr(self))}</p>" + "".join(example._repr_html_() for example in self[:_SHOWN])
