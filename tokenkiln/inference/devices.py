"""Moving arrays to a device, and telling a lack of memory from any other failure."""

import numpy as np
import torch
from torch import Tensor

# Only CUDA's own allocator raises torch.OutOfMemoryError. The CPU, MPS, cuBLAS and cuDNN say it in their message.
_NO_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED", "bad_alloc")


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Without making the host wait for the GPU's queue."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _NO_MEMORY)


def release_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif device.type == "mps":
        torch.mps.empty_cache()
