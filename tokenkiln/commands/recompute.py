"""Compares stored teacher rows with fresh ones: from a plain forward pass, or from the server if it has the model."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tokenkiln.artifacts.examples import Examples
from tokenkiln.artifacts.probe import Probe
from tokenkiln.artifacts.site import with_environment
from tokenkiln.artifacts.teacher import TeacherLogits, TeacherRows
from tokenkiln.config.plans import LogitsPlan
from tokenkiln.engines.opening import open_engine
from tokenkiln.inference.requests import Request, Scores
from tokenkiln.stages.configure.run import resolve
from tokenkiln.tokenization.tokenizer import Tokenizer

# In probability: rounding for storage, and the arithmetic of two passes that add in another order.
_TOLERANCE = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 0.15}
_ROUNDING = {"float32": 0.0, "float16": 5e-4, "bfloat16": 4e-3}


def recompute_sample(root: Path, logits: TeacherLogits, count: int) -> Iterator[str]:
    resolved, teacher, source = resolve(root), logits.path.parent.name, logits.path.name
    planned = resolved.plans.get(("logits", f"{teacher}-{source}"))
    plan = planned.scoring if isinstance(planned, LogitsPlan) else None
    if not plan:
        yield "params.yaml no longer asks for it, so it cannot be recomputed"
        return
    site = dataclasses.replace(resolved.site, runtime=with_environment(resolved.site.runtime))
    examples, tokenizer = Examples(root / "data/formatted" / source), Tokenizer(root / "data/tokenizer")
    manifest, against = logits.manifest, "the server's" if plan.model.serving else "a plain forward pass"

    with open_engine(plan.model.deciding(), site, tokenizer, reference=True) as engine:
        setup = engine.start(manifest.top_k, [manifest.probe] if isinstance(manifest.probe, Probe) else [])
        # A server does not tell its dtype. It is taken to be the entry's, or else the coarsest.
        unknown = _TOLERANCE.get(plan.model.loading.dtype, _TOLERANCE["bfloat16"])
        used = {setup.dtype, *(shard.dtype for shard in manifest.shards)}
        tolerance = max(_TOLERANCE.get(dtype, unknown) for dtype in used) + _ROUNDING[manifest.store_dtype]
        for index in np.unique(np.linspace(0, len(logits) - 1, min(count, len(logits))).astype(int)).tolist():
            example = examples[index]
            request = Request(example.tokens, logits.row_positions(example.mask))
            fresh = engine.score([request], manifest.top_k, manifest.temperature, tokenizer.vocab_size)()
            error = _largest_difference(logits[index], fresh)
            if np.isnan(error) or error > tolerance:
                yield f"row {example.row} differs from {against} by {error:.3g} in probability"


def _largest_difference(stored: TeacherRows, fresh: Scores) -> float:
    errors = []
    for ids, logprobs, fresh_ids, fresh_probs in zip(
        stored.ids, stored.logprobs, fresh.ids, np.exp(fresh.logprobs), strict=True
    ):
        probs, known = np.exp(logprobs), dict(zip(fresh_ids.tolist(), fresh_probs.tolist(), strict=True))
        # An id that has left the top k has at most the last entry's probability.
        again = [known.get(token, min(prob, fresh_probs[-1])) for token, prob in zip(ids.tolist(), probs, strict=True)]
        errors += [np.abs(probs - again).max(), np.abs(probs - fresh_probs[: len(probs)]).max()]
    if stored.actual is not None:
        errors.append(np.abs(np.exp(stored.actual) - np.exp(fresh.actual)).max())
    return float(np.max(errors))
