"""Replace the `forward` of a model's layers with faster kernels, each only if it gives that layer's own numbers.

A maker, such as `fused_gelu`, takes a module and returns a `Kernel` for it, or None if it does not apply.
"""

import inspect
import math
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tokenkiln.models.inference.devices import is_out_of_memory, keep_freed_memory

_MANY_ROWS = 256
_TWO_ROOTS = 2 * math.sqrt(2 / math.pi)


class Kernel(NamedTuple):
    """A faster `forward` for one module."""

    name: str
    forward: Callable[[Tensor], Tensor]
    width: int  # the width of the input


def cpu_has_units_for(dtype: torch.dtype) -> bool:
    """Say whether this CPU multiplies numbers of this type natively. torch emulates others, ten times slower."""
    if dtype == torch.bfloat16:
        has = torch.cpu.get_capabilities()
        return any(has.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return dtype == torch.float32


def _default_product_wins() -> bool:
    """Say whether torch's own product beats oneDNN's on large inputs, as with AVX2 alone except on the first Zen."""
    has = torch.cpu.get_capabilities()
    is_first_zen = has.get("sse4a") and not has.get("clwb")
    return torch.backends.cpu.get_cpu_capability() == "AVX2" and not is_first_zen


def packed_linear(module: nn.Module, keep_float32: bool = False) -> Kernel | None:
    """Make a kernel that runs a CPU's linear layer through oneDNN, with weights that are reordered once."""
    linear: Any = module
    if type(module) not in (nn.Linear, Conv1D) or not linear.weight.is_cpu:
        return None
    given = linear.weight.dtype
    inner = given if cpu_has_units_for(given) else torch.float32  # which holds any half-precision number exactly
    weight = (linear.weight.T if isinstance(module, Conv1D) else linear.weight).detach()
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(inner).contiguous(), _MANY_ROWS)
    bias = None if linear.bias is None else linear.bias.detach().to(inner)
    default_wins = inner == given and not keep_float32 and _default_product_wins()

    def forward(x: Tensor) -> Tensor:
        if default_wins and x.numel() >= _MANY_ROWS * x.shape[-1]:
            return nn.functional.linear(x, weight, bias)
        output = torch.ops.mkldnn._linear_pointwise(x.to(inner), packed, bias, "none", [], "")
        return output if keep_float32 else output.to(given)

    name = "packed linear layers" if inner == given else "linear layers packed in float32"
    return Kernel(name, forward, weight.shape[1])


def packed_head(module: nn.Module) -> Kernel | None:
    """Make a packed linear kernel for the output head, which gives float32 logits."""
    return packed_linear(module, keep_float32=True)


def float32_head(module: nn.Module) -> Kernel | None:
    """Make a CUDA kernel for a half-precision head with float32 output: bfloat16 cannot tell 20.0 from 20.06."""
    if type(module) is not nn.Linear or module.weight.dtype == torch.float32:
        return None

    def forward(x: Tensor) -> Tensor:
        # The weight is looked up on each call: with a device_map it may be on the card only during the call.
        output = torch.mm(x.flatten(0, -2), module.weight.T, out_dtype=torch.float32).view(*x.shape[:-1], -1)
        return output if module.bias is None else output.add_(module.bias)

    return Kernel("a float32 head", forward, module.in_features)


def fused_gelu(module: nn.Module) -> Kernel | None:
    """Make a kernel for the GELU variants that transformers computes in several steps."""
    if type(module).__name__ not in ("NewGELUActivation", "FastGELUActivation", "AccurateGELUActivation"):
        return None
    return Kernel("fused GELU", _tanh_gelu, 4096)


def _tanh_gelu(x: Tensor) -> Tensor:
    if not (x.is_cpu and x.dtype == torch.float32):
        return nn.functional.gelu(x, approximate="tanh")
    # (1 + tanh z) / 2 is sigmoid 2z, which a CPU computes in half the time.
    return (x * x).mul_(0.044715 * _TWO_ROOTS).add_(_TWO_ROOTS).mul_(x).sigmoid_().mul_(x)


def fused_norm(module: nn.Module) -> Kernel | None:
    """Make a CUDA kernel for Llama's form of RMSNorm, which most models share."""
    norm: Any = module
    if not type(module).__name__.endswith("RMSNorm") or not hasattr(module, "variance_epsilon"):
        return None
    if getattr(module, "weight", None) is None or norm.weight.ndim != 1:
        return None

    def forward(x: Tensor) -> Tensor:
        return nn.functional.rms_norm(x, norm.weight.shape, norm.weight, norm.variance_epsilon)

    return Kernel("fused RMSNorm", forward, len(norm.weight))


Maker = Callable[[nn.Module], Kernel | None]


class Tuning:
    """The kernels that are installed in one model, and the reasons why others are not."""

    def __init__(self) -> None:
        self.used: dict[str, None] = {}  # the kernels' names, in order
        self.left_out: dict[str, None] = {}  # why others that could apply are not used
        self._undo: list[Callable[[], None]] = []

    def apply(self, model: Any, body: nn.Module, device: torch.device) -> None:
        """Try each kernel on each module, and keep it where its output matches the module's own."""
        # oneDNN keeps kernels for a thousand shapes, and every batch has a new one: memory would grow with the data.
        for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
            os.environ.setdefault(name, "32")
        makers: list[Maker] = [fused_gelu]
        head = model.get_output_embeddings()
        if device.type == "cpu":
            keep_freed_memory()
        if device.type == "cpu" and self._can_pack(model):
            makers.append(packed_linear)
            self._try(packed_head, head, device)
        if device.type == "cuda":
            makers.append(fused_norm)
            self._try(float32_head, head, device)
        for module in body.modules():
            for make in makers:
                self._try(make, module, device)

    def undo(self) -> None:
        """Give every module its own `forward` back."""
        while self._undo:
            self._undo.pop()()
        self.used.clear()

    def _can_pack(self, model: Any) -> bool:
        if not torch.backends.mkldnn.is_available() or getattr(model, "is_quantized", False):
            return False
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 0
        copy_bytes = (model.dtype.itemsize if cpu_has_units_for(model.dtype) else 4) * model.num_parameters()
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
