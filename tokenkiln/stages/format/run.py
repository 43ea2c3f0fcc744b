"""Formats one source, and accounts for every row."""

from collections import Counter

from tokenkiln.artifacts.examples import Drop, ExamplesManifest, example_writer, token_dtype
from tokenkiln.artifacts.folder import json_lines, writing
from tokenkiln.artifacts.raw import RawRows
from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import FormatPlan
from tokenkiln.stages.format.workers import format_file
from tokenkiln.tokenization.chat.template import REFUSED
from tokenkiln.tokenization.chat.turns import LOST_MESSAGE, UNMASKABLE
from tokenkiln.tokenization.tokenizer import FastTokenizerDiffers, Tokenizer
from tokenkiln.util.errors import KilnError
from tokenkiln.util.terminal import printable, progress, say, tally, warn

_NOT_MASKED = (REFUSED, UNMASKABLE, LOST_MESSAGE)
_SHOWN = 3


def format_source(plan: FormatPlan, site: Site) -> None:
    try:
        made = _write(plan, site, site.runtime.fast_tokenizer)
    except FastTokenizerDiffers:
        warn("fastokens and the reference tokenizer disagree on this text, so formatting starts again without it.")
        made = _write(plan, site, False)
    say(
        f"format {plan.source}: {made.examples:,} examples from {made.rows:,} rows, {made.tokens:,} tokens, "
        f"{made.targets:,} targets → {site.shown('formatted', plan.source)}"
    )
    if made.dropped:
        warn(f"dropped from {plan.source} ({tally(made.dropped)}). See `tokenkiln show {plan.source} --dropped`.")
    if made.notes:
        warn(f"kept in {plan.source}, with a loss ({tally(made.notes)}).")


def _write(plan: FormatPlan, site: Site, fast: bool) -> ExamplesManifest:
    raw, tokenizer = RawRows(site.input("raw", plan.source)), Tokenizer(site.input("tokenizer"))
    tokenizer.check()
    dtype = token_dtype(tokenizer.vocab_size)
    dropped, notes = Counter[str](), Counter[str]()
    firsts: list[Drop] = []
    with (
        writing(site, "formatted", plan.source) as draft,
        example_writer(draft.path, dtype) as out,
        (draft.path / "dropped.jsonl").open("wb") as drops,
        progress(f"format {plan.source}", raw.manifest.rows, "rows") as advance,
    ):
        for part in format_file(raw.file("rows.jsonl"), plan, tokenizer.path, site.runtime.workers, fast):
            out.append(part.block)
            drops.write(json_lines(part.dropped))
            notes += part.notes
            for drop in part.dropped:
                dropped[drop.reason] += 1
                if dropped[drop.reason] <= _SHOWN:
                    firsts.append(drop)
            advance(part.n_rows)
        _require_enough(plan, out.examples, dropped, firsts)
        draft.manifest = manifest = ExamplesManifest(
            rows=raw.manifest.rows,
            examples=out.examples,
            dropped=dict(sorted(dropped.items())),
            notes=dict(sorted(notes.items())),
            tokens=out.tokens,
            targets=out.targets,
            dtype=dtype.name,
            tokenizer=tokenizer.fingerprint,
        )
    return manifest


def _require_enough(plan: FormatPlan, examples: int, dropped: Counter[str], firsts: list[Drop]) -> None:
    unmasked, total = sum(dropped[reason] for reason in _NOT_MASKED), examples + dropped.total()
    if not examples:
        problem = f"no row is left ({tally(dropped)})."
    elif unmasked > plan.format.max_unmaskable * total:
        firsts = [drop for drop in firsts if drop.reason in _NOT_MASKED]
        problem = (
            f"{unmasked:,} of {total:,} rows cannot be masked, which is past format.max_unmaskable "
            f"({plan.format.max_unmaskable}). Choose another template, or raise that share."
        )
    else:
        return
    rows = ""
    for drop in firsts:
        rows += f"\n  row {drop.row}: {drop.reason}"
        if drop.detail:
            rows += f": {drop.detail}"
    raise KilnError(f"sources.{plan.source}: {problem} The first:{printable(rows)}")
