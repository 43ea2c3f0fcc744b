"""packed/: the training and validation streams, and the index that says where each example lies."""

import msgspec
import numpy as np

from tokenkiln.artifacts.folder import Artifact
from tokenkiln.artifacts.manifest import Manifest

SPLITS = ("train", "val")
# `source` counts through the manifest's `sources`; `example` through formatted/S; `start` through the split's tokens.
INDEX = np.dtype([("source", "<i8"), ("example", "<i8"), ("start", "<i8"), ("length", "<i8")])


class Amount(msgspec.Struct):
    examples: int
    tokens: int


class PackedSplit(Amount):
    targets: int
    rows: int
    fill: float  # the share of its tokens that are not padding


class PackedSource(msgspec.Struct):
    name: str
    tokens_hash: str
    dropped: dict[str, int]  # reason → count
    truncated: int
    train: Amount
    val: Amount


class PackedManifest(Manifest, kw_only=True):
    dtype: str
    strategy: str
    seq_len: int
    pad_id: int
    vocab_size: int
    tokenizer: str  # its fingerprint
    splits: dict[str, PackedSplit]
    sources: list[PackedSource]


class Removal(msgspec.Struct):
    """A line of removed.jsonl."""

    source: str
    example: int
    row: int
    reason: str
    detail: str


class Packed(Artifact[PackedManifest]):
    manifest_type = PackedManifest

    def removals(self) -> list[Removal]:
        return list(self.lines("removed.jsonl", Removal))

    def tokens(self, split: str) -> np.ndarray:
        return self._split(f"{split}.bin", np.dtype(self.manifest.dtype).newbyteorder("<"))

    def mask(self, split: str) -> np.ndarray:
        return self._split(f"{split}_mask.bin", np.dtype("u1"))

    def index(self, split: str) -> np.ndarray:
        return self._split(f"{split}_index.bin", INDEX)

    def _split(self, name: str, dtype: np.dtype) -> np.ndarray:
        return self.array(name, dtype) if name in self.manifest.files else np.empty(0, dtype)
