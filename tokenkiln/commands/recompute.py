"""Compares stored teacher rows with a plain forward pass, which shares no code with the fast path."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from tokenkiln.artifacts.examples import Examples
from tokenkiln.artifacts.teacher import TeacherLogits
from tokenkiln.configure.run import resolve
from tokenkiln.models import load_weights, pick_device, pick_dtype
from tokenkiln.site import with_environment
from tokenkiln.tokenization.tokenizer import Tokenizer

# In probability: rounding for storage, and the arithmetic of two passes that add in another order.
_TOLERANCE = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 0.15}
_ROUNDING = {"float32": 0.0, "float16": 5e-4, "bfloat16": 4e-3}


@torch.inference_mode()
def recompute_sample(root: Path, logits: TeacherLogits, count: int) -> Iterator[str]:
    resolved, teacher, source = resolve(root), logits.path.parent.name, logits.path.name
    plan = getattr(resolved.plans.get(("logits", f"{teacher}-{source}")), "scoring", None)
    if not plan:
        yield "params.yaml no longer asks for it, so it cannot be recomputed"
        return
    runtime = with_environment(resolved.site.runtime)
    device = pick_device(runtime.device)
    dtype = pick_dtype(plan.model.loading.dtype, device)
    model = load_weights(plan.model, resolved.site.locate(plan.model.origin), dtype, runtime.device_map or device)
    examples, vocab_size = Examples(root / "data/formatted" / source), Tokenizer(root / "data/tokenizer").vocab_size
    used = {str(dtype).removeprefix("torch."), *(shard["dtype"] for shard in logits.manifest["shards"])}
    tolerance = max(map(_TOLERANCE.__getitem__, used)) + _ROUNDING[logits.manifest["store_dtype"]]

    for index in np.unique(np.linspace(0, len(logits) - 1, min(count, len(logits))).astype(int)).tolist():
        example = examples[index]
        ids, stored = logits[index].dense(logits.manifest["top_k"])
        output = model(torch.tensor(example.tokens.astype(np.int64), device=model.device)[None]).logits[0]
        rows = output[logits.row_positions(example.mask) - 1, :vocab_size].float().cpu()
        fresh = np.take_along_axis((rows / logits.manifest["temperature"]).softmax(-1).numpy(), ids.astype(np.int64), 1)
        if (error := np.abs(fresh - np.exp(stored))[stored > -np.inf].max()) > tolerance:
            yield f"row {example.row} differs from a plain forward pass by {error:.3g} in probability"
