"""The `teachers` keys of params.yaml and their rules.

docs/params.md explains each key.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from tokenkiln.core.errors import KilnError
from tokenkiln.core.settings import (
    Choice,
    Count,
    Many,
    Options,
    Range,
    Settings,
    require_one_origin,
)
from tokenkiln.models.config import WeightsConfig, validate_serving


@dataclass(frozen=True, kw_only=True)
class TopKConfig(Settings):
    """A teacher's keys that say what is stored of its distributions."""

    top_k: Count = 100
    min_prob: Annotated[float, Range(0, 1, open_high=True)] = 0.0
    temperature: Annotated[float, Range(0, open_low=True)] = 1.0
    positions: Choice[Literal["targets", "all"]] = "targets"
    store_dtype: Choice[Literal["float16", "bfloat16", "float32"]] = "float16"


@dataclass(frozen=True, kw_only=True)
class TeacherConfig(WeightsConfig, TopKConfig):
    """An entry of `teachers` in params.yaml."""

    sources: Many[str] | None = None
    limit: Count | None = None
    shard_rows: Annotated[int, Range(2)] = 100
    mode: Choice[Literal["auto", "train"]] = "auto"
    template_args: Options = field(default_factory=dict)


def validate_teacher(key: str, teacher: TeacherConfig) -> None:
    """Raise an error if a teacher's engine cannot give what its keys ask for."""
    require_one_origin(key, teacher, "repo", "path")
    validate_serving(key, teacher)
    if teacher.engine == "openai":
        raise KilnError(
            f"{key}.engine: such a server gives no log-probabilities for given text. Use vllm or transformers, or let "
            "it write answers with a source's generate."
        )
    if teacher.template_args and (teacher.mode == "train" or teacher.positions == "all"):
        cause = "mode: train" if teacher.mode == "train" else "positions: all"
        raise KilnError(f"{key}.template_args: with {cause}, the teacher reads the student's template. Remove one.")
    if teacher.extra_body:
        raise KilnError(f"{key}.extra_body: applies only to generating, and a teacher only scores. Remove it.")
    if teacher.engine == "vllm" and teacher.temperature != 1:
        raise KilnError(
            f"{key}.temperature: vLLM gives a prompt's log-probabilities at temperature 1 only, and its top k cannot "
            "be rescaled exactly. Set it to 1, or use engine: transformers."
        )
