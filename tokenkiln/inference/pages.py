"""Keys and values in pages, so that their memory follows the tokens that are really there.

A span is a stretch of one sequence's tokens, and lies in a run of pages. With pages of four tokens:

    page     0          1          2          3          4
             a a a a    a a . .    b b b .    . . . .    c . . .
    span     A                     B                     C

When a span has filled its pages, all spans are copied into a new tensor, each with a few spare places. That also drops
the pages of finished rows, and those that a sliding window has left behind. A run has no gaps, so FlashAttention reads
it without a page table, which torch 2.11 does not take.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tokenkiln.inference.attention import KeysValues
from tokenkiln.inference.devices import upload
from tokenkiln.inference.layers import Reach

_MOST_UNUSED = 0.25  # the share of pages that may belong to finished rows, since attention reads them too


@dataclass(eq=False)
class Span:
    start: int  # the position of its first token in the sequence
    end: int
    first_page: int = 0
    n_pages: int = 0


class Pages:
    """Holds spans for some layers that have one reach. Each live row reads one span or none, and rows may share one."""

    def __init__(self, layers: Sequence[int], reach: Reach, page_size: int, spare: int = 0) -> None:
        self.reach, self.page_size, self._spare = reach, page_size, spare
        self.span_of_row: list[Span | None] = []
        self.n_pages = 0
        self._layers = layers
        self.tensors: dict[int, list[Tensor]] = {}  # a layer's keys and values, as [key heads, pages, page size, size]

    @property
    def spans(self) -> list[Span]:
        return [span for span in dict.fromkeys(self.span_of_row) if span]

    def origin(self, span: Span) -> int:
        """Return the number that turns a position in this span into its place among all the pages' tokens."""
        return span.first_page * self.page_size - span.start

    def add(self, spans: dict[Span, np.ndarray], recorded: KeysValues, positions: np.ndarray) -> None:
        """Store new spans, each from these nodes of `recorded`. `span_of_row` must list them already."""
        self.rearrange(positions)
        kept = {span: nodes[len(nodes) - (span.end - span.start) :] for span, nodes in spans.items()}
        places = [np.arange(span.start, span.end) + self.origin(span) for span in kept]
        where = np.stack([np.concatenate(places), np.concatenate(list(kept.values()))])
        for layer in self._layers:
            if layer not in self.tensors:
                self.tensors[layer] = [
                    new.new_zeros(len(new), self.n_pages, self.page_size, new.shape[2]) for new in recorded[layer]
                ]
            place, node = upload(where, recorded[layer][0].device)
            self.write(layer, place, *(new.index_select(1, node) for new in recorded[layer]))

    def write(self, layer: int, places: Tensor, keys: Tensor, values: Tensor) -> None:
        for stored, new in zip(self.tensors[layer], (keys, values), strict=True):
            stored.flatten(1, 2).index_copy_(1, places, new)

    def needs_rearranging(self) -> bool:
        spans = self.spans
        is_full = any(span.end - span.start > span.n_pages * self.page_size for span in spans)
        return is_full or sum(span.n_pages for span in spans) < (1 - _MOST_UNUSED) * self.n_pages

    def rearrange(self, positions: np.ndarray) -> None:
        """Copy what the rows can still see from these positions into new tensors, in the order of the rows."""
        first_seen: dict[Span, int] = {}
        for span, first in zip(self.span_of_row, self.reach.first(positions).tolist(), strict=True):
            if span:
                first_seen[span] = min(first, first_seen.get(span, span.end))
        sources: list[int] = []
        for span, first in first_seen.items():
            passed = max(0, first - span.start) // self.page_size
            old = range(span.first_page + passed, span.first_page + span.n_pages)
            span.start += passed * self.page_size
            span.first_page = len(sources)
            span.n_pages = math.ceil((span.end - span.start + self._spare) / self.page_size)
            sources += [*old, *[0] * span.n_pages][: span.n_pages]  # a new page starts as any page, and is masked
        self.n_pages = len(sources)
        if not sources:
            self.tensors.clear()
        for pair in self.tensors.values():  # a layer at a time, to hold little twice
            pages = upload(np.array(sources), pair[0].device)
            pair[:] = [_select(tensor, pages) for tensor in pair]


def _select(tensor: Tensor, pages: Tensor) -> Tensor:
    """Copy these pages. The memory is rounded up to one of a few sizes, so that the allocator can reuse it."""
    shape = (len(tensor), len(pages), *tensor.shape[2:])
    size = math.prod(shape)
    step = 2 ** max(0, size.bit_length() - 5)
    memory = tensor.new_empty(math.ceil(size / step) * step)
    return torch.index_select(tensor, 1, pages, out=memory[:size].view(shape))
