"""Lay one split's examples out in packed sequences of `seq_len` tokens, and write the split's files."""

import math
import os
from array import array
from pathlib import Path

import numpy as np

from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.core.terminal import progress
from tokenkiln.preparation.config import PackConfig
from tokenkiln.preparation.corpus import Corpus, shuffled
from tokenkiln.preparation.records import PACK_INDEX, PackedSplit, token_dtype

_WRITE_TOKENS = 2**22


def lay_out(corpus: Corpus, picked: np.ndarray, settings: PackConfig) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the examples in their order on disk, where each one starts, and the length of the whole stream."""
    picked = picked.astype(np.min_scalar_type(len(corpus.length)))
    if settings.shuffle:
        picked = picked[shuffled(len(picked), settings.seed)]
    if settings.strategy == "concat":
        starts = _before_each(corpus.length[picked])
        return picked, starts, int(starts[-1] + corpus.length[picked[-1]])
    seqs = best_fit(corpus.length[picked], settings.seq_len)
    n_seqs = int(seqs.max()) + 1
    # Ordering shuffled sequences by their first example would put sequences of many short examples early.
    order = shuffled(n_seqs, settings.seed) if settings.shuffle else np.argsort(np.unique(seqs, return_index=True)[1])
    seqs = np.argsort(order).astype(seqs.dtype)[seqs]  # each example's sequence, numbered as on disk
    picked, held = picked[np.argsort(seqs, kind="stable")], np.bincount(seqs)
    starts = _before_each(corpus.length[picked])
    # Each sequence moves from the end of the one before it to its own place.
    starts += np.repeat(np.arange(n_seqs) * settings.seq_len - starts[_before_each(held)], held)
    return picked, starts, n_seqs * settings.seq_len


def _before_each(sizes: np.ndarray) -> np.ndarray:
    totals = np.cumsum(sizes, dtype=np.int64)
    totals -= sizes
    return totals


def write_split(
    folder: Path, split: str, corpus: Corpus, picked: np.ndarray, settings: PackConfig, tokenizer: Tokenizer
) -> PackedSplit:
    """Pack the `picked` examples of the corpus, write their tokens, mask and index, and return the totals."""
    if not len(picked):
        return totals_of(corpus.length[:0], 0, 0, settings)
    picked, starts, total = lay_out(corpus, picked, settings)
    offsets = [examples.copy_of("offsets.bin", "<i8") for examples in corpus.examples]
    cuts = np.unique([*np.searchsorted(starts, np.arange(0, total, _WRITE_TOKENS)), len(picked)])
    bounds, targets = [*starts[cuts[:-1]].tolist(), total], 0
    with (
        (folder / f"{split}.bin").open("wb") as token_file,
        (folder / f"{split}_mask.bin").open("wb") as mask_file,
        (folder / f"{split}_index.bin").open("wb") as index_file,
        progress(f"pack {split}", total, "tokens") as advance,
    ):
        for first, last, base, end in zip(cuts, cuts[1:], bounds, bounds[1:], strict=False):
            index = index_of(corpus, picked[first:last], starts[first:last])
            tokens = np.full(end - base, tokenizer.pad_id, token_dtype(tokenizer.vocab_size))
            mask = np.zeros(end - base, np.uint8)
            for source in np.unique(index["source"]).tolist():
                own, examples = index[index["source"] == source], corpus.examples[source]
                runs = offsets[source][own["example"]], own["start"] - base, own["length"]
                copy_runs(examples.file("tokens.bin"), tokens, *runs)
                copy_runs(examples.file("mask.bin"), mask, *runs)
            for file, values in ((token_file, tokens), (mask_file, mask), (index_file, index)):
                file.write(values.data)
            targets += int(np.count_nonzero(mask))
            advance(len(tokens))
    return totals_of(corpus.length[picked], targets, total, settings)


def index_of(corpus: Corpus, picked: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the entries of a split's index for examples that start at these places."""
    index = np.empty(len(picked), PACK_INDEX)
    index["source"], index["start"], index["length"] = corpus.source[picked], starts, corpus.length[picked]
    index["example"] = picked - corpus.firsts[index["source"]]
    return index


def totals_of(lengths: np.ndarray, targets: int, total: int, settings: PackConfig) -> PackedSplit:
    """Return the totals of a split whose examples have these lengths, in a stream of `total` tokens."""
    real = int(lengths.sum())
    return PackedSplit(len(lengths), real, targets, rows=math.ceil(total / settings.seq_len), fill=real / max(total, 1))


def best_fit(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Assign each example to a sequence by best-fit decreasing: longest first, into the fullest one with room."""
    seqs_with_room: dict[int, array[int]] = {}
    rooms = 0  # bit r is set while some sequence has exactly r tokens free
    filled, taken, n_seqs = array("I"), array("i"), 0  # a sequence, and how many examples in turn it takes
    sizes, counts = np.unique(lengths, return_counts=True)
    for length, left in zip(sizes[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while left:
            if enough := rooms >> length:  # without the bits for rooms that are too small
                lowest_bit = enough & -enough
                room = length + lowest_bit.bit_length() - 1
                seq = seqs_with_room[room].pop()
                if not seqs_with_room[room]:
                    rooms ^= 1 << room
            else:
                room, seq, n_seqs = capacity, n_seqs, n_seqs + 1
            count = min(left, room // length)  # it stays the fullest such sequence for as long as another one fits
            room, left = room - count * length, left - count
            seqs_with_room.setdefault(room, array("I")).append(seq)
            rooms |= 1 << room
            filled.append(seq)
            taken.append(count)
    seqs = np.empty(len(lengths), np.uint32)
    seqs[np.argsort(-lengths, kind="stable")] = np.repeat(filled, taken)
    return seqs


def copy_runs(path: Path, array: np.ndarray, sources: np.ndarray, targets: np.ndarray, lengths: np.ndarray) -> None:
    """Copy `lengths[i]` elements from `sources[i]` in a file to `targets[i]` in an array, for each i.

    The file is not mapped, so that memory does not grow with the corpus.
    """
    in_bytes = np.column_stack([sources, targets, lengths])[np.argsort(sources)] * array.itemsize
    out = array.view("u1").data
    with path.open("rb", buffering=0) as file:
        for source, target, length in in_bytes.tolist():
            out[target : target + length] = os.pread(file.fileno(), length, source)
