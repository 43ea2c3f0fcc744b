"""The records and artifacts of data preparation, for a source S.

- data/raw/S has its rows as JSON Lines.
- data/formatted/S has its examples, in the order of their rows.
- data/packed has the training and validation streams of all sources, and an index of where each example lies.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType

from tokenkiln.core.artifact import Artifact, Manifest
from tokenkiln.core.files import digest
from tokenkiln.core.terminal import counted
from tokenkiln.data.filters import BY_SAMPLE, BY_WHERE
from tokenkiln.evaluation.judges.records import JudgedBy

# Reasons in dropped.jsonl for a generated sample.
CUT_OFF, REJECTED_BY_CHECK, NOT_KEPT = "cut off at max_new_tokens", "rejected by check", "passed over by check.keep"
NO_PAIR = "no other sample of its prompt is worse"
OTHER_HALF = "the other answer of its pair is left out"
SPLIT = "a piece of a longer document"
TRUNCATED = "truncated"
ASKED_FOR = (BY_WHERE, BY_SAMPLE, REJECTED_BY_CHECK, NOT_KEPT, NO_PAIR, SPLIT)  # by the settings, so with no warning

SPLITS = ("train", "val")
# `source` counts through the manifest's `sources`; `example` through formatted/S; `start` through the split's tokens.
PACK_INDEX = np.dtype([("source", "<i8"), ("example", "<i8"), ("start", "<i8"), ("length", "<i8")])


def share_of_tokens(part: int, whole: int) -> str:
    """Write a part of a source's tokens, such as "1,200 tokens, 3.5% of its tokens"."""
    share = part / max(whole, 1)
    return f"{counted(part, 'token')}, {'under 0.1%' if 0 < share < 0.001 else f'{share:.1%}'} of its tokens"


class RawManifest(Manifest, kw_only=True):
    """The manifest of data/raw/S."""

    rows: int
    rows_by_file: dict[str, int]


class RawRows(Artifact[RawManifest]):
    """The reader of data/raw/S, whose rows are in the file rows.jsonl."""

    manifest_type = RawManifest


def token_dtype(vocab_size: int) -> np.dtype:
    """Return the smallest of the two stored integer types that holds every id of a vocabulary."""
    return np.dtype("<u2" if vocab_size <= 2**16 else "<u4")


@dataclass(frozen=True, eq=False)  # arrays cannot be compared with ==
class Example:
    """One training example."""

    tokens: np.ndarray
    mask: np.ndarray  # 1 where the token is a target
    row: int  # counted from 1, in the source
    is_rejected: bool = False  # it is the bad answer of a preference pair, and follows the chosen one

    @property
    def half(self) -> str:
        """Return which answer of its pair it is, for a source that has pairs."""
        return "rejected" if self.is_rejected else "chosen"


@dataclass(frozen=True)
class Block:
    """Consecutive examples as flat arrays."""

    tokens: np.ndarray
    mask: np.ndarray
    lengths: np.ndarray
    rows: np.ndarray
    hashes: np.ndarray  # a hash of each example's tokens, equal for duplicates
    groups: np.ndarray  # equal for examples that must land in the same split


class CheckedBy(msgspec.Struct):
    """What a source's stored verdicts depend on."""

    function: str  # a hash of the `check` function's code and arguments
    reads: dict[str, str]  # the workspace's files that it read, with their hashes


class JudgedAnswer(msgspec.Struct):
    """An answer with its judge's score, shortened for the report."""

    row: int
    score: float
    prompt: str
    text: str


class Extremes(msgspec.Struct):
    """The answers that a judge likes best and least."""

    best: list[JudgedAnswer]
    worst: list[JudgedAnswer]


class ExamplesManifest(Manifest, kw_only=True):
    """The manifest of data/formatted/S."""

    rows: int
    examples: int
    dropped: dict[str, int]  # reason → count
    notes: dict[str, int]  # the same for what kept examples have lost
    tokens: int
    targets: int
    dtype: str
    tokenizer: str  # the tokenizer's fingerprint
    # Older manifests have none of these.
    dropped_tokens: dict[str, int] | UnsetType = UNSET  # a reason, or `TRUNCATED` → the tokens that it cost, if any
    unread: dict[str, int] | UnsetType = UNSET  # a column or a key that nothing used → the kept rows that have it
    train_on: str | UnsetType = UNSET
    checked_by: CheckedBy | UnsetType = UNSET  # only with a `check` function
    is_only_prompts: bool | UnsetType = UNSET  # each example ends in a stand-in for an answer, which is never trained
    has_pairs: bool | UnsetType = UNSET  # its examples are a chosen and a rejected answer by turns
    judged_by: JudgedBy | UnsetType = UNSET  # like the next, only with a judge
    extremes: Extremes | UnsetType = UNSET


class Drop(msgspec.Struct):
    """A line of dropped.jsonl."""

    row: int
    reason: str
    detail: str
    tokens: int = 0  # of the example or, if none was made, of the row's text


class Examples(Artifact[ExamplesManifest]):
    """The reader of data/formatted/S, and a sequence of `Example`s."""

    manifest_type = ExamplesManifest

    def __len__(self) -> int:
        return self.manifest.examples

    def __getitem__(self, index: int) -> Example:
        index = range(len(self))[index]
        start, end = self.offsets[index : index + 2]
        is_rejected = bool(self.manifest.has_pairs and index % 2)
        return Example(self.tokens[start:end], self.mask[start:end], int(self.rows[index]), is_rejected)

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(len(self)))

    @property
    def dtype(self) -> np.dtype:
        """Return the integer type of the stored tokens."""
        return np.dtype(self.manifest.dtype).newbyteorder("<")

    @property
    def tokens(self) -> np.ndarray:
        """Return all examples' tokens, back to back."""
        return self.array("tokens.bin", self.dtype)

    @property
    def mask(self) -> np.ndarray:
        """Return 1 for each of `tokens` that is a target, and 0 for the others."""
        return self.array("mask.bin", "u1")

    @property
    def offsets(self) -> np.ndarray:
        """Return where each example starts in `tokens`, followed by the end of the last."""
        return self.array("offsets.bin", "<i8")

    @property
    def rows(self) -> np.ndarray:
        """Return the source's row, counted from 1, that each example was made from."""
        return self.array("rows.bin", "<i8")

    @property
    def hashes(self) -> np.ndarray:
        """Return a hash of each example's tokens."""
        return self.array("hashes.bin", "<u8")

    @property
    def groups(self) -> np.ndarray:
        """Return a number for each example that is equal for examples which must land in the same split."""
        return self.array("groups.bin", "<u8")

    def drops(self) -> list[Drop]:
        """Return every row or sample that did not become an example, with the reason."""
        return list(self.lines("dropped.jsonl", Drop))

    @property
    def tokens_hash(self) -> str:
        """Return a hash of the tokens and masks, which binds the pack and teachers' shards to them."""
        return digest([self.manifest.files[name].sha256 for name in ("tokens.bin", "mask.bin", "offsets.bin")])


class ExampleWriter:
    """A writer of the files in data/formatted/S, which counts what it has written."""

    def __init__(self, files: dict[str, BinaryIO], dtype: np.dtype) -> None:
        self._files, self._dtype = files, dtype
        self.examples = self.tokens = self.targets = 0
        files["offsets"].write(bytes(8))

    def append(self, block: Block) -> None:
        """Write a block of examples after the ones before it."""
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

    def manifest(self, rows: int, tokenizer: str) -> ExamplesManifest:
        """Return a manifest for what has been written, with no drops. `tokenizer` is a fingerprint."""
        return ExamplesManifest(
            rows=rows,
            examples=self.examples,
            dropped={},
            notes={},
            tokens=self.tokens,
            targets=self.targets,
            dtype=self._dtype.name,
            tokenizer=tokenizer,
        )


@contextmanager
def example_writer(folder: Path, dtype: np.dtype) -> Iterator[ExampleWriter]:
    """Open the files for a source's examples in a folder, and yield their writer."""
    with ExitStack() as stack:
        names = ("tokens", "mask", "offsets", "rows", "hashes", "groups")
        yield ExampleWriter({name: stack.enter_context((folder / f"{name}.bin").open("wb")) for name in names}, dtype)


class Amount(msgspec.Struct):
    """A number of examples, and the number of their tokens."""

    examples: int
    tokens: int


class PackedSplit(Amount):
    """The totals of one split. `rows` is its number of packed sequences."""

    targets: int
    rows: int
    fill: float  # the share of its tokens that are not padding


class PackedSource(msgspec.Struct):
    """What became of one source in the pack."""

    name: str
    tokens_hash: str
    dropped: dict[str, int]  # reason → count
    truncated: int
    train: Amount
    val: Amount
    dropped_tokens: dict[str, int] | UnsetType = UNSET  # as in `ExamplesManifest`


class PackedManifest(Manifest, kw_only=True):
    """The manifest of data/packed."""

    dtype: str
    strategy: str
    seq_len: int
    pad_id: int
    vocab_size: int
    tokenizer: str  # the tokenizer's fingerprint
    splits: dict[str, PackedSplit]
    sources: list[PackedSource]


class Removal(msgspec.Struct):
    """A line of removed.jsonl."""

    source: str
    example: int
    row: int
    reason: str
    detail: str
    tokens: int = 0


class Stream(Protocol):
    """A split's tokens or mask, back to back. It is read in slices."""

    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> np.ndarray: ...


class PackedData(Protocol):
    """Examples in packed sequences: the pack, or a mix that is laid out over the sources' own files."""

    manifest: PackedManifest

    def tokens(self, split: str) -> Stream:
        """Return a split's tokens, padding included."""

    def mask(self, split: str) -> Stream:
        """Return 1 for each of a split's tokens that is a target, and 0 for the others."""

    def index(self, split: str) -> np.ndarray:
        """Return the source, index, start and length of each example in a split, in the stream's order."""


class Packed(Artifact[PackedManifest]):
    """The reader of data/packed."""

    manifest_type = PackedManifest

    def removals(self) -> list[Removal]:
        """Return every example that `pack` left out, with the reason."""
        return list(self.lines("removed.jsonl", Removal))

    def tokens(self, split: str) -> np.ndarray:
        """Return a split's tokens as one stream, padding included."""
        return self._split(f"{split}.bin", np.dtype(self.manifest.dtype).newbyteorder("<"))

    def mask(self, split: str) -> np.ndarray:
        """Return 1 for each of a split's tokens that is a target, and 0 for the others."""
        return self._split(f"{split}_mask.bin", np.dtype("u1"))

    def index(self, split: str) -> np.ndarray:
        """Return the source, index, start and length of each example in a split, in the stream's order."""
        return self._split(f"{split}_index.bin", PACK_INDEX)

    def _split(self, name: str, dtype: np.dtype) -> np.ndarray:
        return self.array(name, dtype) if name in self.manifest.files else np.empty(0, dtype)
