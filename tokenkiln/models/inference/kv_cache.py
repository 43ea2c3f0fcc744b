"""The key-value cache for generation. It has three parts, each stored once and read once a step.

    the prefix of all prompts    a prompt with several samples    one sequence's own tokens
    "Answer briefly. "           "What is 2 + 3?"                 " It is"
                                                                  " 5"
                                                                  "Name a metal. Tin"

Each part is held in pages, in the model's dtype, and grows with the tokens that are written.
"""

from collections.abc import Sequence
from itertools import compress, groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenkiln.models.inference import flash
from tokenkiln.models.inference.attention import Attention, Call, KeysValues
from tokenkiln.models.inference.devices import upload
from tokenkiln.models.inference.layers import Layer, Reach, Unsupported
from tokenkiln.models.inference.pages import InOneCall, PageByPage, Pages, Span, visible_places

_PAGE_SIZE = 32
_SPARE = 16  # places after a sequence's last token, so that the pages are copied at most once in so many steps
UNUSED_TOKENS = _PAGE_SIZE + _SPARE  # the most that a sequence takes beyond its tokens


class _Parts(NamedTuple):
    prefix: Pages
    prompts: Pages
    own: Pages


class _Step(NamedTuple):
    """What the layers of one kind need in one step."""

    new_pages: Tensor  # where each new token goes among the sequences' own pages
    new_offsets: Tensor
    readers: list[tuple[Pages, PageByPage | InOneCall]]


def numbers_per_token(layers: Sequence[Layer]) -> int:
    """Return how many numbers these layers cache for one token."""
    return sum(layer.key_heads * (layer.key_size + layer.value_size) for layer in layers)


class KVCache(Attention):
    """The keys and values of all live sequences. It is also the attention for a step of one new token each."""

    def __init__(self, layers: Sequence[Layer], prefix: KeysValues | None = None, use_flash: bool = False) -> None:
        self._layers, self._use_flash = layers, use_flash
        self._prefix_length = prefix[0][0].shape[1] if prefix else 0
        self._positions = np.empty(0, np.int64)  # the position of each sequence's next token
        self._parts: dict[Reach, _Parts] = {}
        self._prefix_spans: dict[Reach, Span] = {}
        self._steps: dict[tuple[torch.device, Layer], _Step] = {}
        for reach in dict.fromkeys(layer.reach for layer in layers):
            numbers = [number for number, layer in enumerate(layers) if layer.reach == reach]
            span = Span(int(reach.first(np.array(self._prefix_length))), self._prefix_length)
            shared = Pages(numbers, reach, span.end - span.start, use_flash)
            if prefix and shared.page_size:
                self._prefix_spans[reach], shared.span_of = span, [span]
                shared.add({span: np.arange(span.end)}, prefix, np.array([span.end]))
                shared.span_of = []
            own = Pages(numbers, reach, _PAGE_SIZE, use_flash, _SPARE)
            self._parts[reach] = _Parts(shared, Pages(numbers, reach, _PAGE_SIZE, use_flash), own)

    def tokens(self) -> float:
        """Return how many tokens are held beside the prefix. One that only some layers hold counts as their share."""
        numbers = 0
        for reach, parts in self._parts.items():
            held = sum(span.end - span.start for span in (*parts.prompts.spans, *parts.own.spans))
            numbers += held * numbers_per_token([layer for layer in self._layers if layer.reach == reach])
        return numbers / numbers_per_token(self._layers)

    def admit(self, recorded: KeysValues, paths: list[np.ndarray]) -> None:
        """Add a sequence for each path of nodes. Neighbours that end at the same node are samples of one prompt."""
        start = self._prefix_length
        self._positions = np.append(self._positions, [start + len(path) for path in paths])
        for reach, parts in self._parts.items():
            prompts: dict[Span, np.ndarray] = {}
            own: dict[Span, np.ndarray] = {}
            for _, group in groupby(paths, key=lambda path: path[-1]):
                path, *others = group
                end = start + len(path)
                prompt = Span(start, end) if others else None
                if prompt:
                    prompts[prompt] = path
                for _ in range(1 + len(others)):
                    span = Span(end if prompt else start, end)
                    own[span] = path
                    for pages, its_span in zip(parts, (self._prefix_spans.get(reach), prompt, span), strict=True):
                        pages.span_of.append(its_span)
            if prompts:
                parts.prompts.add(prompts, recorded, self._positions)
            parts.own.add(own, recorded, self._positions)

    def keep(self, is_kept: Sequence[bool]) -> None:
        """Drop the sequences that are not kept. The others stay in order."""
        self._positions = self._positions[np.array(is_kept, bool)]
        for parts in self._parts.values():
            for pages in parts:
                pages.span_of = list(compress(pages.span_of, is_kept))

    def begin_step(self) -> np.ndarray:
        """Make room for one more token in each sequence, and return those tokens' positions."""
        positions, self._positions, self._steps = self._positions, self._positions + 1, {}
        for parts in self._parts.values():
            for span in parts.own.spans:
                span.end += 1
            for pages in (parts.prompts, parts.own):
                if pages.needs_rearranging():
                    pages.rearrange(positions)
        return positions

    def _plan_step(self, layer: Layer, device: torch.device) -> _Step:
        parts = self._parts[layer.reach]
        readers: list[tuple[Pages, PageByPage | InOneCall]] = []
        for pages in parts:
            visible = visible_places(pages, self._positions - 1)
            if not visible.any():
                continue
            if self._use_flash and flash.reads_in_place(layer) and InOneCall.fits(visible):
                readers.append((pages, InOneCall(visible, layer.heads // layer.key_heads, device)))
            else:
                readers.append((pages, PageByPage(pages, visible, device)))
        new_places = [parts.own.origin(span) + span.end - 1 for span in parts.own.spans]
        new_pages, new_offsets = upload(np.stack(np.divmod(new_places, parts.own.page_size)), device)
        return _Step(new_pages, new_offsets, readers)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, call: Call) -> Tensor:
        """Store each sequence's new key and value, attend to each part of the cache, and join the results."""
        kind = (query.device, call.layer)
        if kind not in self._steps:
            self._steps[kind] = self._plan_step(call.layer, query.device)
        step = self._steps[kind]
        self._parts[call.layer.reach].own.write(call.number, step.new_pages, step.new_offsets, key, value)
        grouped = query.transpose(0, 1).unflatten(1, (len(key), -1))
        results = []
        for pages, read in step.readers:
            keys, values = pages.tensors[call.number]
            results.append(read(grouped, keys, values, call))
        return _joined(results, call.sinks).to(value.dtype).flatten(1, 2)


def _joined(results: list[tuple[Tensor, Tensor]], sinks: Tensor | None) -> Tensor:
    """Join the outputs for a sequence's parts, each weighted by its share of the whole softmax."""
    output, logsumexp = results[0]
    for other, other_logsumexp in results[1:]:
        output = torch.lerp(output.float(), other.float(), (other_logsumexp - logsumexp).sigmoid_()[..., None])
        logsumexp = torch.logaddexp(logsumexp, other_logsumexp)
    if sinks is None:
        return output
    return output * (logsumexp - sinks.float().view(logsumexp.shape[1:])).sigmoid_()[..., None]


def require_flash_agreement(layers: Sequence[Layer], device: torch.device, dtype: torch.dtype) -> None:
    """Raise Unsupported unless FlashAttention agrees with torch on a step with every mix of the three parts."""
    random = torch.Generator().manual_seed(0)
    paths = [np.arange(7), np.arange(7, 50), np.arange(7, 50), np.arange(50, 55)]
    for layer in dict.fromkeys(filter(flash.reads_in_place, layers)):
        prefix, prompts, new = (flash.random_inputs(layer, n, random, device, dtype) for n in (9, 55, len(paths)))
        outputs = []
        for use_flash in (False, True):
            cache = KVCache([layer], [prefix[1:]], use_flash)
            cache.admit([prompts[1:]], paths)
            cache.begin_step()
            outputs.append(cache(*new, Call(0, layer, layer.key_size**-0.5)).float())
        if not (error := float((outputs[0] - outputs[1]).abs().max())) < flash.MOST_ERROR:
            raise Unsupported(f"its output in generation is off by {error:.2g}")
