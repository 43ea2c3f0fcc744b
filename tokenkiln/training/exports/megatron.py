"""Export for Megatron: its indexed .bin and .idx if all text is trained, and otherwise Megatron-Bridge's packed form.

An indexed data set has no mask. Megatron joins its documents end to end, so each must end with the end token.
"""

import struct
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.core.errors import KilnError
from tokenkiln.core.terminal import counted
from tokenkiln.preparation.records import Packed
from tokenkiln.training.exports.base import Export, Selection, TableRow, nested, record_batches
from tokenkiln.training.workspace import Workspace

_TYPE_CODES = {"uint16": 8, "int32": 4}  # it has no uint32
_BRIDGE = pa.schema(
    [("input_ids", nested(pa.int32(), 1)), ("seq_start_id", nested(pa.int32(), 1)), ("loss_mask", nested(pa.int8(), 1))]
)


def export(selection: Selection) -> Export:
    """Lay out a split in the one of Megatron's two forms that loses no mask."""
    packed, split = selection.pack("megatron")
    totals = packed.manifest.splits[split]
    if totals.targets == totals.tokens - totals.examples:  # all but each example's first token
        return _indexed(selection.workspace, packed, split)
    return _bridge(packed, split)


def _indexed(workspace: Workspace, packed: Packed, split: str) -> Export:
    tokenizer, warnings = Tokenizer(workspace.root / "data/tokenizer"), set[str]()
    dtype = np.dtype("<u2" if packed.manifest.dtype == "uint16" else "<i4")

    def write(folder: Path) -> str:
        lengths, closed = [], 0
        with (folder / f"{split}.bin").open("wb") as file:
            for document in _documents(workspace, packed, split, tokenizer):
                if document[-1] != tokenizer.eos_id:
                    document, closed = np.append(document, tokenizer.eos_id), closed + 1
                file.write(document.astype(dtype).data)
                lengths.append(len(document))
        if closed:
            warnings.add(f"{counted(closed, 'document')} lacked the end token and got one, since Megatron joins them.")
        sizes = np.array(lengths, "<i4")
        starts = (np.cumsum(sizes, dtype="<i8") - sizes) * dtype.itemsize
        header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, _TYPE_CODES[dtype.name], len(sizes), len(sizes) + 1)
        arrays = (sizes, starts, np.arange(len(sizes) + 1, dtype="<i8"))
        (folder / f"{split}.idx").write_bytes(header + b"".join(array.tobytes() for array in arrays))
        return f"{counted(len(sizes), 'document')} as {split}.bin and {split}.idx"

    return Export(
        write, warnings, f"--data-path FOLDER/{split}\n# its tokenizer's end token must be {tokenizer.eos_id}"
    )


def _documents(workspace: Workspace, packed: Packed, split: str, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """Yield each document in the pack's order, with the pieces joined that it was cut into."""
    index, tokens = packed.index(split), packed.tokens(split)
    following = _next_pieces(workspace, packed, split, tokenizer.eos_id)
    is_first = np.ones(len(index), bool)
    is_first[following[following >= 0]] = False
    for entry in np.flatnonzero(is_first):
        pieces: list[np.ndarray] = []
        while entry >= 0:
            _, _, start, length = index[entry]
            has_own_start = bool(pieces) and tokens[start] == tokenizer.bos_id
            pieces.append(tokens[start + has_own_start : start + length])
            entry = following[entry]
        yield np.concatenate(pieces)


def _next_pieces(workspace: Workspace, packed: Packed, split: str, end: int) -> np.ndarray:
    """Return for each entry of the index the one that holds its document's next piece, or -1."""
    index, following = packed.index(split), np.full(len(packed.index(split)), -1)
    is_open = packed.tokens(split)[index["start"] + index["length"] - 1] != end
    for source in np.unique(index["source"][is_open]).tolist():
        examples = workspace.examples(packed.manifest.sources[source].name)
        own = np.flatnonzero(index["source"] == source)
        own = own[np.argsort(index["example"][own], kind="stable")]
        copies = np.arange(len(own)) - np.searchsorted(index["example"][own], index["example"][own])  # by a weight
        order = np.argsort(copies, kind="stable")
        own, numbers = own[order], index["example"][own[order]]
        goes_on = (np.diff(numbers) == 1) & (np.diff(examples.rows[numbers]) == 0) & (np.diff(copies[order]) == 0)
        goes_on &= (is_open[own] & (index["length"][own] == np.diff(examples.offsets)[numbers]))[:-1]
        following[own[:-1][goes_on]] = own[1:][goes_on]
    return following


def _bridge(packed: Packed, split: str) -> Export:
    if packed.manifest.strategy != "best_fit":
        raise KilnError("with masks, megatron needs whole examples in each sequence. Set pack.strategy: best_fit.")
    index, tokens, mask, width = packed.index(split), packed.tokens(split), packed.mask(split), packed.manifest.seq_len
    bounds = np.searchsorted(index["start"], np.arange(packed.manifest.splits[split].rows + 1) * width)

    def rows() -> Iterator[TableRow]:
        for first, end in pairwise(bounds):
            starts = index["start"][first:end]
            used = slice(starts[0], starts[-1] + index["length"][end - 1])
            # It wants the mask at the position that predicts. No example's first token is a target, so each ends in 0.
            yield {"input_ids": tokens[used], "seq_start_id": starts - starts[0], "loss_mask": np.roll(mask[used], -1)}

    def write(folder: Path) -> str:
        with pq.ParquetWriter(folder / f"{split}.idx.parquet", _BRIDGE) as writer:
            for batch in record_batches(_BRIDGE, rows()):
                writer.write_batch(batch)
        return f"{counted(len(bounds) - 1, 'packed sequence')} with masks, for Megatron-Bridge, as {split}.idx.parquet"

    settings = f"packed_sequence_size: {width}\npacked_{split}_data_path: FOLDER/{split}.idx.parquet"
    warning = "this layout follows Megatron-Bridge's source, but its reader has not been run on it."
    return Export(write, {warning}, f"# for PackedSequenceSpecs\n{settings}")
