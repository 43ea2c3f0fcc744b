"""Which device and number type `auto` and the other settings mean on this machine."""

import torch

from tokenkiln.util.errors import KilnError


def pick_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise KilnError(
            f"runtime.device: {name} was asked for, but torch sees {torch.cuda.device_count()} CUDA devices. "
            "Use a CUDA build of torch on a machine with a GPU, or set runtime.device to auto or cpu."
        )
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise KilnError("runtime.device: mps was asked for, but is not available. Set runtime.device to auto or cpu.")
    return device


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    # Left alone, transformers would take the checkpoint's bfloat16, which is several times slower on most CPUs.
    if device.type != "cuda":
        return torch.float32
    # Cards before Ampere, such as the T4 and V100, only emulate bfloat16.
    return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
