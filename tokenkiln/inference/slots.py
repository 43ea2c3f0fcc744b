"""The keys and values of rows being generated, in three parts. Each part is stored once, and read once a step.

the prefix, of all rows    a prompt, of its samples    a slot, for a row's own tokens
"Answer briefly. "         "What is 2 + 3?"            " It is"
                                                       " 5"
                           "Name a metal."             " Tin"
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tokenkiln.inference.attention import Attention, Call, KeysValues
from tokenkiln.inference.devices import upload
from tokenkiln.inference.layers import Layer, Reach


def bytes_per_token(layers: Sequence[Layer], dtype: torch.dtype) -> int:
    return sum(layer.key_heads * (4 * layer.key_size + dtype.itemsize * layer.value_size) for layer in layers)


class _View(NamedTuple):
    """What the layers of one reach need in one step."""

    slots: Tensor
    lengths: Tensor
    places: Tensor  # of each row's prompt
    turns: Tensor  # each row's number among the samples of its prompt
    most_samples: int
    parts: tuple[slice, slice, slice]  # what any row sees of the prefix, the prompts and the slots
    hidden: Tensor  # over all three, for each row


def _empty(like: KeysValues, count: int, length: int) -> KeysValues:
    """For each layer, two tensors of [count, key heads, length, head size]."""
    return [
        (
            key.new_zeros(count, len(key), length, key.shape[2], dtype=torch.float32),
            value.new_zeros(count, len(value), length, value.shape[2]),
        )
        for key, value in like
    ]


def _move(stored: KeysValues, source: int, target: int, length: int) -> None:
    for pair in stored if source != target else ():
        for tensor in pair:
            tensor[target, :, :length] = tensor[source, :, :length]


class Slots(Attention):
    """Live rows and their prompts always fill the first places, so that a step works on dense blocks.

    Keys are held in float32, because scores must be: they reach the hundreds, where bfloat16 counts in whole numbers.
    """

    def __init__(self, prefix: KeysValues | None, count: int, prompt_length: int, slot_length: int) -> None:
        self._prefix = [(key.float(), value) for key, value in prefix or ()]
        self._prefix_length = prefix[0][0].shape[1] if prefix else 0
        self._count, self._prompt_length, self._slot_length = count, prompt_length, slot_length
        self._prompts: KeysValues = []
        self._own: KeysValues = []
        self._prompt_lengths: list[int] = []
        self._places: list[int] = []  # of each live row's prompt
        self._lengths = self._starts = np.empty(0, np.int64)
        self._views: dict[tuple[torch.device, Reach], _View] = {}

    def admit(self, recorded: KeysValues, paths: list[np.ndarray]) -> None:
        """Adds a row for each path. Those that end at the same node are samples of one prompt."""
        if not self._own:
            self._prompts = _empty(recorded, 0, self._prompt_length)
            self._own = _empty(recorded, self._count, self._slot_length)
        distinct = {int(path[-1]): path for path in paths}
        place_of = {node: place for place, node in enumerate(distinct, len(self._prompt_lengths))}
        lengths = [len(path) for path in distinct.values()]
        self._places += [place_of[int(path[-1])] for path in paths]
        self._prompt_lengths += lengths
        self._make_room(len(self._prompt_lengths))
        places, positions = np.repeat(list(place_of.values()), lengths), np.concatenate([*map(np.arange, lengths)])
        where = np.stack([places, positions, np.concatenate(list(distinct.values()))])
        for stored, new in zip(self._prompts, recorded, strict=True):
            place, position, node = upload(where, new[0].device)
            for target, source in zip(stored, new, strict=True):
                target[place, :, position] = source.transpose(0, 1)[node].to(target.dtype)

    def _make_room(self, prompts: int) -> None:
        held = len(self._prompts[0][0])
        if prompts > held:
            more = (0, 0) * 3 + (0, min(max(prompts, 2 * held), self._count) - held)
            for number, (keys, values) in enumerate(self._prompts):  # a layer at a time, to hold little twice
                self._prompts[number] = pad(keys, more), pad(values, more)

    def retire(self, slot: int, last_length: int) -> None:
        """The last row, which holds this many tokens of its own, takes the slot."""
        place, self._places[slot] = self._places[slot], self._places[-1]
        self._places.pop()
        _move(self._own, len(self._places), slot, last_length)
        if place not in self._places:
            last = len(self._prompt_lengths) - 1
            _move(self._prompts, last, place, self._prompt_lengths[last])
            self._prompt_lengths[place] = self._prompt_lengths[last]
            self._prompt_lengths.pop()
            self._places = [place if each == last else each for each in self._places]

    def begin_step(self, lengths: np.ndarray) -> np.ndarray:
        """`lengths` counts the tokens in each live slot before the step. Returns each row's position."""
        self._lengths, self._views = lengths, {}
        self._starts = self._prefix_length + np.array(self._prompt_lengths)[self._places]  # of the rows' own tokens
        return self._starts + lengths

    def _view(self, reach: Reach, device: torch.device) -> _View:
        prefix, starts, positions = self._prefix_length, self._starts, self._starts + self._lengths
        first, samples, turns = reach.first(positions), Counter[int](), []
        for place in self._places:
            turns.append(samples[place])
            samples[place] += 1
        zeros, parts, hidden = np.zeros_like(starts), [], []
        for start, end in ((zeros, zeros + prefix), (zeros + prefix, starts), (starts, positions + 1)):
            low, high = np.maximum(first - start, 0), end - start
            parts.append(slice(int(min(low.min(), high.max())), int(high.max())))
            seen = torch.arange(parts[-1].start, parts[-1].stop, device=device)
            lowest, limit = upload(np.stack([low, high]), device)
            hidden.append((seen < lowest[:, None]) | (seen >= limit[:, None]))
        slots, lengths, places, turn = upload(
            np.stack([np.arange(len(starts)), self._lengths, self._places, turns]), device
        )
        mask = torch.cat(hidden, 1)[:, None, None]
        return _View(slots, lengths, places, turn, max(samples.values()), (parts[0], parts[1], parts[2]), mask)

    def _with_prompts(self, view: _View, rows: Tensor, matrices: Tensor) -> Tensor:
        """Each row of [rows, key heads, group, size] times its prompt's matrix, in one product for each prompt."""
        together = rows.new_zeros(len(matrices), rows.shape[1], view.most_samples, *rows.shape[2:])
        together[view.places, :, view.turns] = rows
        products = together.flatten(2, 3) @ matrices
        return products.unflatten(2, together.shape[2:4])[view.places, :, view.turns]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        reach = call.layer.reach
        if (query.device, reach) not in self._views:
            self._views[query.device, reach] = self._view(reach, query.device)
        view = self._views[query.device, reach]
        in_prefix, in_prompts, in_slots = view.parts
        keys, values = self._own[call.number]
        keys[view.slots, :, view.lengths] = key.transpose(0, 1).float()
        values[view.slots, :, view.lengths] = value.transpose(0, 1)
        keys, values = keys[: len(view.slots), :, in_slots], values[: len(view.slots), :, in_slots]
        prompt_keys, prompt_values = (
            each[: len(self._prompt_lengths), :, in_prompts] for each in self._prompts[call.number]
        )

        grouped = (query.float() * call.scale).transpose(0, 1).unflatten(1, (len(key), -1))  # [rows, key heads, group]
        scores = [self._with_prompts(view, grouped, prompt_keys.transpose(2, 3)), grouped @ keys.transpose(2, 3)]
        if self._prefix:
            prefix_keys, prefix_values = (each[:, in_prefix] for each in self._prefix[call.number])
            scores.insert(0, torch.einsum("bhgd,hpd->bhgp", grouped, prefix_keys))
        joined = call.capped(torch.cat(scores, 3)).masked_fill_(view.hidden, -torch.inf)
        weights = call.softmax(joined.unsqueeze(3)).squeeze(3).to(values.dtype)
        on_prefix, on_prompts, on_own = weights.split([part.stop - part.start for part in view.parts], 3)
        output = on_own @ values + self._with_prompts(view, on_prompts, prompt_values)
        if self._prefix:
            output += torch.einsum("bhgp,hpd->bhgd", on_prefix, prefix_values)
        return output.flatten(1, 2)
