"""Faster kernels for a model's layers. Each replaces a layer's `forward` only if it gives that layer's numbers."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

Kernel = Callable[[Tensor], Tensor]
Replacement = tuple[Kernel, int] | None  # and the width of its input


def _packed_linear(module: nn.Module) -> Replacement:
    """oneDNN with weights reordered once: faster than the default on a CPU, most of all for few rows."""
    if type(module) not in (nn.Linear, Conv1D):
        return None
    linear: Any = module
    weight = (linear.weight.T if isinstance(module, Conv1D) else linear.weight).detach()
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 256)
    bias = None if linear.bias is None else linear.bias.detach()
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], ""), weight.shape[1]


def _fused_gelu(module: nn.Module) -> Replacement:
    if "GELU" not in type(module).__name__ or isinstance(module, nn.GELU):
        return None
    return lambda x: nn.functional.gelu(x, approximate="tanh"), 4096


def _fused_norm(module: nn.Module) -> Replacement:
    weight = getattr(module, "weight", None)
    eps = getattr(module, "variance_epsilon", None)
    if not type(module).__name__.endswith("RMSNorm") or weight is None or eps is None or not weight.is_cuda:
        return None
    return lambda x: nn.functional.rms_norm(x, weight.shape, weight, eps), len(weight)


def _wide_head(module: nn.Module) -> Replacement:
    """Keeps the float32 sums of a half-precision head: bfloat16 cannot tell 20.0 from 20.06."""
    if not isinstance(module, nn.Linear) or module.bias is not None or not module.weight.is_cuda:
        return None
    weight = module.weight.detach().T
    return lambda x: torch.mm(x.flatten(0, -2), weight, out_dtype=torch.float32).view(*x.shape[:-1], -1), len(weight)


def _can_pack(model: Any) -> bool:
    if model.device.type != "cpu" or model.dtype != torch.float32 or not torch.backends.mkldnn.is_available():
        return False
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 0
    return 4 * model.num_parameters() < memory / 4  # the reordered weights are a second copy


def tune(model: Any) -> list[nn.Module]:
    """Returns the layers that it changed, for `untune`."""
    # oneDNN keeps kernels for a thousand shapes, and every batch has a new one: memory would grow with the data.
    for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(name, "32")
    makers = [_fused_gelu, _fused_norm, *[_packed_linear] * _can_pack(model)]
    head = model.get_output_embeddings() if model.dtype != torch.float32 else None
    changed = []
    for module in model.modules():
        if "forward" in vars(module):  # accelerate's hook, which moves inputs between cards
            continue
        for make in [_wide_head] if module is head else makers:
            try:
                replacement = make(module)
                if replacement and _agrees(module, *replacement):
                    module.forward = replacement[0]
                    changed.append(module)
            except (RuntimeError, TypeError, AttributeError):
                continue  # this build of torch lacks the kernel
    return changed


def _agrees(module: nn.Module, kernel: Kernel, width: int) -> bool:
    weight = getattr(module, "weight", torch.empty(0))  # an activation is compared in float32, on any model
    sample = torch.linspace(-4, 4, width, device=weight.device).to(weight.dtype)[None, None]
    expected = module(sample).float()
    tolerance = 1e-5 if weight.dtype == torch.float32 else 2e-2
    return bool((kernel(sample) - expected).abs().max() <= tolerance * expected.abs().max())


def untune(changed: list[nn.Module]) -> None:
    for module in changed:
        del module.forward
