"""raw/S: a source's rows as JSON Lines.

generated/S: a model's answers to a source's prompts, as text.

Lines of answers.jsonl. They hold users' rows, so numbers keep their spelling there as they do in raw rows.

formatted/S: one source's examples, in row order.

packed/: the training and validation streams, and the index that says where each example lies.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Self

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType

from tokenkiln.core.artifact import Artifact, Manifest
from tokenkiln.core.files import digest
from tokenkiln.core.json_values import parse
from tokenkiln.data.filters import BY_SAMPLE, BY_WHERE
from tokenkiln.models.engine import Ended, Probe
from tokenkiln.models.journal import Keyed

ANSWERS = "answers.jsonl"

# Reasons in dropped.jsonl for a generated sample.
CUT_OFF, REJECTED_BY_CHECK, NOT_KEPT = "cut off at max_new_tokens", "rejected by check", "passed over by check.keep"
SPLIT = "a piece of a longer document"
ASKED_FOR = (BY_WHERE, BY_SAMPLE, REJECTED_BY_CHECK, NOT_KEPT, SPLIT)  # by the settings, so they need no warning

SPLITS = ("train", "val")
# `source` counts through the manifest's `sources`; `example` through formatted/S; `start` through the split's tokens.
PACK_INDEX = np.dtype([("source", "<i8"), ("example", "<i8"), ("start", "<i8"), ("length", "<i8")])


class RawManifest(Manifest, kw_only=True):
    rows: int
    rows_by_file: dict[str, int]


class RawRows(Artifact[RawManifest]):
    manifest_type = RawManifest


class GeneratedManifest(Manifest, kw_only=True, omit_defaults=True):
    """All is at its default for a source that has its own answers."""

    writer: str = ""  # the same for all results of one model
    prompts: int = 0
    samples: int = 0
    tokens: int = 0
    max_new_tokens: int = 0
    ended: dict[str, int] = {}
    notes: dict[str, int] = {}
    lengths: dict[str, int] = {}  # median, p95 and max, in the writer's tokens
    engine: str | None = None
    route: str | None = None
    probe: Probe | None = None


class Answer(Keyed, kw_only=True, omit_defaults=True):
    """One sample. Its key is a hash of the model, the prompt, the sampling settings and the sample's number."""

    message: dict[str, Any]
    ended: Ended
    tokens: int
    max_length: int | UnsetType = UNSET  # of the server whose context cut it off, if that server said

    @classmethod
    def from_json(cls, content: bytes) -> Self:
        """Read a sample back from its line. The numbers in its calls keep their spelling, since they are trained."""
        return msgspec.convert(parse(content), cls)

    def ended_under(self, limit: int) -> Ended:
        """It may have been written under a higher limit."""
        return "max_new_tokens" if self.tokens > limit else self.ended


class AnsweredPrompt(msgspec.Struct, omit_defaults=True):
    answers: list[Answer] = []
    dropped: tuple[str, str] | None = None  # the reason why it was not asked, and a detail


class AnsweredRow(msgspec.Struct, omit_defaults=True):
    """Line n of answers.jsonl is about row n."""

    row: dict[str, Any] | None  # None if it was left out
    questions: list[AnsweredPrompt]  # one for each conversation that the row makes


class Generated(Artifact[GeneratedManifest]):
    manifest_type = GeneratedManifest


def read_answered(line: bytes) -> AnsweredRow:
    return msgspec.convert(parse(line), AnsweredRow)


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
        return self._split(f"{split}_index.bin", PACK_INDEX)

    def _split(self, name: str, dtype: np.dtype) -> np.ndarray:
        return self.array(name, dtype) if name in self.manifest.files else np.empty(0, dtype)
