"""Estimate a teacher's pass for `tokenkiln status`, from its tokens and from its speed in an earlier pass."""

import platform
from pathlib import Path

import numpy as np

from tokenkiln.core.context import RunContext, RuntimeConfig
from tokenkiln.core.files import digest, read_cached_json, to_json, user_cache, write_atomic
from tokenkiln.core.terminal import counted, duration, size
from tokenkiln.distill.config import TopKConfig
from tokenkiln.distill.plans import LogitsPlan
from tokenkiln.distill.reuse import ShardReuse
from tokenkiln.distill.shard_parts import ShardInput
from tokenkiln.distill.viewing import teachers_view
from tokenkiln.models.ref import ModelRef
from tokenkiln.preparation.records import Examples, token_dtype

_ENOUGH_S = 60  # a shorter pass says less than a longer one before it
_DISTRIBUTION_BYTES = 10  # beside its entries: its count, its log-sum-exp and its real token's log-probability
_HEADER_BYTES = 1000


def _rate_file(model: ModelRef, runtime: RuntimeConfig) -> Path:
    where = [platform.node(), runtime.device, runtime.device_map, runtime.threads, runtime.engine, runtime.ray_address]
    return user_cache("rates") / digest(
        [model.deciding().key_parts, (model.serving.url or runtime.servers) if model.serving else where]
    )


def save_rate(model: ModelRef, runtime: RuntimeConfig, tokens: int, seconds: float) -> None:
    """Record the speed of a teacher's pass on this machine."""
    earlier = read_cached_json(_rate_file(model, runtime), tuple[int, float])
    if not earlier or seconds >= min(earlier[1], _ENOUGH_S):
        write_atomic(_rate_file(model, runtime), to_json([tokens, seconds]))


def _saved_rate(model: ModelRef, runtime: RuntimeConfig) -> float | None:
    earlier = read_cached_json(_rate_file(model, runtime), tuple[int, float])
    return earlier[0] / earlier[1] if earlier and earlier[1] > 0 else None


def estimate_pass(plan: LogitsPlan, ctx: RunContext) -> str:
    """Say how many rows, tokens and bytes the teacher would compute, and about how long that takes."""
    assert plan.scoring
    if (examples := Examples(ctx.input("formatted", plan.source))).manifest.is_only_prompts:
        return "no teacher pass, since the source has no answers"
    with teachers_view(plan, ctx, examples) as viewing:
        reuse = ShardReuse(plan, ctx, viewing)
        reuse.look()
        inputs, needed, storing = reuse.inputs, reuse.missing(), viewing.plan.storing
        tokens = sum(len(shard_input.tokens) for shard_input in needed)
        n_bytes = sum(_shard_bytes(shard_input, storing, viewing.vocab_size) for shard_input in needed)
        n_bytes *= 2 if viewing.pair else 1  # the teacher's own distributions are kept beside the student's
        rows = len({row for shard_input in needed for row in shard_input.rows.tolist()})
    bound = "at most" if plan.scoring.storing.min_prob else "about"
    rate, takes = _saved_rate(plan.scoring.model, ctx.runtime), ""
    if rate and tokens:
        takes = f". That takes about {duration(tokens / rate)}, at an earlier pass's {rate:,.0f} tokens a second"
    return (
        f"teacher pass: {len(needed):,} of {counted(len(inputs), 'shard')}, {counted(rows, 'row')}, {tokens:,} tokens, "
        f"{bound} {size(n_bytes)} on disk, and as much again in DVC's cache{takes}"
    )


def _shard_bytes(shard_input: ShardInput, storing: TopKConfig, vocab_size: int) -> int:
    rows = (
        len(shard_input.tokens) - len(shard_input.rows)
        if storing.positions == "all"
        else int(np.count_nonzero(shard_input.mask))
    )
    entry_bytes = token_dtype(vocab_size).itemsize + (4 if storing.store_dtype == "float32" else 2)
    return rows * (min(storing.top_k, vocab_size) * entry_bytes + _DISTRIBUTION_BYTES) + _HEADER_BYTES
