"""The checks that `tokenkiln verify` runs on formatted and packed data."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from tokenkiln.chat.audit import MaskClaim
from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.core.artifact import open_if_present
from tokenkiln.core.context import RunContext
from tokenkiln.core.ownership import MANIFEST
from tokenkiln.core.stage import plan_path, read_plan
from tokenkiln.core.terminal import progress, warn
from tokenkiln.prepare.config import FormatPlan
from tokenkiln.prepare.formatter import Formatter, format_input
from tokenkiln.prepare.records import SPLITS, Examples, Packed
from tokenkiln.prepare.workers import CHUNK_BYTES

_SHOWN = 5


def verify_formatted(path: Path, ctx: RunContext) -> Iterator[str]:
    """Yield each fault in a source's examples: arrays that disagree, unknown ids, or wrong masks."""
    examples, tokenizer = Examples(path, verify=False), open_if_present(Tokenizer, ctx.data / "tokenizer")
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
        yield from audit_masks(examples, Tokenizer(tokenizer.path, fast=False), ctx)


def audit_masks(examples: Examples, tokenizer: Tokenizer, ctx: RunContext) -> Iterator[str]:
    """Yield each stored mask that fails the audit. The rows are formatted again, to get their conversations."""
    source = examples.path.name
    plan_file, raw = ctx.root / plan_path("format", source), ctx.data / "raw" / source
    if not (plan_file.exists() and (raw / MANIFEST).exists()):
        warn(f"the masks of {source} are not audited, since data/plans or data/raw/{source} is not here.")
        return
    plan = read_plan(ctx.root, "format", source, FormatPlan)
    if isinstance(train_on := examples.manifest.train_on, str):  # the plan may have changed since
        formatting = msgspec.convert(
            msgspec.to_builtins(plan.formatting) | {"train_on": train_on}, type(plan.formatting)
        )
        plan = dataclasses.replace(plan, formatting=formatting)
    if plan.check and not (ctx.data / "generated" / source / MANIFEST).exists():
        warn(f"the masks of {source} are not audited, since data/generated/{source} is not here.")
        return
    given = format_input(plan, ctx)
    formatter, faults, unmatched, row = Formatter(plan, tokenizer, given), [], 0, 1
    with (
        given.file.open("rb") as file,
        progress(f"audit {source}", len(examples), "examples") as advance,
    ):
        while lines := file.readlines(CHUNK_BYTES):
            first, end = np.searchsorted(examples.rows, [row, row + len(lines)]).tolist()
            claims, missing = _claims(formatter, lines, row, examples, range(first, end))
            offsets = examples.offsets[first : end + 1]
            span = slice(offsets[0], offsets[-1])
            if any(claims):
                found = formatter.audit.faults(claims, examples.tokens[span], examples.mask[span], np.diff(offsets))
                faults += [f"the mask of row {examples.rows[first + number]} is wrong: {why}" for number, why in found]
            row, unmatched = row + len(lines), unmatched + missing
            advance(end - first)
    yield from faults[:_SHOWN]
    if len(faults) > _SHOWN:
        yield f"{len(faults) - _SHOWN:,} more masks are wrong"
    if unmatched:
        warn(
            f"{unmatched:,} masks of {source} are not audited, since their rows now give other tokens. Run `dvc repro`."
        )


def _claims(
    formatter: Formatter, lines: list[bytes], first_row: int, examples: Examples, stored: range
) -> tuple[list[MaskClaim | None], int]:
    """Return the conversation behind each stored example, and how many examples the rows no longer give."""
    fresh: dict[tuple[int, bytes], list[MaskClaim | None]] = {}
    for candidate in formatter.candidates(lines, first_row)[0]:
        fresh.setdefault((candidate.row, candidate.tokens.astype("<u4").tobytes()), []).append(candidate.claim)
    claims, missing = [], 0
    for example in (examples[index] for index in stored):
        if waiting := fresh.get((example.row, example.tokens.astype("<u4").tobytes())):
            claims.append(waiting.pop(0))
        else:
            claims.append(None)
            missing += 1
    return claims, missing


def verify_packed(path: Path, ctx: RunContext) -> Iterator[str]:
    """Yield each fault in the pack: an index that disagrees with its stream, or tokens unlike their source's."""
    packed = Packed(path, verify=False)
    originals: dict[int, Examples] = {}  # by their place among the pack's sources
    for number, source in enumerate(packed.manifest.sources):
        examples = open_if_present(Examples, ctx.data / "formatted" / source.name)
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
