"""The balancing loss of a mixture of experts, which keeps its routers from sending every token to the same few."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Balance:
    """The Switch Transformer's loss, as transformers computes it, with the weight that a model's config gives it."""

    weight: float
    experts_per_token: int

    @classmethod
    def of(cls, model: Any) -> "Balance | None":
        """Return a model's balancing loss, or None if it has no experts or its config gives the loss no weight."""

        def setting(*names: str) -> Any:
            values = (getattr(owner, name, None) for owner in (model.config.get_text_config(), model) for name in names)
            return next((value for value in values if value is not None), None)

        weight, experts_per_token = setting("router_aux_loss_coef", "aux_loss_coef"), setting("num_experts_per_tok")
        return cls(weight, experts_per_token) if weight and experts_per_token else None

    def __call__(self, router_logits: Sequence[Tensor] | None, counts: Tensor) -> Tensor:
        """Return the weighted loss of one batch, from each router's logits.

        `counts` says how many examples have each token: 0 for padding, and more than 1 for a shared prefix.
        transformers' own function would count the padding of a packed sequence, which has no attention mask.
        """
        real = counts.flatten().float()
        layers = [logits.flatten(0, -2).to(real.device).float().softmax(1) for logits in router_logits or ()]
        if not layers:  # a model of such a family may have only dense layers
            return real.new_zeros(())
        chosen, probability = real.new_zeros(2, layers[0].shape[1])
        for probs in layers:
            picks = torch.zeros_like(probs).scatter_(1, probs.topk(self.experts_per_token).indices, 1)
            chosen, probability = chosen + (picks * real[:, None]).sum(0), probability + (probs * real[:, None]).sum(0)
        tokens = (len(layers) * real.sum()).clamp(min=1)
        return self.weight * len(chosen) * (chosen * probability).sum() / tokens**2
