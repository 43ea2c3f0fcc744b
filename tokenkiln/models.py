"""Loads the model that a plan names, on the device that the run asks for."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils import logging

from tokenkiln.config.plans import ModelPlan
from tokenkiln.config.schema import Runtime
from tokenkiln.errors import KilnError
from tokenkiln.inference.model import LanguageModel, context_length


def pick_device(name: str) -> torch.device:
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise KilnError(
            f"runtime.device: {name} was asked for, but torch sees {torch.cuda.device_count()} CUDA devices. "
            "Use a CUDA build of torch on a machine with a GPU, or set runtime.device to auto or cpu."
        )
    if device.type == "mps" and not torch.backends.mps.is_available():
        raise KilnError("runtime.device: mps was asked for, but is not available. Set runtime.device to auto or cpu.")
    return device


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    # Left alone, transformers would take the checkpoint's bfloat16, which is several times slower on most CPUs.
    return getattr(torch, ("bfloat16" if device.type == "cuda" else "float32") if name == "auto" else name)


@contextmanager
def loading_errors(key: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        own_code = f"It needs its own code, which runs only with {key}.trust_remote_code: true."
        cause = own_code if "trust_remote_code" in str(error) else str(error).splitlines()[0]
        raise KilnError(f"{key}: cannot be loaded as a causal language model from safetensors. {cause}") from None


def load_weights(plan: ModelPlan, folder: Path, dtype: torch.dtype, device_map: Any) -> Any:
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    options = {"dtype": dtype, "device_map": device_map, "trust_remote_code": plan.loading.trust_remote_code}
    with loading_errors(plan.origin.key):
        model, loaded = AutoModelForCausalLM.from_pretrained(
            folder, use_safetensors=True, output_loading_info=True, **options
        )
    if missing := sorted(loaded["missing_keys"]):
        raise KilnError(f"{plan.origin.key}: the checkpoint has no {missing[0]}, which would be random numbers.")
    return model


def load_model(plan: ModelPlan, folder: Path, runtime: Runtime) -> LanguageModel:
    device = pick_device(runtime.device)
    if runtime.threads:
        torch.set_num_threads(runtime.threads)
    dtype, placement = pick_dtype(plan.loading.dtype, device), runtime.device_map or device
    try:
        return LanguageModel(load_weights(plan, folder, dtype, placement))
    except torch.OutOfMemoryError:
        raise KilnError(f"{plan.origin.key}: does not fit on one card. Set runtime.device_map: auto.") from None


def model_context(plan: ModelPlan, folder: Path) -> int:
    """From the config alone, before any weights are loaded."""
    with loading_errors(plan.origin.key):
        return context_length(AutoConfig.from_pretrained(folder, trust_remote_code=plan.loading.trust_remote_code))


def require_known_ids(key: str, largest: int, model: LanguageModel) -> None:
    if largest >= model.vocab_size:
        raise KilnError(f"{key}: the data holds id {largest}, but the model has only {model.vocab_size} tokens.")
