"""`verify`'s audit of stored masks. It needs each example's conversation, so it formats the source's rows again."""

import dataclasses
import json
from collections.abc import Iterator
from pathlib import Path

import msgspec
import numpy as np

from tokenkiln.artifacts.examples import Examples
from tokenkiln.artifacts.ownership import MANIFEST
from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import FormatPlan, plan_path
from tokenkiln.stages.format.chunks import CHUNK_BYTES
from tokenkiln.stages.format.examples import Formatter
from tokenkiln.stages.format.inputs import format_input
from tokenkiln.tokenization.audit.audit import Claim
from tokenkiln.tokenization.tokenizer import Tokenizer
from tokenkiln.util.terminal import progress, warn

_SHOWN = 5


def audit_masks(examples: Examples, tokenizer: Tokenizer, data: Path) -> Iterator[str]:
    source = examples.path.name
    plan_file, raw = data.parent / plan_path("format", source), data / "raw" / source
    if not (plan_file.exists() and (raw / MANIFEST).exists()):
        warn(f"the masks of {source} are not audited, since data/plans or data/raw/{source} is not here.")
        return
    plan = msgspec.convert(json.loads(plan_file.read_bytes())["plan"], FormatPlan)
    if isinstance(train_on := examples.manifest.train_on, str):  # the plan may have changed since
        formatting = msgspec.convert(
            msgspec.to_builtins(plan.formatting) | {"train_on": train_on}, type(plan.formatting)
        )
        plan = dataclasses.replace(plan, formatting=formatting)
    if plan.check and not (data / "generated" / source / MANIFEST).exists():
        warn(f"the masks of {source} are not audited, since data/generated/{source} is not here.")
        return
    given = format_input(plan, Site(data.parent))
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
) -> tuple[list[Claim | None], int]:
    """What each stored example should be, and how many of them the rows no longer give."""
    fresh: dict[tuple[int, bytes], list[Claim | None]] = {}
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
