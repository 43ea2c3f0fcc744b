"""The one place that loads a model: from a folder as it was published, and with no code from the network."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.utils import logging

from tokenkiln.config.plans import ModelPlan
from tokenkiln.util.errors import KilnError
from tokenkiln.util.hub import refuse_hub_kernels

# What transformers loads each kind of quantised checkpoint with. Its own errors name one package at a time.
_PACKAGES = {
    "awq": "gptqmodel",
    "gptq": "gptqmodel optimum",
    "bitsandbytes": "bitsandbytes",
    "compressed-tensors": "compressed-tensors",
}
# These compute only with kernels that transformers would fetch from the Hub, unpinned.
UNPACKED = ("mxfp4", "fp8")


@contextmanager
def _explained(key: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        own_code = f"It needs its own code, which runs only with {key}.trust_remote_code: true."
        cause = own_code if "trust_remote_code" in str(error) else str(error).strip().partition("\n")[0]
        raise KilnError(f"{key}: cannot be loaded as a causal language model from safetensors. {cause}") from None


def load_config(plan: ModelPlan, folder: Path) -> Any:
    key = plan.origin.key
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise KilnError(
            f"{key}: this is an adapter, such as LoRA. Its path must be a local folder with adapter_model.safetensors. "
            "Download it, or save it in that format."
        )
    if not (folder / "config.json").exists():
        raise KilnError(f"{key}: it has no config.json, so it is not a model in transformers' format.")
    with _explained(key):
        return AutoConfig.from_pretrained(folder, trust_remote_code=plan.loading.trust_remote_code)


def quantisation(config: Any) -> dict[str, Any]:
    """Empty for a checkpoint that is not quantised."""
    for part in (config, config.get_text_config()):
        if settings := getattr(part, "quantization_config", None):
            if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
                settings.setdefault("quant_method", "bitsandbytes")
            return settings
    return {}


def load_weights(plan: ModelPlan, folder: Path, dtype: torch.dtype, device_map: Any) -> Any:
    key, config = plan.origin.key, load_config(plan, folder)
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    options = {"dtype": dtype, "device_map": device_map, "trust_remote_code": plan.loading.trust_remote_code}
    refuse_hub_kernels()
    options["use_kernels"] = False
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        options["attn_implementation"] = "eager"  # some releases' default drops the cap without a word
    elif config._attn_implementation not in (None, "eager", "sdpa"):
        config._attn_implementation = None  # a config.json can name a kernel too
    method = _prepare_quantisation(key, config)
    with _explained(key), _without_hub_kernels():
        try:
            model, loaded = _model_class(config).from_pretrained(
                folder, config=config, use_safetensors=True, output_loading_info=True, **options
            )
        except ImportError as error:
            if not method:
                raise
            advice = f"Run `pip install {_PACKAGES[method]}`" if method in _PACKAGES else "Install what it names"
            raise KilnError(
                f"{key}: it is quantised with {method}, which needs a package that is missing or too old "
                f"({' '.join(str(error).split())}). {advice}, or serve it with engine: vllm."
            ) from None
    if missing := sorted(loaded["missing_keys"]):
        raise KilnError(f"{key}: the checkpoint has no {missing[0]}, which would be random numbers.")
    if method in UNPACKED:
        for weight in model.parameters():
            if weight.dtype == torch.bfloat16:  # some releases unpack to bfloat16, whatever was asked for
                weight.data = weight.data.to(dtype)
    return model


@contextmanager
def _without_hub_kernels() -> Iterator[None]:
    """Quantisation libraries ask the Hub for kernels whatever is set, and use their own if that fails."""
    if not importlib.util.find_spec("kernels"):
        yield
        return
    import kernels

    def refuse(name: str, *_: object, **__: object) -> NoReturn:
        raise ImportError(f"{name} is code from the Hub, which tokenkiln does not run")

    usual, kernels.get_kernel = kernels.get_kernel, refuse
    try:
        yield
    finally:
        kernels.get_kernel = usual


def _model_class(config: Any) -> Any:
    """A multimodal checkpoint is loaded whole if transformers has no class for its text model alone."""
    kind = type(config)
    whole = kind in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder
    if whole and kind not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def _prepare_quantisation(key: str, config: Any) -> str | None:
    if not (settings := quantisation(config)):
        return None
    method = str(settings.get("quant_method"))
    # transformers would only warn, and read the packed numbers as weights.
    if method != "bitsandbytes" and method not in AUTO_QUANTIZER_MAPPING:
        raise KilnError(f"{key}: it is quantised with {method}, which transformers cannot load. Try engine: vllm.")
    if method in UNPACKED:
        settings["dequantize"] = True
    return method
