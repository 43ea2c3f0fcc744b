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
from tokenkiln.preparation.config import FormatPlan
from tokenkiln.preparation.format_input import FormatInput, format_input
from tokenkiln.preparation.formatter import Candidate, Formatter
from tokenkiln.preparation.records import SPLITS, Example, Examples, Packed
from tokenkiln.preparation.workers import CHUNK_BYTES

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
    if plan.is_generated and not (ctx.data / "generated" / source / MANIFEST).exists():
        warn(f"the masks of {source} are not audited, since data/generated/{source} is not here.")
        return
    plan = plan.unchecked()
    with format_input(plan, ctx) as given:
        yield from _wrong_masks(examples, tokenizer, plan, given)


def _wrong_masks(examples: Examples, tokenizer: Tokenizer, plan: FormatPlan, given: FormatInput) -> Iterator[str]:
    source = examples.path.name
    # Stored examples may be whole conversations that the plan would now split. The audit then says what is wrong.
    whole = dataclasses.replace(plan, formatting=dataclasses.replace(plan.formatting, split_turns=False))
    formatter, unsplit = Formatter(plan, tokenizer, given, thorough_audit=True), Formatter(whole, tokenizer, given)
    faults, unmatched, row = [], 0, 1
    with (
        given.file.open("rb") as file,
        progress(f"audit {source}", len(examples), "examples") as advance,
    ):
        while lines := file.readlines(CHUNK_BYTES):
            first, end = np.searchsorted(examples.rows, [row, row + len(lines)]).tolist()
            stored = [examples[index] for index in range(first, end)]
            fresh = formatter.candidates(lines, row)
            if plan.formatting.split_turns == "auto" and not _all_among(stored, fresh):
                fresh += _as_asked(unsplit.candidates(lines, row))
            claims, missing = _claims(stored, fresh)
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


def _key(example: Example | Candidate) -> tuple[int, bytes]:
    return example.row, example.tokens.astype("<u4").tobytes()


def _all_among(stored: list[Example], fresh: list[Candidate]) -> bool:
    known = {(_key(candidate), candidate.mask.tobytes()) for candidate in fresh}
    return all((_key(example), example.mask.tobytes()) in known for example in stored)


def _as_asked(candidates: list[Candidate]) -> list[Candidate]:
    """Hold whole conversations to the rule that each turn is trained as the model is asked for it."""
    for candidate in candidates:
        if candidate.claim:
            candidate.claim.as_asked = True
    return candidates


def _claims(stored: list[Example], fresh: list[Candidate]) -> tuple[list[MaskClaim | None], int]:
    """Return the conversation behind each stored example, and how many examples the rows no longer give."""
    by_tokens: dict[tuple[int, bytes], list[Candidate]] = {}
    for candidate in fresh:
        by_tokens.setdefault(_key(candidate), []).append(candidate)
    claims, missing = [], 0
    for example in stored:
        found = by_tokens.get(_key(example), [])
        same_mask = [candidate for candidate in found if np.array_equal(candidate.mask, example.mask)]
        claims.append((same_mask or found)[0].claim if found else None)
        missing += not found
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
