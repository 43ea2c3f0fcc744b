"""Cleans, splits, mixes and packs every formatted source."""

import math
from pathlib import Path

import numpy as np

from tokenkiln.artifacts.examples import Examples, token_dtype
from tokenkiln.artifacts.folder import json_lines, writing
from tokenkiln.artifacts.packed import INDEX, Amount, PackedManifest, PackedSource, PackedSplit
from tokenkiln.artifacts.site import Site
from tokenkiln.artifacts.tasks import TaskItems
from tokenkiln.config.plans import PackPlan
from tokenkiln.config.schema import Pack
from tokenkiln.evaluation import overlap
from tokenkiln.stages.pack.corpus import Corpus
from tokenkiln.stages.pack.fitting import best_fit
from tokenkiln.stages.pack.mixing import in_validation, mix, seeded_order
from tokenkiln.tokenization.tokenizer import Tokenizer
from tokenkiln.util.errors import KilnError
from tokenkiln.util.terminal import progress, say, tally, warn

_WRITE_TOKENS = 2**21


def pack(plan: PackPlan, site: Site) -> None:
    settings, tokenizer = plan.pack, Tokenizer(site.input("tokenizer"))
    corpus = _clean(plan, site, tokenizer)
    held_out = _brought_for_validation(plan, corpus)
    has_own = bool(held_out.any())
    if not has_own:
        held_out = in_validation(corpus, settings.val_fraction)
    chosen = {
        "train": mix(corpus, corpus.kept & ~held_out, list(plan.sources.values()), settings.seed),
        "val": np.flatnonzero(corpus.kept & held_out & _wanted(plan, corpus)),
    }
    removed = corpus.removed_by_source()
    if plan.sources and not len(chosen["train"]):
        causes = "; ".join(f"{name} ({tally(counts)})" for name, counts in removed.items() if counts) or "nothing"
        raise KilnError(
            f"pack: no training example is left. Removed: {causes}. Held out: {len(chosen['val']):,}. "
            "Check pack.seq_len, pack.val_fraction and each source's use, weight or tokens."
        )
    with writing(site, "packed") as draft:
        splits = {name: _write_split(draft.path, name, corpus, chosen[name], settings, tokenizer) for name in chosen}
        (draft.path / "removed.jsonl").write_bytes(json_lines(corpus.removed))
        sources = [
            PackedSource(
                name=name,
                tokens_hash=corpus.examples[number].tokens_hash,
                dropped=removed[name],
                truncated=int(corpus.truncated[corpus.source == number].sum()),
                train=_count(corpus, chosen["train"], number),
                val=_count(corpus, chosen["val"], number),
            )
            for number, name in enumerate(corpus.names)
        ]
        draft.manifest = PackedManifest(
            dtype=token_dtype(tokenizer.vocab_size).name,
            strategy=settings.strategy,
            seq_len=settings.seq_len,
            pad_id=tokenizer.pad_id,
            vocab_size=tokenizer.vocab_size,
            tokenizer=tokenizer.fingerprint,
            splits=splits,
            sources=sources,
        )
    for name, counts in removed.items():
        if counts:
            warn(f"left out of the pack from {name} ({tally(counts)}). See `tokenkiln show {name} --dropped`.")
    if plan.sources and not len(chosen["val"]) and (has_own or settings.val_fraction):
        remedy = (
            "Check what was dropped from it" if has_own else "Raise pack.val_fraction, or add a source with use: val"
        )
        warn(f"pack: the validation split is empty, so no student will have a validation loss. {remedy}.")
    made = "; ".join(
        f"{name} {s.examples:,} examples, {s.tokens:,} tokens, {s.rows:,} packed rows" for name, s in splits.items()
    )
    say(f"pack: {made}; fill {splits['train'].fill:.2%} → {site.shown('packed')}")


def _wanted(plan: PackPlan, corpus: Corpus) -> np.ndarray:
    return np.array([share.weight != 0 for share in plan.sources.values()], bool)[corpus.source]


def _brought_for_validation(plan: PackPlan, corpus: Corpus) -> np.ndarray:
    return np.array([share.use == "val" for share in plan.sources.values()], bool)[corpus.source]


def _count(corpus: Corpus, picked: np.ndarray, source: int) -> Amount:
    own = picked[corpus.source[picked] == source]
    return Amount(len(own), int(corpus.length[own].sum()))


def _clean(plan: PackPlan, site: Site, tokenizer: Tokenizer) -> Corpus:
    corpus = Corpus({name: Examples(site.input("formatted", name)) for name in plan.sources})
    for examples in corpus.examples:
        if examples.manifest.tokenizer != tokenizer.fingerprint:
            raise KilnError(f"{examples.path} was made with another tokenizer. Run `dvc repro`.")
    if (held_out := _brought_for_validation(plan, corpus)).any():
        corpus.keep_from_training(held_out)
    if plan.pack.dedup:
        corpus.deduplicate(_wanted(plan, corpus))
    indexes = [TaskItems(site.input("tasks", task)).array("ngrams.bin", overlap.INDEX) for task in plan.tasks]
    if matcher := overlap.Matcher(indexes):
        corpus.decontaminate(matcher, plan.tasks, tokenizer)
    if plan.pack.strategy == "best_fit":
        corpus.limit(plan.pack)
    if plan.pack.near_dedup:
        from tokenkiln.stages.pack.near import NearCopies

        usable = corpus.kept & _wanted(plan, corpus)
        order = np.append(np.flatnonzero(usable & held_out), np.flatnonzero(usable & ~held_out))
        for i, original, similarity in NearCopies(corpus, tokenizer, plan.pack.near_dedup).find(order, site.work):
            source, row = corpus.place(original)
            corpus.remove(i, "near duplicate", f"of {source} row {row}, with a similarity of {similarity:.2f}")
    return corpus


def _lay_out(lengths: np.ndarray, settings: Pack) -> tuple[np.ndarray, np.ndarray, int]:
    """The examples' order on disk, their starts in that order, and the length of the stream."""
    order = seeded_order(np.arange(len(lengths)), settings.seed) if settings.shuffle else np.arange(len(lengths))
    if settings.strategy == "concat":
        return order, np.cumsum(lengths[order]) - lengths[order], int(lengths.sum())
    rows = best_fit(lengths[order], settings.seq_len)
    firsts = np.unique(rows, return_index=True)[1]
    # Ordering shuffled rows by their first example would put rows of many short examples early.
    row_order = seeded_order(np.arange(len(firsts)), settings.seed) if settings.shuffle else np.argsort(firsts)
    rows = np.argsort(row_order)[rows]  # each example's row, numbered as on disk
    by_row = np.argsort(rows, kind="stable")
    order, rows = order[by_row], rows[by_row]
    before = np.cumsum(lengths[order]) - lengths[order]
    in_row = before - before[np.searchsorted(rows, rows)]  # less the tokens before the first example of its row
    return order, rows * settings.seq_len + in_row, len(firsts) * settings.seq_len


def _write_split(
    folder: Path, split: str, corpus: Corpus, picked: np.ndarray, settings: Pack, tokenizer: Tokenizer
) -> PackedSplit:
    if not len(picked):
        return PackedSplit(examples=0, tokens=0, targets=0, rows=0, fill=0.0)
    order, starts, total = _lay_out(corpus.length[picked], settings)
    picked = picked[order]
    index = np.empty(len(picked), INDEX)
    index["source"], index["example"] = corpus.source[picked], corpus.example[picked]
    index["start"], index["length"] = starts, corpus.length[picked]
    (folder / f"{split}_index.bin").write_bytes(index.data)

    arrays = [(examples.tokens, examples.mask, examples.offsets) for examples in corpus.examples]
    cuts = np.unique([*np.searchsorted(starts, np.arange(0, total, _WRITE_TOKENS)), len(picked)])
    bounds, targets = np.append(starts, total)[cuts], 0
    with (
        (folder / f"{split}.bin").open("wb") as token_file,
        (folder / f"{split}_mask.bin").open("wb") as mask_file,
        progress(f"pack {split}", total, "tokens") as advance,
    ):
        for first, last, base, end in zip(cuts, cuts[1:], bounds.tolist(), bounds[1:], strict=False):
            tokens = np.full(end - base, tokenizer.pad_id, token_dtype(tokenizer.vocab_size))
            mask = np.zeros(end - base, np.uint8)
            for source, example, start, length in index[first:last].tolist():
                all_tokens, all_mask, offsets = arrays[source]
                at, to = offsets.item(example), start - base
                tokens[to : to + length] = all_tokens[at : at + length]
                mask[to : to + length] = all_mask[at : at + length]
            token_file.write(tokens.data)
            mask_file.write(mask.data)
            targets += int(np.count_nonzero(mask))
            advance(len(tokens))
    real = int(corpus.length[picked].sum())
    return PackedSplit(len(picked), real, targets, rows=math.ceil(total / settings.seq_len), fill=real / total)
