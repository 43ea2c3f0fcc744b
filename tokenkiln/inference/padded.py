"""Runs transformers' own `generate` on prompts that are padded on the left, for models off the forest route."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from tokenkiln.inference.devices import upload
from tokenkiln.inference.model import LanguageModel

# Given a step's logits, returns each row's next token, or None to stop.
Step = Callable[[Tensor], Sequence[int] | None]


def generate_padded(model: LanguageModel, prompts: Sequence[np.ndarray], most_steps: int, step: Step) -> None:
    """Call `step` for each new token of the batch. The checkpoint's own settings for generation play no part."""
    from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

    lengths = np.array([len(prompt) for prompt in prompts])
    is_real = np.arange(lengths.max()) >= lengths.max() - lengths[:, None]
    padded = np.zeros(is_real.shape, np.int64)
    padded[is_real] = np.concatenate(prompts)
    ids, mask = upload(np.stack([padded, is_real]), model.device)
    has_stopped = False

    def force(_: Tensor, logits: Tensor) -> Tensor:
        nonlocal has_stopped
        tokens = step(logits)
        if tokens is None:
            has_stopped = True
            return logits
        return torch.full_like(logits, -torch.inf).scatter_(1, upload(np.array(tokens)[:, None], logits.device), 0)

    def stop(so_far: Tensor, *_: object, **__: object) -> Tensor:
        return torch.full((len(so_far),), has_stopped, device=so_far.device)

    usual = model.model.generation_config  # it may ask for sampling or a repetition penalty
    model.model.generation_config = GenerationConfig(max_new_tokens=most_steps, pad_token_id=0)
    try:
        model.model.generate(
            ids,
            attention_mask=mask,
            logits_processor=LogitsProcessorList([force]),
            stopping_criteria=StoppingCriteriaList([stop]),
        )
    finally:
        model.model.generation_config = usual
