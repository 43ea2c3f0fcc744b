"""The baseline for teachers, and the machine's rates that bound scoring and generation."""

import time
from collections.abc import Callable, Iterable
from typing import Any

import torch

from tokenkiln.models.inference.kernels import cpu_has_units_for


@torch.no_grad()
def one_at_a_time(model: Any, examples: Iterable[list[int]], k: int) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """A forward pass for each example, and the top k of every position's logits, copied to the host."""
    kept = []
    for ids in examples:
        best = model(torch.tensor([ids], device=model.device)).logits.topk(k)
        kept.append((best.values.to(torch.bfloat16).cpu(), best.indices.cpu()))
    return kept


def seconds(work: Callable[[], Any], device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


@torch.inference_mode()
def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """The best FLOP/s of large square products. On a CPU, the better of torch's default and oneDNN's packed weights."""
    if device.type == "cpu" and not cpu_has_units_for(dtype):
        dtype = torch.float32  # which is then the fastest way to multiply them
    n = 8192 if device.type == "cuda" else 2048
    a = torch.randn(n, n, device=device, dtype=dtype)
    kernels = [lambda: a @ a.T]
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(a, n)
        kernels.append(lambda: torch.ops.mkldnn._linear_pointwise(a, packed, None, "none", [], ""))
    return 2 * n**3 / min(seconds(kernel, device) for kernel in kernels for _ in range(10))


def memory_bandwidth(device: torch.device) -> float:
    """The best bytes a second that a large copy reads and writes."""
    source = torch.ones(2**30 if device.type == "cuda" else 2**26, dtype=torch.uint8, device=device)
    target = torch.empty_like(source)
    return 2 * len(source) / min(seconds(lambda: target.copy_(source), device) for _ in range(10))


def useful_flops(model: Any, tokens: int, targets: int) -> int:
    """The layers for each token computed, and the head for each target. Attention is not counted."""
    head = model.get_output_embeddings()
    body = sum(
        layer.weight.numel() for layer in model.modules() if isinstance(layer, torch.nn.Linear) and layer is not head
    )
    return 2 * (body * tokens + head.weight.numel() * targets)
