"""generated/S: a model's answers to a source's prompts, as text."""

from typing import Any, Self

import msgspec

from tokenkiln.artifacts.folder import Artifact
from tokenkiln.artifacts.manifest import Manifest
from tokenkiln.artifacts.probe import Probe
from tokenkiln.engines.base import Ended
from tokenkiln.engines.journal import Keyed
from tokenkiln.rows.values import parse

ANSWERS = "answers.jsonl"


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
    max_length: int = 0  # of the server whose context cut it off, if that server said

    @classmethod
    def from_json(cls, content: bytes) -> Self:
        """Read a sample back from its line. The numbers in its calls keep their spelling, since they are trained."""
        return msgspec.convert(parse(content), cls)

    def ended_under(self, limit: int) -> Ended:
        """It may have been written under a higher limit."""
        return "max_new_tokens" if self.tokens > limit else self.ended


class Question(msgspec.Struct, omit_defaults=True):
    answers: list[Answer] = []
    dropped: tuple[str, str] | None = None  # the reason why it was not asked, and a detail


class AnsweredRow(msgspec.Struct, omit_defaults=True):
    """Line n of answers.jsonl is about row n."""

    row: dict[str, Any] | None  # None if it was left out
    questions: list[Question]  # one for each conversation that the row makes


class Generated(Artifact[GeneratedManifest]):
    manifest_type = GeneratedManifest
