"""The keys and values of sequences being generated: one shared prefix, and a slot for the rest of each."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenkiln.inference.attention import Attention, Call, KeysValues
from tokenkiln.inference.devices import upload
from tokenkiln.inference.layers import Layer, Reach


def bytes_per_token(layers: Sequence[Layer], dtype: torch.dtype) -> int:
    return sum(layer.key_heads * (4 * layer.key_size + dtype.itemsize * layer.value_size) for layer in layers)


class _View(NamedTuple):
    """What the layers of one reach need in one step."""

    slots: Tensor
    lengths: Tensor
    own: slice  # the part of the slots that any row sees
    shared: slice  # and of the prefix
    hidden: Tensor  # over both parts, for each row


class Slots(Attention):
    """Live sequences always fill the first slots, so that a step works on one dense block.

    Keys are held in float32, because scores must be: they reach the hundreds, where bfloat16 counts in whole numbers.
    """

    def __init__(self, prefix: KeysValues | None, count: int, length: int) -> None:
        self._prefix = [(key.float(), value) for key, value in prefix or ()]
        self._prefix_length = prefix[0][0].shape[1] if prefix else 0
        self._shape = (count, length)
        self._stored: KeysValues = []  # for each layer, two tensors of [slots, key heads, length, head size]
        self._lengths = np.empty(0, np.int64)
        self._views: dict[tuple[torch.device, Reach], _View] = {}

    def admit(self, first_slot: int, recorded: KeysValues, paths: list[np.ndarray]) -> None:
        count, length = self._shape
        if not self._stored:
            self._stored = [
                (
                    key.new_zeros(count, len(key), length, key.shape[2], dtype=torch.float32),
                    value.new_zeros(count, len(value), length, value.shape[2]),
                )
                for key, value in recorded
            ]
        slots = first_slot + np.repeat(np.arange(len(paths)), [len(path) for path in paths])
        places = np.stack([slots, np.concatenate([np.arange(len(path)) for path in paths]), np.concatenate(paths)])
        for stored, new in zip(self._stored, recorded, strict=True):
            slot, position, node = upload(places, new[0].device)
            for target, source in zip(stored, new, strict=True):
                target[slot, :, position] = source.transpose(0, 1)[node].to(target.dtype)

    def move(self, source: int, target: int, length: int) -> None:
        for stored in self._stored:
            for tensor in stored:
                tensor[target, :, :length] = tensor[source, :, :length]

    def begin_step(self, lengths: np.ndarray) -> None:
        """`lengths` counts the tokens that each live slot holds before the step."""
        self._lengths, self._views = lengths, {}

    def _view(self, reach: Reach, device: torch.device) -> _View:
        prefix, positions = self._prefix_length, self._prefix_length + self._lengths
        first = reach.first(positions)
        earliest, end = int(first.min()), int(positions.max()) + 1
        own, shared = slice(max(earliest - prefix, 0), end - prefix), slice(min(earliest, prefix), prefix)
        seen = torch.arange(earliest, end, device=device)
        lengths, lowest, highest = upload(np.stack([self._lengths, first, positions]), device)
        hidden = (seen < lowest[:, None]) | (seen > highest[:, None])
        return _View(torch.arange(len(positions), device=device), lengths, own, shared, hidden[:, None, None])

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        reach = call.layer.reach
        if (query.device, reach) not in self._views:
            self._views[query.device, reach] = self._view(reach, query.device)
        view = self._views[query.device, reach]
        keys, values = self._stored[call.number]
        keys[view.slots, :, view.lengths] = key.transpose(0, 1).float()
        values[view.slots, :, view.lengths] = value.transpose(0, 1)
        keys, values = keys[: len(view.slots), :, view.own], values[: len(view.slots), :, view.own]

        grouped = (query.float() * call.scale).transpose(0, 1).unflatten(1, (len(key), -1))  # [rows, key heads, group]
        scores = grouped @ keys.transpose(2, 3)
        shared = view.shared.stop - view.shared.start
        if shared:
            # All rows meet the shared prefix in one product, so it is read once a step and not once a row.
            prefix_keys, prefix_values = (tensor[:, view.shared] for tensor in self._prefix[call.number])
            scores = torch.cat([torch.einsum("bhgd,hpd->bhgp", grouped, prefix_keys), scores], 3)
        scores = call.capped(scores).masked_fill_(view.hidden, -torch.inf)
        weights = call.softmax(scores.unsqueeze(3)).squeeze(3).to(values.dtype)
        output = weights[..., shared:] @ values
        if shared:
            output += torch.einsum("bhgp,hpd->bhgd", weights[..., :shared], prefix_values)
        return output.flatten(1, 2)
