"""Store keys and values in pages, so that their memory follows the tokens that are really there, and attend to them.

A span is a stretch of one sequence's tokens, and lies in a run of pages. With pages of four tokens:

    page     0          1          2          3          4
             a a a a    a a . .    b b b .    . . . .    c . . .
    span     A                     B                     C

When a span has filled its pages, all spans are copied into a new tensor, each with a few spare places. That also drops
the pages of finished sequences, and those that a sliding window has left behind. A run has no gaps, so FlashAttention
reads it without a page table, which torch 2.11 does not take.

`PageByPage` and `InOneCall` attend from one new token of each sequence to that sequence's span. Both take queries of
[sequences, key heads, heads for each, size]. Both return the output and the log-sum-exp of the scores, with which the
outputs for several spans of a sequence are joined.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from tokenkiln.models.inference import flash
from tokenkiln.models.inference.attention import Call, KeysValues
from tokenkiln.models.inference.devices import upload
from tokenkiln.models.inference.layers import Reach

_MOST_UNUSED = 0.25  # the share of pages that may belong to finished sequences, since attention reads them too

_NO_SCORE = -1e30  # the score for a sequence that attends to nothing here. With -inf, its output would be NaN


@dataclass(eq=False)
class Span:
    """A stretch of one sequence's positions, and the pages that hold it."""

    start: int  # the position of its first token in the sequence
    end: int
    first_page: int = 0
    n_pages: int = 0


class Pages:
    """The spans of all layers with one reach. `span_of` has each live sequence's span or None, and may repeat one.

    Unless the pages are for FlashAttention, each page of keys lies transposed in memory. Its shape is the same, and
    a CPU multiplies by it up to three times as fast.
    """

    def __init__(self, layers: Sequence[int], reach: Reach, page_size: int, for_flash: bool, spare: int = 0) -> None:
        self.reach, self.page_size, self._for_flash, self._spare = reach, page_size, for_flash, spare
        self.span_of: list[Span | None] = []
        self.n_pages = 0
        self._layers = layers
        self.tensors: dict[int, list[Tensor]] = {}  # a layer's keys and values, as [key heads, pages, page size, size]

    @property
    def spans(self) -> list[Span]:
        """Return each span that some live sequence reads, once."""
        return [span for span in dict.fromkeys(self.span_of) if span]

    def origin(self, span: Span) -> int:
        """Return the number that turns a position in this span into its place among all the pages' tokens."""
        return span.first_page * self.page_size - span.start

    def add(self, spans: dict[Span, np.ndarray], recorded: KeysValues, positions: np.ndarray) -> None:
        """Store new spans, each from these nodes of `recorded`. `span_of` must list them already."""
        self.rearrange(positions)
        kept = {span: nodes[len(nodes) - (span.end - span.start) :] for span, nodes in spans.items()}
        places = [np.arange(span.start, span.end) + self.origin(span) for span in kept]
        where = np.stack([*np.divmod(np.concatenate(places), self.page_size), np.concatenate(list(kept.values()))])
        for layer in self._layers:
            if layer not in self.tensors:
                self.tensors[layer] = self._empty(*recorded[layer])
            page, offset, node = upload(where, recorded[layer][0].device)
            self.write(layer, page, offset, *(new.index_select(1, node) for new in recorded[layer]))

    def _empty(self, *like: Tensor) -> list[Tensor]:
        keys, values = (new.new_zeros(len(new), self.n_pages, self.page_size, new.shape[2]) for new in like)
        return [keys if self._for_flash else keys.mT.contiguous().mT, values]

    def write(self, layer: int, pages: Tensor, offsets: Tensor, keys: Tensor, values: Tensor) -> None:
        """Store one layer's keys and values, each token in its page and at its offset there."""
        for stored, new in zip(self.tensors[layer], (keys, values), strict=True):
            stored[:, pages, offsets] = new

    def needs_rearranging(self) -> bool:
        """Say whether a span has outgrown its pages, or too many pages belong to finished sequences."""
        spans = self.spans
        is_full = any(span.end - span.start > span.n_pages * self.page_size for span in spans)
        return is_full or sum(span.n_pages for span in spans) < (1 - _MOST_UNUSED) * self.n_pages

    def rearrange(self, positions: np.ndarray) -> None:
        """Copy what the sequences can still see from these positions into new tensors, in their order."""
        first_seen: dict[Span, int] = {}
        for span, first in zip(self.span_of, self.reach.first(positions).tolist(), strict=True):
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
    if tensor.stride(3) != 1:  # transposed pages stay so
        return _select(tensor.mT, pages).mT
    shape = (len(tensor), len(pages), *tensor.shape[2:])
    size = math.prod(shape)
    step = 2 ** max(0, size.bit_length() - 5)
    memory = tensor.new_empty(math.ceil(size / step) * step)
    return torch.index_select(tensor, 1, pages, out=memory[:size].view(shape))


def visible_places(pages: Pages, positions: np.ndarray) -> np.ndarray:
    """Return where the tokens that each sequence sees start and end in the pages, or 0 and 0 if it sees none."""
    ranges = []
    for span, first in zip(pages.span_of, pages.reach.first(positions).tolist(), strict=True):
        if span and first < span.end:
            ranges.append((pages.origin(span) + max(first, span.start), pages.origin(span) + span.end))
        else:
            ranges.append((0, 0))
    return np.array(ranges)


class PageByPage:
    """Attention that multiplies each page by its readers' queries, and then sums over each sequence's pages."""

    def __init__(self, pages: Pages, visible: np.ndarray, device: torch.device) -> None:
        readers: dict[Span, list[int]] = {}
        for seq, span in enumerate(pages.span_of):
            if span:
                readers.setdefault(span, []).append(seq)
        table = np.full((pages.n_pages, max(map(len, readers.values()))), -1)
        for span, seqs in readers.items():
            table[span.first_page : span.first_page + span.n_pages, : len(seqs)] = seqs
        # An empty cell of the table computes for sequence 0, with all of its page hidden.
        start, end = upload(np.where(table >= 0, visible.T[:, table], 0)[..., None, None], device)
        places = torch.arange(pages.n_pages * pages.page_size, device=device).view(pages.n_pages, 1, 1, -1)
        self._mask = torch.where((start <= places) & (places < end), 0.0, -torch.inf)  # [pages, readers, 1, page size]
        self._rows = upload(table.clip(0).ravel(), device)

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        """Return each sequence's attention output over these pages, and the log-sum-exp of its scores."""
        query, seqs = query.transpose(0, 1).float() * call.scale, self._rows
        key_heads, n_seqs, group, size = query.shape
        n_pages, n_readers, _, page_size = self._mask.shape
        by_page = query.index_select(1, seqs).view(key_heads, n_pages, -1, size)
        # Scores are float32, since they reach the hundreds, where bfloat16 counts in whole numbers.
        scores = call.capped(by_page @ keys.float().mT).view(key_heads, n_pages, n_readers, group, page_size)
        scores = scores.add_(self._mask).flatten(1, 2)
        page_best = scores.amax(3)
        best = page_best.new_full((key_heads, n_seqs, group), _NO_SCORE)
        best.scatter_reduce_(1, seqs[:, None].expand_as(page_best), page_best, "amax")
        weights = scores.sub_(best.index_select(1, seqs)[..., None]).exp_()
        total = torch.full_like(best, 1e-30).index_add_(1, seqs, weights.sum(3))
        page_output = weights.to(values.dtype).view(key_heads, n_pages, -1, page_size) @ values
        output = best.new_zeros(key_heads, n_seqs, group, values.shape[3])
        output.index_add_(1, seqs, page_output.float().view(key_heads, len(seqs), group, -1))
        return output.div_(total[..., None]).transpose(0, 1), total.log_().add_(best).transpose(0, 1)


class InOneCall:
    """Attention by FlashAttention, to which each span is a sequence, and each gap a sequence without queries."""

    def __init__(self, visible: np.ndarray, group: int, device: torch.device) -> None:
        """Lay out one step. `group` is the number of heads for each key head, each of which counts as a query."""
        queries, keys = [0], [0]
        for (start, end), seqs in groupby(visible.tolist()):
            queries += [queries[-1], queries[-1] + group * len(list(seqs))]
            keys += [start, end] if end else [keys[-1], keys[-1]]
        offsets = upload(np.array([queries, keys], np.int32), device).unbind()
        self._layout = flash.Layout(offsets[0], offsets[1], int(np.diff(queries).max()), int(np.diff(keys).max()))
        sees_nothing = visible[:, 1] == 0
        self._sees_nothing = upload(sees_nothing[:, None, None], device) if sees_nothing.any() else None

    @staticmethod
    def fits(visible: np.ndarray) -> bool:
        """Say whether sequences that share a span see the same part of it. With a window, they may not."""
        ranges = [pair for pair, _ in groupby(visible.tolist()) if pair[1]]
        return bool((np.diff(np.ravel(ranges)) >= 0).all())

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, call: Call) -> tuple[Tensor, Tensor]:
        """Return each sequence's attention output over these pages, and the log-sum-exp of its scores."""
        n_seqs, key_heads, group, _ = query.shape
        keys, values = (tensor.flatten(1, 2).transpose(0, 1) for tensor in (keys, values))
        output, logsumexp = flash.kernel(query.transpose(1, 2).flatten(0, 1), keys, values, self._layout, call.scale)
        logsumexp = logsumexp.view(key_heads, n_seqs, group).transpose(0, 1)
        if self._sees_nothing is not None:  # the kernel gives such a sequence +inf
            logsumexp = logsumexp.masked_fill(self._sees_nothing, _NO_SCORE)
        return output.view(n_seqs, group, key_heads, -1).transpose(1, 2), logsumexp
