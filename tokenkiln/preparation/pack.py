"""The `pack` stage: clean, split, mix and pack the examples of every source."""

from collections.abc import Container
from dataclasses import dataclass, replace

import numpy as np
from msgspec import UNSET

from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.core.artifact import json_lines, write_artifact
from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import KilnError
from tokenkiln.core.stage import PlanContext, Stage
from tokenkiln.core.terminal import counted, say, tally, warn
from tokenkiln.evaluation import decontamination
from tokenkiln.evaluation.records import TaskItems
from tokenkiln.preparation.config import MixConfig, PackConfig
from tokenkiln.preparation.corpus import Corpus, in_validation, mix_sources
from tokenkiln.preparation.packing import write_split
from tokenkiln.preparation.records import (
    SPLITS,
    TRUNCATED,
    Amount,
    Examples,
    PackedManifest,
    PackedSource,
    PackedSplit,
    share_of_tokens,
    token_dtype,
)
from tokenkiln.preparation.verify import verify_packed


@dataclass(frozen=True)
class PackPlan:
    """The plan of the `pack` stage. `tasks` are those whose items must not be trained on."""

    pack: PackConfig
    sources: dict[str, MixConfig]
    tasks: list[str]


def _plans(ctx: PlanContext) -> list[PackPlan]:
    config = ctx.section("pack", PackConfig)
    return [PackPlan(config, ctx.entries("sources", MixConfig), ctx.names("tasks") if config.decontaminate else [])]


def choose_examples(
    plan: PackPlan,
    ctx: RunContext,
    tokenizer: Tokenizer,
    only: Container[str] | None = None,
    asked: Container[str] = (),
    for_pairs: bool = False,
) -> tuple[Corpus, dict[str, np.ndarray]]:
    """Clean, split and mix the sources. Return each split's examples, of which a pair gives only its chosen one.

    Sources outside `only` are not decontaminated. One that has only prompts is left out, unless it is `asked`.
    An answer that several pairs have chosen is given once, unless the examples are `for_pairs`.
    """
    corpus = _read_corpus(plan, ctx, tokenizer)
    held_out = _brought_for_validation(plan, corpus)
    if held_out.any():
        corpus.keep_from_training(held_out)
    else:
        held_out = in_validation(corpus, plan.pack.val_fraction)
    unanswered = [number for number, examples in enumerate(corpus.examples) if examples.manifest.is_only_prompts]
    shares = {
        name: MixConfig(weight=0) if number in unanswered and name not in asked else share
        for number, (name, share) in enumerate(plan.sources.items())
    }
    for number in unanswered:
        held_out[corpus.firsts[number] : corpus.firsts[number + 1]] = False
    scanned = plan.sources if only is None else only
    repeated = _clean(corpus, held_out, replace(plan, sources=shares), ctx, tokenizer, scanned)
    usable = corpus.kept & ~corpus.is_rejected
    usable[[] if for_pairs else repeated] = False
    train = mix_sources(corpus, usable & ~held_out, list(shares.values()), plan.pack.seed)
    return corpus, {"train": train, "val": np.flatnonzero(usable & held_out)}


def describe_pack(
    settings: PackConfig, tokenizer: Tokenizer, splits: dict[str, PackedSplit], sources: list[PackedSource]
) -> PackedManifest:
    """Return the manifest of the pack, or of a student's own mix."""
    return PackedManifest(
        dtype=token_dtype(tokenizer.vocab_size).name,
        strategy=settings.strategy,
        seq_len=settings.seq_len,
        pad_id=tokenizer.pad_id,
        vocab_size=tokenizer.vocab_size,
        tokenizer=tokenizer.fingerprint,
        splits=splits,
        sources=sources,
    )


def pack(plan: PackPlan, ctx: RunContext) -> None:
    """Write the training and validation splits to data/packed, with a record of every example left out."""
    settings, tokenizer = plan.pack, Tokenizer(ctx.input("tokenizer"))
    corpus, chosen = choose_examples(plan, ctx, tokenizer)
    removed = corpus.removed_by_source()
    has_prompts = any(examples.manifest.is_only_prompts for examples in corpus.examples)
    if plan.sources and not (len(chosen["train"]) or has_prompts):
        causes = "; ".join(f"{name} ({tally(counts)})" for name, counts in removed.items() if counts) or "nothing"
        raise KilnError(
            f"pack: no training example is left. Removed: {causes}. Held out: {len(chosen['val']):,}. "
            "Check pack.seq_len, pack.val_fraction and each source's use, weight or tokens."
        )
    with write_artifact(ctx, "packed") as draft:
        splits = {name: write_split(draft.path, name, corpus, chosen[name], settings, tokenizer) for name in chosen}
        (draft.path / "removed.jsonl").write_bytes(json_lines(corpus.removed))
        sources = [
            PackedSource(
                name=name,
                tokens_hash=corpus.examples[number].tokens_hash,
                dropped=removed[name],
                truncated=int(corpus.truncated[corpus.source == number].sum()),
                train=count_of(corpus, chosen["train"], number),
                val=count_of(corpus, chosen["val"], number),
                dropped_tokens=dict(corpus.dropped_tokens[name]) or UNSET,
            )
            for number, name in enumerate(corpus.names)
        ]
        draft.manifest = describe_pack(settings, tokenizer, splits, sources)
    for source, examples in zip(sources, corpus.examples, strict=True):
        _tell_losses(source, examples.manifest.tokens)
        if examples.manifest.has_pairs and source.train.examples:
            say(f"pack: of {source.name} it holds each chosen answer once. A student with loss: dpo gets the pairs")
    has_own = any(share.use == "val" for share in plan.sources.values())
    if plan.sources and not len(chosen["val"]) and (has_own or settings.val_fraction):
        remedy = (
            "Check what was dropped from it" if has_own else "Raise pack.val_fraction, or add a source with use: val"
        )
        warn(f"pack: the validation split is empty, so no student will have a validation loss. {remedy}.")
    made = "; ".join(
        f"{name} {counted(s.examples, 'example')}, {s.tokens:,} tokens, {counted(s.rows, 'sequence')}"
        for name, s in splits.items()
    )
    say(f"pack: {made}; fill {splits['train'].fill:.2%} → {ctx.shown('packed')}")


def _tell_losses(source: PackedSource, whole: int) -> None:
    name, tokens = source.name, source.dropped_tokens or {}
    if source.dropped:
        share = share_of_tokens(sum(tokens[reason] for reason in source.dropped), whole)
        warn(
            f"left out of the pack from {name} ({tally(source.dropped)}): {share}. "
            f"See `tokenkiln show {name} --dropped`."
        )
    if source.truncated:
        share = share_of_tokens(tokens[TRUNCATED], whole)
        warn(f"truncating {counted(source.truncated, 'example')} of {name} to pack.seq_len left out {share}.")


def _brought_for_validation(plan: PackPlan, corpus: Corpus) -> np.ndarray:
    return np.array([share.use == "val" for share in plan.sources.values()], bool)[corpus.source]


def count_of(corpus: Corpus, picked: np.ndarray, source: int) -> Amount:
    """Return how many of the `picked` examples belong to one source, and their tokens."""
    own = picked[corpus.source[picked] == source]
    return Amount(len(own), int(corpus.length[own].sum()))


def _read_corpus(plan: PackPlan, ctx: RunContext, tokenizer: Tokenizer) -> Corpus:
    sources = {name: Examples(ctx.input("formatted", name)) for name in plan.sources}
    for examples in sources.values():
        if examples.manifest.tokenizer != tokenizer.fingerprint:
            raise KilnError(f"{examples.path} was made with another tokenizer. Run `dvc repro`.")
        examples.check()
    return Corpus(sources)


def _clean(
    corpus: Corpus, held_out: np.ndarray, plan: PackPlan, ctx: RunContext, tokenizer: Tokenizer, scanned: Container[str]
) -> list[int]:
    """Remove copies, quotes of tasks and long examples. No training example, and so no weight, affects `held_out`.

    Return the chosen answers that repeat another example, though their pairs are no copies.
    """
    wanted = held_out | np.array([share.weight != 0 for share in plan.sources.values()], bool)[corpus.source]
    repeated = corpus.deduplicate(wanted) if plan.pack.dedup else []
    indexes = [
        TaskItems(ctx.input("tasks", task)).array("ngrams.bin", decontamination.NGRAM_INDEX) for task in plan.tasks
    ]
    if matcher := decontamination.QuoteFinder(indexes):
        corpus.decontaminate(matcher, plan.tasks, tokenizer, scanned)
    if plan.pack.strategy == "best_fit":
        corpus.limit(plan.pack)
    if plan.pack.near_dedup:
        from tokenkiln.preparation.minhash import NearCopies

        usable = corpus.kept & wanted & ~corpus.is_rejected
        order = np.append(np.flatnonzero(usable & held_out), np.flatnonzero(usable & ~held_out))
        for i, original, similarity in NearCopies(corpus, tokenizer, plan.pack.near_dedup).find(order, ctx.work):
            source, row = corpus.place(original)
            corpus.remove(i, "near duplicate", f"of {source} row {row}, with a similarity of {similarity:.2f}")
    return repeated


STAGE = Stage(
    name="pack",
    version=2,
    folder="packed",
    plan_type=PackPlan,
    plans=_plans,
    run=pack,
    optional_outputs=[f"{split}{part}.bin" for split in SPLITS for part in ("", "_mask", "_index")],
    verify=verify_packed,
)
