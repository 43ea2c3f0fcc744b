"""Lays one split's examples out, and writes its files."""

import math
from pathlib import Path

import numpy as np

from tokenkiln.artifacts.examples import token_dtype
from tokenkiln.artifacts.packed import INDEX, PackedSplit
from tokenkiln.config.schema import Pack
from tokenkiln.stages.pack.copying import copy_runs
from tokenkiln.stages.pack.corpus import Corpus
from tokenkiln.stages.pack.fitting import best_fit
from tokenkiln.stages.pack.mixing import shuffled
from tokenkiln.tokenization.tokenizer import Tokenizer
from tokenkiln.util.terminal import progress

_WRITE_TOKENS = 2**22


def _lay_out(corpus: Corpus, picked: np.ndarray, settings: Pack) -> tuple[np.ndarray, np.ndarray, int]:
    """The examples in their order on disk, their starts, and the length of the stream."""
    picked = picked.astype(np.min_scalar_type(len(corpus.length)))
    if settings.shuffle:
        picked = picked[shuffled(len(picked), settings.seed)]
    if settings.strategy == "concat":
        starts = _before_each(corpus.length[picked])
        return picked, starts, int(starts[-1] + corpus.length[picked[-1]])
    rows = best_fit(corpus.length[picked], settings.seq_len)
    n_rows = int(rows.max()) + 1
    # Ordering shuffled rows by their first example would put rows of many short examples early.
    row_order = (
        shuffled(n_rows, settings.seed) if settings.shuffle else np.argsort(np.unique(rows, return_index=True)[1])
    )
    rows = np.argsort(row_order).astype(rows.dtype)[rows]  # each example's row, numbered as on disk
    picked, held = picked[np.argsort(rows, kind="stable")], np.bincount(rows)
    starts = _before_each(corpus.length[picked])
    # Each row moves from the end of the one before it to its own place.
    starts += np.repeat(np.arange(n_rows) * settings.seq_len - starts[_before_each(held)], held)
    return picked, starts, n_rows * settings.seq_len


def _before_each(sizes: np.ndarray) -> np.ndarray:
    totals = np.cumsum(sizes, dtype=np.int64)
    totals -= sizes
    return totals


def write_split(
    folder: Path, split: str, corpus: Corpus, picked: np.ndarray, settings: Pack, tokenizer: Tokenizer
) -> PackedSplit:
    if not len(picked):
        return PackedSplit(examples=0, tokens=0, targets=0, rows=0, fill=0.0)
    picked, starts, total = _lay_out(corpus, picked, settings)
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
            chosen, index = picked[first:last], np.empty(last - first, INDEX)
            index["source"], index["start"], index["length"] = (
                corpus.source[chosen],
                starts[first:last],
                corpus.length[chosen],
            )
            index["example"] = chosen - corpus.firsts[index["source"]]
            tokens = np.full(end - base, tokenizer.pad_id, token_dtype(tokenizer.vocab_size))
            mask = np.zeros(end - base, np.uint8)
            for source in np.unique(index["source"]).tolist():
                own, examples = index[index["source"] == source], corpus.examples[source]
                runs = offsets[source][own["example"]], own["start"] - base, own["length"]
                copy_runs(examples.file("tokens.bin"), tokens, *runs)
                copy_runs(examples.file("mask.bin"), mask, *runs)
            for file, array in ((token_file, tokens), (mask_file, mask), (index_file, index)):
                file.write(array.data)
            targets += int(np.count_nonzero(mask))
            advance(len(tokens))
    real = int(corpus.length[picked].sum())
    return PackedSplit(len(picked), real, targets, rows=math.ceil(total / settings.seq_len), fill=real / total)
