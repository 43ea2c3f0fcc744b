"""formatted/S: one source's examples, in row order."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType

from tokenkiln.artifacts.folder import Artifact
from tokenkiln.artifacts.manifest import Manifest
from tokenkiln.util.files import digest

# Reasons in dropped.jsonl for a generated sample.
CUT_OFF, REJECTED_BY_CHECK, NOT_KEPT = "cut off at max_new_tokens", "rejected by check", "passed over by check.keep"
SPLIT = "a piece of a longer document"


def token_dtype(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


@dataclass(frozen=True)
class Example:
    tokens: np.ndarray
    mask: np.ndarray  # 1 where the token is a target
    row: int  # counted from 1, in the source


@dataclass(frozen=True)
class Block:
    """Consecutive examples as flat arrays."""

    tokens: np.ndarray
    mask: np.ndarray
    lengths: np.ndarray
    rows: np.ndarray
    hashes: np.ndarray  # of the tokens: equal for duplicates
    groups: np.ndarray  # equal for examples that must land in the same split


class ExamplesManifest(Manifest, kw_only=True):
    rows: int
    examples: int
    dropped: dict[str, int]  # reason → count
    notes: dict[str, int]  # the same for what kept examples have lost
    tokens: int
    targets: int
    dtype: str
    tokenizer: str  # its fingerprint
    # The first release stored neither of these.
    unread: dict[str, int] | UnsetType = UNSET  # a column or a key that nothing used → the kept rows that have it
    train_on: str | UnsetType = UNSET


class Drop(msgspec.Struct):
    """A line of dropped.jsonl."""

    row: int
    reason: str
    detail: str


class Examples(Artifact[ExamplesManifest]):
    manifest_type = ExamplesManifest

    def __len__(self) -> int:
        return self.manifest.examples

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        start, end = self.offsets[index : index + 2]
        return Example(self.tokens[start:end], self.mask[start:end], int(self.rows[index]))

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.manifest.dtype).newbyteorder("<")

    @property
    def tokens(self) -> np.ndarray:
        return self.array("tokens.bin", self.dtype)

    @property
    def mask(self) -> np.ndarray:
        return self.array("mask.bin", "u1")

    @property
    def offsets(self) -> np.ndarray:
        return self.array("offsets.bin", "<i8")

    @property
    def rows(self) -> np.ndarray:
        return self.array("rows.bin", "<i8")

    @property
    def hashes(self) -> np.ndarray:
        return self.array("hashes.bin", "<u8")

    @property
    def groups(self) -> np.ndarray:
        return self.array("groups.bin", "<u8")

    def drops(self) -> list[Drop]:
        return list(self.lines("dropped.jsonl", Drop))

    @property
    def tokens_hash(self) -> str:
        """Binds packed rows and teacher rows to these very tokens."""
        return digest([self.manifest.files[name].sha256 for name in ("tokens.bin", "mask.bin", "offsets.bin")])


class ExampleWriter:
    def __init__(self, files: dict[str, BinaryIO], dtype: np.dtype) -> None:
        self._files, self._dtype = files, dtype
        self.examples = self.tokens = self.targets = 0
        files["offsets"].write(bytes(8))

    def append(self, block: Block) -> None:
        arrays = {
            "tokens": block.tokens.astype(self._dtype, copy=False),
            "mask": block.mask,
            "offsets": self.tokens + np.cumsum(block.lengths, dtype="<i8"),
            "rows": block.rows,
            "hashes": block.hashes,
            "groups": block.groups,
        }
        for name, array in arrays.items():
            self._files[name].write(array.data)
        self.examples += len(block.lengths)
        self.tokens += int(block.lengths.sum())
        self.targets += int(np.count_nonzero(block.mask))


@contextmanager
def example_writer(folder: Path, dtype: np.dtype) -> Iterator[ExampleWriter]:
    with ExitStack() as stack:
        names = ("tokens", "mask", "offsets", "rows", "hashes", "groups")
        yield ExampleWriter({name: stack.enter_context((folder / f"{name}.bin").open("wb")) for name in names}, dtype)
