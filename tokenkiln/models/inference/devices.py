"""Manage a device's memory: move arrays there, give memory back, and recognise when it has run out."""

import ctypes
import platform

import numpy as np
import torch
from torch import Tensor

# Only CUDA's own allocator raises torch.OutOfMemoryError. The CPU, MPS, cuBLAS and cuDNN say it in their message.
_NO_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "_ALLOC_FAILED", "bad_alloc")

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to a device, without making the host wait for the GPU's queue."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def is_out_of_memory(error: BaseException) -> bool:
    """Say whether an exception means that the host or a device has run out of memory."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and any(words in str(error) for words in _NO_MEMORY)


def keep_freed_memory() -> None:
    """Tell glibc to keep freed memory, so that each layer does not fault its tensors' pages in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that it allows
        libc.mallopt(_M_TRIM_THRESHOLD, 2**28)


def return_freed_memory() -> None:
    """Tell glibc to return freed memory, of which it keeps more and more when batches differ in size."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def release_all_memory() -> None:
    """Give back what torch and the allocator have cached, on every device that this process has used."""
    return_freed_memory()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if torch.backends.mps.is_available():
        torch.mps.empty_cache()


def release_memory(device: torch.device) -> None:
    """Give back the memory that torch has cached on a GPU."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif device.type == "mps":
        torch.mps.empty_cache()
