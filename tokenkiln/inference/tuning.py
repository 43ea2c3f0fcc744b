"""Gives a model's layers faster kernels. Each one stays only if it gives that layer's own numbers."""

import inspect
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from tokenkiln.inference import kernels
from tokenkiln.inference.devices import is_out_of_memory, keep_freed_memory
from tokenkiln.inference.kernels import Kernel

Maker = Callable[[nn.Module], Kernel | None]


class Tuning:
    def __init__(self) -> None:
        self.used: dict[str, None] = {}  # the kernels' names, in order
        self.left_out: dict[str, None] = {}  # why others that could apply are not used
        self._undo: list[Callable[[], None]] = []

    def apply(self, model: Any, body: nn.Module, device: torch.device) -> None:
        # oneDNN keeps kernels for a thousand shapes, and every batch has a new one: memory would grow with the data.
        for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(name, "32")
        makers: list[Maker] = [kernels.fused_gelu]
        head = model.get_output_embeddings()
        if device.type == "cpu":
            keep_freed_memory()
        if device.type == "cpu" and self._can_pack(model):
            makers.append(kernels.packed_linear)
            self._try(kernels.packed_head, head, device)
        if device.type == "cuda":
            makers.append(kernels.fused_norm)
            self._try(kernels.float32_head, head, device)
        for module in body.modules():
            for make in makers:
                self._try(make, module, device)

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()
        self.used.clear()

    def _can_pack(self, model: Any) -> bool:
        if not torch.backends.mkldnn.is_available() or getattr(model, "is_quantized", False):
            return False
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 0
        copy_bytes = (model.dtype.itemsize if kernels.cpu_has_units_for(model.dtype) else 4) * model.num_parameters()
        if copy_bytes >= memory / 4:
            self.left_out["weights are not packed, since the copy would take over a quarter of the memory"] = None
        return copy_bytes < memory / 4

    def _try(self, make: Maker, module: Any, device: torch.device) -> None:
        # With a device_map, accelerate's `forward` moves the inputs between cards and then calls `_old_forward`.
        slot = "_old_forward" if hasattr(module, "_hf_hook") else "forward"
        if module is None or (slot == "forward" and slot in vars(module)):  # another library has replaced it
            return
        kept = len(self._undo)
        try:
            kernel = make(module)
            if kernel is None or len(inspect.signature(getattr(module, slot)).parameters) != 1:
                return
            sample = _sample(module, kernel.width, device)
            expected = module(sample).float()
            self._install(module, slot, kernel)
            tolerance = 1e-5 if sample.dtype == torch.float32 else 2e-2
            if (module(sample) - expected).abs().max() <= tolerance * expected.abs().max():
                self.used[kernel.name] = None
                return
            reason = "it gives other numbers"
        except (RuntimeError, TypeError, AttributeError) as error:  # this build of torch lacks the kernel
            if is_out_of_memory(error):
                raise
            reason = str(error).partition("\n")[0]
        if len(self._undo) > kept:
            self._undo.pop()()
        self.left_out[f"{type(module).__name__} runs without {make.__name__}: {reason}"] = None

    def _install(self, module: Any, slot: str, kernel: Kernel) -> None:
        own = vars(module).get(slot)
        setattr(module, slot, kernel.forward)
        self._undo.append(lambda: setattr(module, slot, own) if own else delattr(module, slot))


def _sample(module: nn.Module, width: int, device: torch.device) -> torch.Tensor:
    weight = next(module.parameters(), torch.empty(0))  # an activation is compared in float32, on any model
    place = device if weight.is_meta else weight.device
    return torch.randn(1, 1, width, generator=torch.Generator().manual_seed(0)).mul(2).to(place, weight.dtype)
