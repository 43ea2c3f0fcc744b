"""Puts an adapter, such as LoRA, on its base model."""

import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from tokenkiln.util.errors import KilnError

WEIGHTS = "adapter_model.safetensors"


def with_adapter(key: str, model: Any, folder: Path, trainable: bool = False) -> Any:
    """peft's wrapper of the model."""
    from peft import PeftConfig, PeftModel

    if not (folder / WEIGHTS).exists():
        raise KilnError(f"{key}: this adapter has no {WEIGHTS}. Pickled weights are never loaded.")
    try:
        config = PeftConfig.from_pretrained(str(folder))
        if config.is_prompt_learning:
            raise ValueError("it adds tokens to the prompt, and does not change the weights")
        _match_vocabulary(model, folder / WEIGHTS)
        with warnings.catch_warnings():
            # With tied weights, peft saves the trained tokens twice, and reads them once.
            warnings.filterwarnings("ignore", r".*unexpected adapter keys: \['[\w.]*trainable_tokens_delta'\]")
            warnings.filterwarnings("error", ".*missing adapter keys")  # such layers would keep their first values
            return PeftModel.from_pretrained(model, str(folder), is_trainable=trainable, torch_device="cpu")
    except torch.OutOfMemoryError:
        raise
    except (ValueError, TypeError, LookupError, RuntimeError, UserWarning, SafetensorError) as error:
        cause = " ".join(str(error).split())[:300]
        raise KilnError(f"{key}: this adapter does not fit its base model: {cause}") from None


def _match_vocabulary(model: Any, weights: Path) -> None:
    """An adapter that was trained with added tokens holds the whole embedding."""
    embedding = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embedding)
    with safe_open(weights, "pt") as stored:
        names = stored.keys()
        shapes = [
            stored.get_slice(each).get_shape() for each in names if f".{name}." in each and each.endswith("weight")
        ]
    rows = max((shape[0] for shape in shapes if shape[1:] == list(embedding.weight.shape[1:])), default=0)
    if rows > len(embedding.weight):
        model.resize_token_embeddings(rows, mean_resizing=False)


def merged(wrapped: Any) -> Any:
    """A head that shares the embedding's weights gets its own first, or an adapter on one would change both."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    model = wrapped.get_base_model()
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    embedding, head = (end.get_base_layer() if isinstance(end, BaseTunerLayer) else end for end in ends)
    if ends != [embedding, head] and embedding.weight is head.weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return wrapped.merge_and_unload()


def for_inference(wrapped: Any) -> Any:
    """In half precision, merging would round away much of what a small adapter learnt. There it runs as it is."""
    model = wrapped.get_base_model()
    exact = model.dtype == torch.float32 and not getattr(model, "is_quantized", False)
    return merged(wrapped) if exact else model
