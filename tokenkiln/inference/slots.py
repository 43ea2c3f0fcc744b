"""The keys and values of sequences being generated: one shared prefix, and a slot for the rest of each."""

import numpy as np
import torch
from torch import Tensor

from tokenkiln.inference.attention import Attention, KeysValues, upload


class Slots(Attention):
    """Live sequences always fill the first slots, so that a step works on one dense block."""

    def __init__(self, prefix: KeysValues | None, count: int, length: int) -> None:
        self._prefix, self._shape = prefix, (count, length)
        self._stored: KeysValues = []  # for each layer, two tensors of [slots, key heads, length, head size]
        self._lengths = np.empty(0, np.int64)
        self._prepared: dict[torch.device, tuple[Tensor, Tensor, Tensor]] = {}

    def admit(self, first_slot: int, recorded: KeysValues, paths: list[np.ndarray]) -> None:
        count, length = self._shape
        if not self._stored:
            self._stored = [
                (
                    key.new_zeros(count, len(key), length, key.shape[2]),
                    value.new_zeros(count, len(value), length, value.shape[2]),
                )
                for key, value in recorded
            ]
        slots = first_slot + np.repeat(np.arange(len(paths)), [len(path) for path in paths])
        places = np.stack([slots, np.concatenate([np.arange(len(path)) for path in paths]), np.concatenate(paths)])
        for stored, new in zip(self._stored, recorded, strict=True):
            slot, position, node = upload(places, new[0].device)
            for target, source in zip(stored, new, strict=True):
                target[slot, :, position] = source.transpose(0, 1)[node]

    def move(self, source: int, target: int, length: int) -> None:
        for stored in self._stored:
            for tensor in stored:
                tensor[target, :, :length] = tensor[source, :, :length]

    def begin_step(self, lengths: np.ndarray) -> None:
        """`lengths` counts the tokens that each live slot holds before the step."""
        self.layer, self._lengths, self._prepared = 0, lengths, {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        live, longest = len(self._lengths), int(self._lengths.max()) + 1
        if query.device not in self._prepared:
            lengths = upload(self._lengths, query.device)
            unused = torch.arange(longest, device=query.device) > lengths[:, None, None, None]
            self._prepared[query.device] = torch.arange(live, device=query.device), lengths, unused
        slots, lengths, unused = self._prepared[query.device]
        keys, values = (tensor[:live, :, :longest] for tensor in self._stored[self.layer])
        keys[slots, :, lengths], values[slots, :, lengths] = key.transpose(0, 1), value.transpose(0, 1)

        grouped = (query * scale).transpose(0, 1).unflatten(1, (len(key), -1))  # [live, key heads, group, size]
        scores = (grouped @ keys.transpose(2, 3)).masked_fill_(unused, -torch.inf)
        if not self._prefix:
            return (scores.softmax(3, dtype=torch.float32).to(values.dtype) @ values).flatten(1, 2)
        # All rows meet the shared prefix in one product, so it is read once a step and not once a row.
        prefix_keys, prefix_values = self._prefix[self.layer]
        scores = torch.cat([scores, torch.einsum("bhgd,hpd->bhgp", grouped, prefix_keys)], 3)
        weights = scores.softmax(3, dtype=torch.float32).to(values.dtype)
        shared = torch.einsum("bhgp,hpd->bhgd", weights[..., longest:], prefix_values)
        return (weights[..., :longest] @ values + shared).flatten(1, 2)
