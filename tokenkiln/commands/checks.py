"""What `verify` checks in each kind of artifact beyond its checksums. Each function gives the faults that it finds."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from tokenkiln.artifacts.examples import Examples
from tokenkiln.artifacts.packed import SPLITS, Packed
from tokenkiln.artifacts.prompts import Prompts
from tokenkiln.artifacts.teacher import Shard, TeacherLogits
from tokenkiln.commands.masks import audit_masks
from tokenkiln.tokenization.tokenizer import Tokenizer
from tokenkiln.util.errors import KilnError

Reader = TypeVar("Reader")


def _present(reader: Callable[[Path, bool], Reader], path: Path) -> Reader | None:
    """After a partial pull, what is absent cannot be compared with. What is damaged is reported in its own turn."""
    try:
        return reader(path, False)
    except KilnError:
        return None


def check_formatted(path: Path, data: Path) -> Iterator[str]:
    examples, tokenizer = Examples(path, verify=False), _present(Tokenizer, data / "tokenizer")
    offsets, mask = examples.offsets, examples.mask
    counts_agree = len(offsets) - 1 == len(examples) == len(examples.rows)
    lengths_agree = offsets[-1] == len(examples.tokens) == len(mask)
    if not (counts_agree and lengths_agree) or offsets[0] != 0 or (np.diff(offsets) <= 0).any():
        yield "its tokens, masks and offsets disagree in length"
        return
    starts = offsets[:-1]
    if mask.max() > 1 or mask[starts].any() or not np.maximum.reduceat(mask, starts).all():
        yield "a mask is not 0 or 1, starts with a target or has none"
    elif tokenizer and examples.tokens.max() >= tokenizer.vocab_size:
        yield "an id lies outside the vocabulary"
    elif tokenizer and tokenizer.fingerprint != examples.manifest.tokenizer:
        yield "it was made with another tokenizer than data/tokenizer"
    elif tokenizer:
        yield from audit_masks(examples, Tokenizer(tokenizer.path, fast=False), data)


def check_packed(path: Path, data: Path) -> Iterator[str]:
    packed = Packed(path, verify=False)
    originals: dict[int, Examples] = {}  # by their place among the pack's sources
    for number, source in enumerate(packed.manifest.sources):
        examples = _present(Examples, data / "formatted" / source.name)
        if examples and examples.tokens_hash != source.tokens_hash:
            yield f"it was packed from other tokens than data/formatted/{source.name}"
        elif examples:
            originals[number] = examples
    for split in SPLITS:
        yield from _check_split(packed, split, originals)


def _check_split(packed: Packed, split: str, originals: dict[int, Examples]) -> Iterator[str]:
    tokens, mask, index = packed.tokens(split), packed.mask(split), packed.index(split)
    starts, ends, width = index["start"], index["start"] + index["length"], packed.manifest.seq_len
    if len(tokens) != len(mask) or ends.max(initial=0) > len(tokens) or (starts[1:] < ends[:-1]).any():
        yield f"the tokens, masks and index of {split} disagree"
        return
    if tokens.max(initial=0) >= packed.manifest.vocab_size or mask.max(initial=0) > 1:
        yield f"{split} has an id outside the vocabulary, or a mask that is not 0 or 1"
    if packed.manifest.strategy == "best_fit" and (starts // width != (ends - 1) // width).any():
        yield f"an example of {split} is split between rows"
    targets = 0
    for source, example, start, length in index.tolist():
        span = slice(start, start + length)
        targets += int(np.count_nonzero(mask[span]))
        if source not in originals:
            continue
        original = originals[source][example]
        same_tokens = np.array_equal(tokens[span], original.tokens[:length])
        if not (same_tokens and np.array_equal(mask[span], original.mask[:length])):
            yield f"{split} differs from row {original.row} of {packed.manifest.sources[source].name}"
            return
    if targets != np.count_nonzero(mask):
        yield f"padding in {split} is marked as a target"


def check_logits(path: Path, data: Path) -> Iterator[str]:
    logits, examples = TeacherLogits(path, verify=False), _present(Examples, data / "formatted" / path.name)
    tokenizer = _present(Tokenizer, data / "tokenizer")
    if examples:
        logits.require_tokens(examples.tokens_hash)
    if packed := _present(Packed, data / "packed"):
        for source in packed.manifest.sources:
            if source.name == path.name:
                logits.require_tokens(source.tokens_hash)
    first = 0
    for number, entry in enumerate(logits.manifest.shards):
        shard, held = logits.shard(number), range(first, first + entry.examples)
        first += entry.examples
        rows = np.diff(shard.arrays["row_offsets"].astype(np.int64))  # of each example
        if len(rows) != entry.examples or not _lengths_agree(shard, int(rows.sum())):
            yield f"the arrays of {entry.file} disagree in length"
            continue
        if tokenizer and shard.arrays["ids"].max() >= tokenizer.vocab_size:
            yield f"{entry.file} has an id outside the vocabulary"
        if not _rows_are_ranked_distributions(shard):
            yield f"{entry.file} has a row that is not a ranked distribution"
        if examples and rows.tolist() != [len(logits.row_positions(examples[i].mask)) for i in held]:
            yield f"{entry.file} does not have one row for each target"


def _lengths_agree(shard: Shard, rows: int) -> bool:
    arrays = shard.arrays
    for_each_row = [arrays[name] for name in ("counts", "logsumexp", "actual") if name in arrays]
    entries = int(arrays["counts"].sum(dtype=np.int64))
    entries_agree = entries == len(arrays["ids"]) == len(arrays["logprobs"])
    return entries_agree and all(len(array) == rows for array in for_each_row)


def _rows_are_ranked_distributions(shard: Shard) -> bool:
    logprobs, counts = shard.logprobs(), shard.arrays["counts"]
    ends = np.cumsum(counts, dtype=np.int64)
    rises = logprobs[1:] > logprobs[:-1]
    rises[ends[:-1] - 1] = False  # from the end of one row to the start of the next
    totals = np.add.reduceat(np.exp(logprobs), ends - counts)
    return not rises.any() and bool((totals <= 1.02).all())  # rounding for storage can leave a sum above 1


def check_prompts(path: Path, data: Path) -> Iterator[str]:
    prompts = Prompts(path, verify=False)
    has_ids = prompts.manifest.tokenizer and not prompts.private
    if has_ids and sum(len(prompt.input_ids) for prompt in prompts) != prompts.manifest.total:
        yield "its ids and offsets disagree in length"
