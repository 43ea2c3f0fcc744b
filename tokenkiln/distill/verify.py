"""The checks that `tokenkiln verify` runs on a teacher's shards, and its comparison with freshly computed ones."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.core.artifact import open_if_present
from tokenkiln.core.context import RunContext
from tokenkiln.distill.plans import LogitsPlan
from tokenkiln.distill.projection import Projector
from tokenkiln.distill.shards import OWN, Shard, TeacherDistributions, TeacherLogits
from tokenkiln.distill.view import has_row, links_of
from tokenkiln.distill.viewing import Viewing, teachers_view
from tokenkiln.models.engine import Probe
from tokenkiln.models.inference.requests import Request, Scores
from tokenkiln.models.open import open_engine
from tokenkiln.preparation.records import Examples, Packed

# In probability: rounding for storage, and the arithmetic of two passes that add in another order.
_TOLERANCE = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 0.15}
_ROUNDING = {"float32": 0.0, "float16": 5e-4, "bfloat16": 4e-3}


def verify_logits(path: Path, ctx: RunContext) -> Iterator[str]:
    """Yield each fault in a teacher's shards: wrong lengths, unknown ids, or entries that are no distribution."""
    logits, examples = TeacherLogits(path, verify=False), open_if_present(Examples, ctx.data / "formatted" / path.name)
    tokenizer = open_if_present(Tokenizer, ctx.data / "tokenizer")
    if examples:
        logits.require_tokens(examples.tokens_hash)
    if packed := open_if_present(Packed, ctx.data / "packed"):
        for source in packed.manifest.sources:
            if source.name == path.name:
                logits.require_tokens(source.tokens_hash)
    yield from _check_shards(logits, examples, tokenizer.vocab_size if tokenizer else None)
    if (own := logits.own) is not logits:
        yield from (
            f"{OWN}/: {fault}" for fault in _check_shards(own, examples if logits.view is None else logits.view, None)
        )


def _check_shards(logits: TeacherLogits, examples: Examples | None, vocab_size: int | None) -> Iterator[str]:
    first = 0
    for number, entry in enumerate(logits.manifest.shards):
        shard, held = logits.shard(number), range(first, first + entry.examples)
        first += entry.examples
        counts = np.diff(shard.arrays["row_offsets"].astype(np.int64))  # stored positions for each example
        if len(counts) != entry.examples or not _lengths_agree(shard, int(counts.sum())):
            yield f"the arrays of {entry.file} disagree in length"
            continue
        if vocab_size and shard.arrays["ids"].max(initial=0) >= vocab_size:
            yield f"{entry.file} has an id outside the vocabulary"
        if not _holds_ranked_distributions(shard):
            yield f"{entry.file} has a distribution that is not ranked or not valid"
        is_empty = shard.arrays["counts"] == 0
        accounted = sum((shard.facts.without_row or {}).values()) == is_empty.sum()
        if not accounted or (
            examples and counts.tolist() != [len(logits.row_positions(examples[i].mask)) for i in held]
        ):
            yield f"{entry.file} does not have one distribution for each target"


def _lengths_agree(shard: Shard, counts: int) -> bool:
    arrays = shard.arrays
    per_distribution = [arrays[name] for name in ("counts", "logsumexp", "actual") if name in arrays]
    entries = int(arrays["counts"].sum(dtype=np.int64))
    entries_agree = entries == len(arrays["ids"]) == len(arrays["logprobs"])
    return entries_agree and all(len(array) == counts for array in per_distribution)


def _holds_ranked_distributions(shard: Shard) -> bool:
    logprobs, counts = shard.logprobs(), shard.arrays["counts"][shard.arrays["counts"] > 0]
    ends = np.cumsum(counts, dtype=np.int64)
    rises = logprobs[1:] > logprobs[:-1]
    rises[ends[:-1] - 1] = False  # from the end of one distribution to the start of the next
    totals = np.add.reduceat(np.exp(logprobs), ends - counts)
    return not rises.any() and bool((totals <= 1.02).all())  # rounding for storage can leave a sum above 1


def recompute_sample(logits: TeacherLogits, plan: LogitsPlan, count: int, ctx: RunContext) -> Iterator[str]:
    """Compute `count` examples again, by a plain forward pass or on the server, and yield each one that differs.

    Where the distributions were projected, the teacher's view is written again, its own distributions are compared with
    the forward pass, and the student's with a new projection of those.
    """
    examples, own = Examples(ctx.data / "formatted" / plan.source), logits.own
    chosen = np.unique(np.linspace(0, len(logits) - 1, min(count, len(logits))).astype(int)).tolist()
    with teachers_view(plan, ctx, examples) as viewing:
        if own is logits:  # also those of a release in which a teacher had no view of its own
            viewing = Viewing(examples, Tokenizer(ctx.data / "tokenizer"), viewing.plan)
        elif not viewing.pair or own.manifest.tokens_hash != viewing.sequences.tokens_hash:
            yield "the teacher would now read other tokens than it did. Run `dvc repro`"
            return
        links = {index: links_of(viewing.sequences, examples, range(index, index + 1)) for index in chosen}
        needed = {int(number) for each in links.values() for number in each["sequence"][has_row(each)]}
        yield from _compare_with_teacher(own, viewing, sorted(needed), ctx) if needed else ()
        if viewing.pair:
            vocab_size = viewing.pair.student.tokenizer.vocab_size_for(examples.tokens)
            projector = Projector(viewing.pair, vocab_size, logits.manifest.top_k, logits.manifest.temperature)
            for index, own_links in links.items():
                example = examples[index]
                fresh, _ = projector.project_links(own, viewing.sequences, own_links, example.tokens[example.mask == 1])
                error = _largest_difference(logits[index], Scores(fresh.ids, fresh.logprobs, None, fresh.actual))
                if not error <= _TOLERANCE["float32"] + _ROUNDING[logits.manifest.store_dtype]:
                    yield f"row {example.row} differs from the teacher's own values by {error:.3g} in probability"


def _compare_with_teacher(own: TeacherLogits, viewing: Viewing, chosen: list[int], ctx: RunContext) -> Iterator[str]:
    manifest, model, vocab_size = own.manifest, viewing.plan.model, viewing.vocab_size
    against = "the server's" if model.serving else "a plain forward pass"
    with open_engine(model.deciding(), ctx, viewing.tokenizer, reference=True) as engine:
        setup = engine.start(manifest.top_k, [manifest.probe] if isinstance(manifest.probe, Probe) else [])
        # A server does not tell its dtype. It is taken to be the entry's, or else the coarsest.
        unknown = _TOLERANCE.get(model.loading.dtype, _TOLERANCE["bfloat16"])
        used = {setup.dtype, *(shard.dtype for shard in manifest.shards)}
        tolerance = max(_TOLERANCE.get(dtype, unknown) for dtype in used) + _ROUNDING[manifest.store_dtype]
        for index in chosen:
            sequence = viewing.sequences[index]
            request = Request(sequence.tokens, own.row_positions(sequence.mask))
            fresh = engine.score([request], manifest.top_k, manifest.temperature, vocab_size)()
            if not (error := _largest_difference(own[index], fresh)) <= tolerance:
                yield f"row {sequence.row} differs from {against} by {error:.3g} in probability"


def _largest_difference(stored: TeacherDistributions, fresh: Scores) -> float:
    """Return the largest difference of two probabilities. It is 1 if only one side has a distribution for a target."""
    has_entries = stored.counts > 0
    if not np.array_equal(has_entries, fresh.ids[:, 0] >= 0):
        return 1.0
    errors = [0.0]
    for ids, logprobs, fresh_ids, fresh_probs in zip(
        stored.ids, stored.logprobs, fresh.ids, np.exp(fresh.logprobs), strict=True
    ):
        if not len(ids):
            continue
        probs, known = np.exp(logprobs), dict(zip(fresh_ids.tolist(), fresh_probs.tolist(), strict=True))
        # An id that has left the top k has at most the last entry's probability.
        again = [known.get(token, min(prob, fresh_probs[-1])) for token, prob in zip(ids.tolist(), probs, strict=True)]
        errors += [np.abs(probs - again).max(), np.abs(probs - fresh_probs[: len(probs)]).max()]
    if stored.actual is not None:
        is_known = has_entries & ~(np.isnan(stored.actual) & np.isnan(fresh.actual))
        errors.append(np.abs(np.exp(stored.actual) - np.exp(fresh.actual))[is_known].max(initial=0))
    return float(np.max(errors))
