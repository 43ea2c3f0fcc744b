"""The records of data/generated/S, which has a model's answers to the prompts of a source S, as text."""

import tempfile
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, BinaryIO, Self

import msgspec
import numpy as np
from msgspec import UNSET, UnsetType
from xxhash import xxh3_64_intdigest

from tokenkiln.chat.reading import Fault
from tokenkiln.core.artifact import Artifact, Manifest
from tokenkiln.core.boundaries import boundaries
from tokenkiln.core.json_values import parse
from tokenkiln.models.completions import Ended
from tokenkiln.models.config import TokenLimit
from tokenkiln.models.engine import Probe
from tokenkiln.models.journal import Keyed

ANSWERS = "answers"  # the folder of the pieces. An older artifact has the one file answers.jsonl

_LEAST_PIECE_ROWS = 64


class GeneratedManifest(Manifest, kw_only=True, omit_defaults=True):
    """The manifest of data/generated/S. For a source with its own answers, every field has its default."""

    writer: str = ""  # the same for all results of one model
    prompts: int = 0
    samples: int = 0
    tokens: int = 0
    prompt_tokens: int = 0
    extra_tokens: int = 0  # as in `Answer`
    max_new_tokens: int = 0
    max_with_reasoning: int = 0  # the limit of a sample that reasons, if that is higher
    ended: dict[str, int] = {}
    causes: dict[str, int] = {}  # the server's words for the samples that it stopped, refused or failed on
    left_out: list[str] = []  # fields of the requests that the server refused
    notes: dict[str, int] = {}  # only in older manifests: what the writer did not see of its prompts
    lengths: dict[str, int] = {}  # median, p95 and max, in the writer's tokens
    engine: str | None = None
    route: str | None = None
    probe: Probe | None = None
    libraries: dict[str, str] = {}

    @property
    def limit(self) -> TokenLimit:
        """Return the limit on a sample's tokens."""
        return TokenLimit(self.max_new_tokens, max(self.max_new_tokens, self.max_with_reasoning))


class Answer(Keyed, kw_only=True, omit_defaults=True):
    """One sample. Its key is a hash of the model, the prompt, the sampling settings and the sample's number."""

    message: dict[str, Any]
    ended: Ended
    tokens: int
    max_length: int | UnsetType = UNSET  # the context length of the server that cut this sample off, if it said
    reasoning_tokens: int = 0
    fault: Fault | UnsetType | None = UNSET  # why it cannot be read. Unset in an older sample, which is read again
    # As in `Completion`.
    prompt_tokens: int = 0
    extra_tokens: int = 0
    cause: str = ""
    error: str = ""
    left_out: tuple[str, ...] = ()

    @classmethod
    def from_json(cls, content: bytes) -> Self:
        """Read a sample back from its line. The numbers in its calls keep their spelling, since they are trained."""
        return msgspec.convert(parse(content), cls)

    @property
    def cost(self) -> int:
        """Return the tokens that count against max_total_tokens."""
        return self.prompt_tokens + self.tokens + self.extra_tokens

    def allowed_tokens(self, limit: TokenLimit) -> int:
        """Return the most tokens that this sample may have, which depends on whether it reasons."""
        return limit.of(bool(self.reasoning_tokens))

    def ended_under(self, limit: TokenLimit) -> Ended:
        """Return how the sample ends under this limit. It may have been written under a higher one."""
        return "max_new_tokens" if self.tokens > self.allowed_tokens(limit) else self.ended


class AnsweredPrompt(msgspec.Struct, omit_defaults=True):
    """One prompt's samples, or the reason why it has none."""

    answers: list[Answer] = []
    dropped: tuple[str, str] | None = None  # the reason why it was not asked, and a detail


class AnsweredRow(msgspec.Struct, omit_defaults=True):
    """A stored line. There is one for each row of the source."""

    row: dict[str, Any] | None  # None if it was left out
    questions: list[AnsweredPrompt]  # one for each conversation that the row makes


class Generated(Artifact[GeneratedManifest]):
    """The reader of data/generated/S."""

    manifest_type = GeneratedManifest

    def row_lines(self) -> Generator[bytes, None, None]:
        """Yield the line of each row, in order."""
        for name in sorted(self.manifest.files):
            with self.file(name).open("rb") as lines:
                yield from lines


@contextmanager
def writing_pieces(folder: Path) -> Iterator[BinaryIO]:
    """Yield a file for the rows' lines, and then cut it into pieces, so that DVC stores only those that are new."""
    with tempfile.TemporaryFile(dir=folder) as whole:
        yield whole
        whole.seek(0)
        hashes = np.fromiter(map(xxh3_64_intdigest, whole), np.uint64)
        # About as many pieces as a piece has rows. A power of two, so that a few more rows seldom change it.
        size = max(_LEAST_PIECE_ROWS, 2 ** (len(hashes).bit_length() // 2))
        whole.seek(0)
        (folder / ANSWERS).mkdir()
        for number, (first, end) in enumerate(pairwise(boundaries(hashes, size))):
            with (folder / ANSWERS / f"{number:06}.jsonl").open("wb") as piece:
                piece.writelines(islice(whole, end - first))


def read_answered(line: bytes) -> AnsweredRow:
    """Parse a stored line. Numbers keep their spelling, as in raw rows."""
    return msgspec.convert(parse(line), AnsweredRow)
