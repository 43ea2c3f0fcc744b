"""Read data/logits/T/S: teacher T's top-k distributions for source S, in memory-mapped safetensors shards."""

import json
import uuid
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open

from tokenkiln.core.artifact import Artifact, Manifest, mapped
from tokenkiln.core.errors import KilnError
from tokenkiln.core.ownership import MANIFEST
from tokenkiln.distill.shard_parts import ShardFacts
from tokenkiln.distill.view import TeacherView
from tokenkiln.models.engine import Probe

OWN, VIEW = "own", "view"  # the folders beside shards that were projected

_DTYPES = {"U8": "u1", "U16": "<u2", "U32": "<u4", "I64": "<i8", "F16": "<f2", "BF16": "<u2", "F32": "<f4"}
_OPEN_SHARDS = 4096  # in the whole process, which Linux allows 65,530 memory maps


class ShardEntry(msgspec.Struct):
    """A shard as the manifest lists it, with the number type that the teacher computed in."""

    file: str
    examples: int
    dtype: str


class TeacherManifest(Manifest, kw_only=True):
    """The manifest of data/logits/T/S. Its defaults stand for fields that a stored manifest may lack."""

    tokens_hash: str = ""
    engine: str = "transformers"
    top_k: int = 0
    asked_top_k: int | msgspec.UnsetType = msgspec.UNSET  # if that was more than the vocabulary has
    min_prob: float = 0.0
    temperature: float = 1.0
    positions: str = "targets"
    store_dtype: str = "float16"
    route: str | None = None
    probe: Probe | msgspec.UnsetType = msgspec.UNSET  # only from a server
    libraries: dict[str, str] = {}
    examples: int
    targets: int = 0
    # Only if the shards were made from the teacher's own, in own/: a reason → the targets that have no distribution.
    without_row: dict[str, int] | msgspec.UnsetType = msgspec.UNSET
    loss: float = 0.0  # like the next two, the mean over the targets that have a distribution
    mass: float = 0.0
    mass_by_k: dict[str, float] = {}
    shard_bytes_per_target: float = 0.0
    shards: list[ShardEntry]
    salt: str = ""  # a hash of the teacher and its settings, which every shard's name is made with
    same_under: str | msgspec.UnsetType = msgspec.UNSET  # see `Viewing`

    @property
    def taught_targets(self) -> int:
        """Return the number of targets that have a distribution."""
        return self.targets - sum((self.without_row or {}).values())


class LeftOutManifest(Manifest, kw_only=True):
    """The manifest for a source that the teacher does not cover."""

    examples: int = 0
    shards: list[ShardEntry] = []


class Shard:
    """One shard's header and arrays, which docs/artifacts.md lists."""

    def __init__(self, path: Path) -> None:
        raw = mapped(path)
        start = 8 + int(raw[:8].view("<u8")[0])
        header = json.loads(raw[8:start].tobytes())
        self.facts = msgspec.json.decode(header.pop("__metadata__")["tokenkiln"], type=ShardFacts)
        self._bfloat16 = header["logprobs"]["dtype"] == "BF16"
        self.arrays = {
            name: raw[start:][slice(*spec["data_offsets"])].view(_DTYPES[spec["dtype"]])
            for name, spec in header.items()
        }

    def logprobs(self, start: int = 0, end: int | None = None) -> np.ndarray:
        """Return a range of the stored log-probabilities as float32."""
        stored = self.arrays["logprobs"][start:end]
        return (stored.astype(np.uint32) << 16).view(np.float32) if self._bfloat16 else stored.astype(np.float32)


@dataclass(frozen=True)
class TeacherDistributions:
    """One example's top-k distributions. Number j is over its j-th target, given the text before that.

    A target that the teacher has nothing sound to say about has a count of 0, and NaN as `actual`.
    """

    flat_ids: np.ndarray
    flat_logprobs: np.ndarray
    counts: np.ndarray
    logsumexp: np.ndarray | None  # raw logit = temperature * (log-probability + logsumexp). None from a server
    loss: float  # the teacher's mean loss on this example's targets
    actual: np.ndarray | None = None  # each real token's log-probability at temperature 1. Older shards have none

    def __len__(self) -> int:
        return len(self.counts)

    @property
    def ids(self) -> np.ndarray | list[np.ndarray]:
        """Return each distribution's ids, most likely first: a matrix, or a list if some are shorter than others."""
        return self._split(self.flat_ids)

    @property
    def logprobs(self) -> np.ndarray | list[np.ndarray]:
        """Return the log-probabilities of `ids`, in the same shape."""
        return self._split(self.flat_logprobs)

    @property
    def tail(self) -> np.ndarray:
        """Return the probability that each distribution leaves out."""
        numbers = np.repeat(np.arange(len(self)), self.counts)
        return np.maximum(0, 1 - np.bincount(numbers, np.exp(self.flat_logprobs), len(self))).astype(np.float32)

    def _split(self, flat: np.ndarray) -> np.ndarray | list[np.ndarray]:
        if (self.counts == self.counts[0]).all():
            return flat.reshape(len(self), self.counts[0])
        return np.split(flat, np.cumsum(self.counts[:-1]))

    def dense(self, width: int) -> tuple[np.ndarray, np.ndarray]:
        """Return ids and log-probabilities as matrices of `width` columns, filled up with id 0 and -inf."""
        if len(self.flat_ids) == len(self) * width:
            return self.flat_ids.reshape(-1, width), self.flat_logprobs.reshape(-1, width)
        filled = np.arange(width) < self.counts[:, None]
        ids, logprobs = np.zeros(filled.shape, self.flat_ids.dtype), np.full(filled.shape, -np.inf, np.float32)
        ids[filled], logprobs[filled] = self.flat_ids, self.flat_logprobs
        return ids, logprobs


@lru_cache(maxsize=_OPEN_SHARDS)
def _open_shard(reader: uuid.UUID, folder: Path, name: str) -> Shard:
    """Map a shard once for each reader, since a later reader may find another file in the same place."""
    return Shard(folder / name)


class TeacherLogits(Artifact[TeacherManifest]):
    """The reader of data/logits/T/S: a sequence with the distributions of each of the source's first examples."""

    manifest_type = TeacherManifest

    def __init__(self, path: Path, verify: bool = True) -> None:
        super().__init__(path, verify)
        self._identity = uuid.uuid4()
        self._firsts = list(accumulate((shard.examples for shard in self.manifest.shards), initial=0))
        # One for each shard, set once its checksum has been checked. A dataset shares them with its workers.
        self.checked: Any = np.zeros(len(self.manifest.shards), bool)

    def __len__(self) -> int:
        return self._firsts[-1]

    def __iter__(self) -> Iterator[TeacherDistributions]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> TeacherDistributions:
        number, local = self.place_of(index)
        shard = self.shard(number)
        own = slice(*shard.arrays["row_offsets"][local : local + 2])
        start, end = shard.arrays["entry_offsets"][local : local + 2]
        return TeacherDistributions(
            shard.arrays["ids"][start:end],
            shard.logprobs(start, end),
            shard.arrays["counts"][own].astype(np.int64),
            shard.arrays["logsumexp"][own] if "logsumexp" in shard.arrays else None,
            float(shard.arrays["losses"][local]),
            shard.arrays["actual"][own] if "actual" in shard.arrays else None,
        )

    def place_of(self, index: int) -> tuple[int, int]:
        """Return the number of the shard that has an example, and the example's index in that shard."""
        index = range(len(self))[index]
        number = bisect_right(self._firsts, index) - 1
        return number, index - self._firsts[number]

    def counts(self, index: int) -> np.ndarray:
        """Return the number of entries in each of an example's distributions, without reading those."""
        number, local = self.place_of(index)
        arrays = self.shard(number).arrays
        return arrays["counts"][slice(*arrays["row_offsets"][local : local + 2])]

    @property
    def own(self) -> "TeacherLogits":
        """Return the distributions as the teacher gave them, which are these unless they were projected."""
        return TeacherLogits(self.path / OWN, self._verify) if f"{OWN}/{MANIFEST}" in self.manifest.files else self

    @cached_property
    def view(self) -> TeacherView | None:
        """Return what the teacher read, or None if that was the student's examples."""
        return TeacherView(self.path / VIEW, self._verify) if f"{VIEW}/{MANIFEST}" in self.manifest.files else None

    def shard(self, number: int) -> Shard:
        """Check and open one shard, by its place in the manifest."""
        name = self.manifest.shards[number].file
        if name not in self._checked:
            trusted, self.checked[number] = bool(self.checked[number]), True
            try:
                self.file(name, trusted)
            except KilnError:
                self.checked[number] = False
                raise
        try:
            return _open_shard(self._identity, self.path, name)
        except (ValueError, KeyError):  # only without `verify`
            raise self.damaged(name, "its header cannot be read") from None

    def losses(self) -> np.ndarray:
        """Return the teacher's mean loss on each example. Without `verify`, it reads only a few bytes of each shard."""
        parts = []
        for entry in self.manifest.shards:
            try:
                with safe_open(self.file(entry.file), "numpy") as shard:
                    parts.append(shard.get_tensor("losses"))
            except SafetensorError:
                raise self.damaged(entry.file, "its header cannot be read") from None
        return np.concatenate(parts)

    def row_positions(self, mask: np.ndarray) -> np.ndarray:
        """Return the position of the token that each distribution is over, in an example with this mask."""
        return np.arange(1, len(mask)) if self.manifest.positions == "all" else np.flatnonzero(mask)

    def require_tokens(self, tokens_hash: str) -> None:
        """Raise an error unless the shards were computed from the examples with this `tokens_hash`."""
        if len(self) and self.manifest.tokens_hash != tokens_hash:
            raise KilnError(
                f"{self.path} belongs to other tokens than the ones it is read with. "
                "Run `dvc repro`, or `dvc pull` both from the same commit."
            )
