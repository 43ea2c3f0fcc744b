"""The plans for a teacher's pass. They stand apart from `config.py`, which the GPU check imports."""

from dataclasses import dataclass, field

from tokenkiln.chat.config import TokenizerPlan
from tokenkiln.core.settings import Options
from tokenkiln.distill.config import TopKConfig
from tokenkiln.models.ref import ModelRef
from tokenkiln.preparation.config import FormatPlan


@dataclass(frozen=True)
class TeacherPlan:
    """A teacher's pinned model and settings, which are the same for each of its sources."""

    model: ModelRef
    tokenizer: TokenizerPlan | None
    storing: TopKConfig
    limit: int | None
    shard_rows: int
    mode: str = "auto"
    template_args: Options = field(default_factory=dict)

    @property
    def has_own_view(self) -> bool:
        """Say whether the teacher reads a source with its own tokenizer and template, and not the student's."""
        return self.mode == "auto" and self.storing.positions == "targets" and self.tokenizer is not None

    @property
    def way_to_own_view(self) -> str:
        """Return the end of a sentence that tells how to let the teacher use its own tokenizer."""
        keys = [*["mode: train"] * (self.mode == "train"), *["positions: all"] * (self.storing.positions == "all")]
        return f", or remove {' and '.join(keys)}" if keys else ""


@dataclass(frozen=True)
class LogitsPlan:
    """The plan of the `logits` stage for one teacher and one source."""

    teacher: str
    source: str
    scoring: TeacherPlan | None  # None: this teacher leaves this source out
    formatting: FormatPlan | None = (
        None  # how the source's rows give its chats. None: it reads the examples as they are
    )
