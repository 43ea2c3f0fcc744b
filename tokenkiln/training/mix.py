"""A mix that is not the pack's: packed sequences that are only an index, and are read from the sources' own files."""

from collections.abc import Mapping, Sequence

import numpy as np

from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.preparation.config import PackConfig
from tokenkiln.preparation.corpus import Corpus
from tokenkiln.preparation.pack import count_of, describe_pack
from tokenkiln.preparation.packing import index_of, lay_out, totals_of
from tokenkiln.preparation.records import PACK_INDEX, SPLITS, Examples, PackedManifest, PackedSource


class _Stream:
    """The tokens or the mask of one split, as `pack` would have written them."""

    def __init__(self, mix: "Mix", split: str, name: str, dtype: np.dtype, padding: int) -> None:
        self._mix, self._index, self._name, self._dtype, self._padding = mix, mix.index(split), name, dtype, padding
        self._starts = np.ascontiguousarray(self._index["start"])
        self._length = mix.manifest.splits[split].rows * mix.manifest.seq_len
        if mix.manifest.strategy == "concat":
            self._length = mix.manifest.splits[split].tokens

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, part: slice, /) -> np.ndarray:
        first, end, _ = part.indices(len(self))
        values = np.full(end - first, self._padding, self._dtype)
        held = slice(max(self._starts.searchsorted(first, "right") - 1, 0), self._starts.searchsorted(end))
        for source, example, start, length in self._index[held].tolist():
            own, skipped = getattr(self._mix.sources[source][example], self._name)[:length], max(first - start, 0)
            kept = own[skipped : end - start]
            values[start + skipped - first :][: len(kept)] = kept
        return values


class Mix:
    """The `PackedData` with this manifest and an index for each split. `sources` are in the manifest's order."""

    def __init__(
        self, manifest: PackedManifest, indexes: Mapping[str, np.ndarray], sources: Sequence[Examples]
    ) -> None:
        self.manifest, self.sources, self._indexes = manifest, sources, indexes
        dtype = np.dtype(manifest.dtype)
        self._tokens = {split: _Stream(self, split, "tokens", dtype, manifest.pad_id) for split in SPLITS}
        self._masks = {split: _Stream(self, split, "mask", np.dtype("u1"), 0) for split in SPLITS}

    @classmethod
    def of(
        cls, corpus: Corpus, chosen: Mapping[str, np.ndarray], names: list[str], pack: PackConfig, tokenizer: Tokenizer
    ) -> "Mix":
        """Lay out each split's `chosen` examples of a corpus, which all belong to the sources with these names."""
        numbers = [corpus.names.index(name) for name in names]
        indexes, splits, sources = {}, {}, [corpus.examples[number] for number in numbers]
        for split in SPLITS:
            indexes[split], targets, total = np.empty(0, PACK_INDEX), 0, 0
            if len(chosen[split]):
                picked, starts, total = lay_out(corpus, chosen[split], pack)
                indexes[split] = index = index_of(corpus, picked, starts)
                index["source"] = np.searchsorted(numbers, index["source"])
                targets = sum(int(sources[s][e].mask[:length].sum()) for s, e, _, length in index.tolist())
            splits[split] = totals_of(indexes[split]["length"], targets, total, pack)
        listed = [
            PackedSource(
                name,
                examples.tokens_hash,
                {},
                0,
                count_of(corpus, chosen["train"], number),
                count_of(corpus, chosen["val"], number),
            )
            for name, examples, number in zip(names, sources, numbers, strict=True)
        ]
        manifest = describe_pack(pack, tokenizer, splits, listed)
        return cls(manifest, indexes, sources)

    def tokens(self, split: str) -> _Stream:
        """Return a split's tokens, padding included."""
        return self._tokens[split]

    def mask(self, split: str) -> _Stream:
        """Return 1 for each of a split's tokens that is a target, and 0 for the others."""
        return self._masks[split]

    def index(self, split: str) -> np.ndarray:
        """Return the source, index, start and length of each example in a split, in the stream's order."""
        return self._indexes[split]
