"""The `sources`, `format` and `pack` keys of params.yaml, their rules, and the plans that several modules read.

docs/params.md explains each key.
"""

import dataclasses
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from tokenkiln.chat.config import TemplateConfig, TokenizerPlan
from tokenkiln.core.errors import KilnError, choose, spelling
from tokenkiln.core.settings import (
    Choice,
    Count,
    Many,
    Natural,
    OneOrByName,
    Options,
    Range,
    Settings,
    Share,
    Weight,
    Weighted,
    require_name,
    require_one_origin,
    select_keys,
)
from tokenkiln.core.stage import PlanContext
from tokenkiln.data.config import RowsConfig, validate_rows
from tokenkiln.data.filters import FilterConfig
from tokenkiln.data.formats import FORMATS
from tokenkiln.data.formats.base import ContinuationConfig, FormattingConfig
from tokenkiln.data.synthetic import DESCRIBING_COLUMNS
from tokenkiln.evaluation.judges.config import JudgeConfig, JudgePlan, validate_judge
from tokenkiln.evaluation.scorers import SCORERS, require_scorer_installed
from tokenkiln.evaluation.scorers.base import ScoringConfig, validate_scoring
from tokenkiln.models.config import SamplingConfig, TokenLimit, WeightsConfig, validate_sampling, validate_serving
from tokenkiln.models.ref import ModelRef

Overlong = Choice[Literal["drop", "truncate", "error"]]


@dataclass(frozen=True, kw_only=True)
class MixConfig(Settings):
    """A source's keys that say how much of it goes into which split."""

    weight: Weight | None = None
    tokens: Count | None = None
    use: Choice[Literal["train", "val"]] = "train"


@dataclass(frozen=True, kw_only=True)
class FormatConfig(Settings):
    """The `format` keys of params.yaml, which apply to all sources."""

    max_tokens: Annotated[int, Range(2)] | None = 2048
    overlong: Choice[Literal["drop", "truncate", "split", "error"]] = "split"
    max_unmaskable: Share = 0.25


@dataclass(frozen=True, kw_only=True)
class PackConfig(Settings):
    """The `pack` keys of params.yaml."""

    strategy: Choice[Literal["best_fit", "concat"]] = "best_fit"
    seq_len: Annotated[int, Range(2, 2**24)] = 2048
    overlong: Overlong = "drop"
    shuffle: bool = True
    seed: Annotated[int, Range(0, 2**63)] = 1337
    val_fraction: Annotated[float, Range(0, 1, open_high=True)] = 0.02
    dedup: bool = True
    near_dedup: Annotated[float, Range(0.3, 1)] | None = None
    decontaminate: bool = True


@dataclass(frozen=True, kw_only=True)
class GenerateConfig(SamplingConfig):
    """The keys under a source's `generate` that say how its samples are drawn."""

    n: Annotated[int, Range(1, 1024)] = 1
    seed: Natural = 0
    max_new_tokens: Count | None = None
    max_total_tokens: Count | None = None
    stop: Many[str] = field(default_factory=list)
    mode: Choice[Literal["auto", "chat", "plain", "raw"]] = "auto"
    template_args: Options = field(default_factory=dict)

    @property
    def limit(self) -> TokenLimit:
        """Return the limit on a sample's tokens."""
        return TokenLimit.from_setting(self.max_new_tokens, default=512)


@dataclass(frozen=True, kw_only=True)
class WriterConfig(WeightsConfig, GenerateConfig):
    """A source's `generate`: the model that writes its answers, and how that model samples."""


@dataclass(frozen=True, kw_only=True)
class CheckConfig(ScoringConfig):
    """A source's `check`: which answers pass, and which of those are kept."""

    score: str | None = None  # type: ignore[assignment]
    _target_: str | None = None
    args: Options = field(default_factory=dict)
    keep: Choice[Literal["all", "first", "shortest", "best", "pair"]] = "all"
    judge: JudgeConfig | None = None
    min_score: Annotated[float, Range(-1e9)] | None = None

    @property
    def needs_gold(self) -> bool:
        """Say whether a sample is compared with the row's own answer."""
        return bool(self.score) and not spelling(self.score, ["judge"])


@dataclass(frozen=True, kw_only=True)
class SourceConfig(RowsConfig, FormattingConfig, MixConfig, FilterConfig):
    """An entry of `sources` in params.yaml."""

    generate: WriterConfig | None = None
    check: CheckConfig | None = None

    @property
    def has_pairs(self) -> bool:
        """Say whether its examples are preference pairs."""
        return bool(spelling(self.format, ["preference"]) or (self.check and self.check.keep == "pair"))

    @property
    def formatting(self) -> FormattingConfig:
        """Return the keys that say how a row becomes a conversation, with the format's name as it is registered."""
        formatting = dataclasses.replace(
            select_keys(FormattingConfig, self), format=choose("format", self.format, FORMATS)
        )
        if self.synthetic:
            return dataclasses.replace(formatting, ignore_columns=list(DESCRIBING_COLUMNS))
        return formatting


@dataclass(frozen=True, kw_only=True)
class LearnerConfig(Settings):
    """The keys of a student's entry that say what it learns from: its own sources, and their teachers."""

    sources: Weighted | None = None
    teacher: OneOrByName | None = None
    on_policy: Any = None  # `TrainingConfig` gives it its keys

    @property
    def weights(self) -> dict[str, float | None]:
        """Return each of its own sources with its weight. None stands for the source's own."""
        return dict(self.sources) if isinstance(self.sources, dict) else dict.fromkeys(self.sources or ())

    def teachers_of(self, sources: list[str]) -> dict[str, str]:
        """Return the teacher of each of these sources that has one."""
        named = dict.fromkeys(sources, self.teacher) if isinstance(self.teacher, str) else self.teacher or {}
        return {source: named[source] for source in sources if source in named}

    def asks(self, source: str) -> bool:
        """Say whether the student answers a source's prompts itself."""
        is_own = self.sources is None or self.weights.get(source, 0) != 0
        return bool(self.on_policy and is_own and self.teachers_of([source]))


def may_lack_answers(name: str, source: SourceConfig, ctx: PlanContext) -> bool:
    """Say whether a source's rows may be prompts alone, since a student answers them on-policy."""
    can_be_asked = FORMATS[source.formatting.format].answer_fields is not None and not source.generate
    return can_be_asked and any(student.asks(name) for student in ctx.entries("students", LearnerConfig).values())


@dataclass(frozen=True)
class WriterPlan:
    """All that decides a source's generated samples."""

    model: ModelRef
    tokenizer: TokenizerPlan | None  # None for a server that takes messages
    generation: GenerateConfig
    formatting: FormattingConfig  # only what decides the prompts
    filters: FilterConfig


@dataclass(frozen=True)
class FormatPlan:
    """The plan of the `format` stage for one source."""

    source: str
    formatting: FormattingConfig
    template: TemplateConfig
    format: FormatConfig
    filters: FilterConfig = field(default_factory=FilterConfig)
    check: CheckConfig | None = None  # without its judge. Never None if a model writes the answers
    check_code: str | None = None
    seq_len: int | None = None  # set only where it makes a document's pieces shorter than `format.max_tokens` does
    may_lack_answers: bool = False
    checks_own_answers: bool = False
    judge: JudgePlan | None = None
    has_pairs: bool = False

    @property
    def is_generated(self) -> bool:
        """Say whether a model writes the source's answers."""
        return bool(self.check) and not self.checks_own_answers

    def unchecked(self) -> "FormatPlan":
        """Return a plan that formats every answer which could have been kept, and so asks no function or judge."""
        check = CheckConfig() if self.is_generated else None
        return dataclasses.replace(self, check=check, check_code=None, checks_own_answers=False, judge=None)

    @property
    def makes_chats(self) -> bool:
        """Say whether the source's examples are conversations, and not plain documents."""
        return FORMATS[self.formatting.format].makes_chats

    @property
    def piece_tokens(self) -> int | None:
        """Return the most tokens in a piece of a document, or None if the source's rows are not split."""
        is_split = self.format.overlong == "split" and self.formatting.reads_documents
        return self.seq_len or self.format.max_tokens if is_split else None


def validate_source(key: str, source: SourceConfig) -> None:
    """Raise an error if a source's keys contradict each other, or do not apply to its format."""
    validate_rows(key, source)
    name = choose(f"{key}.format", source.format, FORMATS)
    for renamed in source.fields:
        require_name(f"{key}.fields", renamed, FORMATS[name].all_fields)
    if source.split_turns is True and (source.train_on == "all" or not FORMATS[name].makes_chats):
        raise KilnError(f"{key}.split_turns: applies only where the assistant's turns are trained.")
    if source.weight is not None and source.tokens is not None:
        raise KilnError(f"{key}: set weight or tokens, not both.")
    if source.use == "val" and (source.weight is not None or source.tokens is not None):
        raise KilnError(f"{key}.use: a validation set is used once as it is, so it takes no weight or tokens.")
    if source.teacher_only.context and name != "context_qa":
        raise KilnError(
            f"{key}.teacher_only.context: applies only to format context_qa. To give teachers another column, write "
            'teacher_only: {system: "{{ COLUMN }}"}.'
        )
    if source.teacher_only.system and not FORMATS[name].makes_chats:
        raise KilnError(f"{key}.teacher_only.system: format {name} makes no chats, so it has no system prompt.")
    if source.has_pairs and source.train_on == "all":
        raise KilnError(f"{key}.train_on: a preference pair is about its answers, so its prompt cannot be trained.")
    _validate_generate(key, source, name)
    if source.check:
        _validate_check(f"{key}.check", source.check, source.generate)
    defaults = dataclasses.asdict(ContinuationConfig())
    given = dataclasses.asdict(select_keys(ContinuationConfig, source))
    changed = [option for option in defaults if given[option] != defaults[option]]
    for option in changed:
        if name != "continuation":
            raise KilnError(f"{key}.{option}: applies only to format continuation. To rename a column, use fields.")
        if option.endswith(("_words", "_tokens")) and not option.endswith(source.cut):
            raise KilnError(f"{key}.{option}: applies only with cut: {option.split('_')[1]}.")


def _validate_generate(key: str, source: SourceConfig, kind: str) -> None:
    if not (entry := source.generate):
        return
    if FORMATS[kind].answer_fields is None:
        raise KilnError(f"{key}.generate: format {kind} has no prompts to answer. Use prompt_answer, with fields.")
    require_one_origin(
        f"{key}.generate", entry, "repo", "path", required=not (entry.engine == "openai" and entry.served_as)
    )
    validate_serving(f"{key}.generate", entry)
    validate_sampling(f"{key}.generate", entry, entry.n, entry.stop)
    if entry.engine == "openai" and entry.mode not in ("auto", "chat"):
        raise KilnError(f"{key}.generate.mode: with engine openai, the server applies its own chat template.")


def _validate_check(key: str, check: CheckConfig, writer: WriterConfig | None) -> None:
    validate_scoring(key, check)
    score = None
    if check.score:
        score = choose(f"{key}.score", check.score, [name for name in SCORERS if SCORERS[name].request == "generate"])
        require_scorer_installed(f"{key}.score", score)
    elif select_keys(ScoringConfig, check) != select_keys(ScoringConfig, CheckConfig()):
        raise KilnError(f"{key}.score: set it, such as to exact_match, for the other scoring keys to apply.")
    validate_judge(key, score, check.judge)
    if check.args and not check._target_:
        raise KilnError(f"{key}.args: applies only with _target_.")
    if not check.judge and (check.keep == "best" or check.min_score is not None):
        raise KilnError(f"{key}.{'keep' if check.keep == 'best' else 'min_score'}: this needs score: judge.")
    if check.judge and check.min_score is not None and check.min_score > (best := max(check.judge.options.values())):
        raise KilnError(f"{key}.min_score: no answer can reach it, since the judge's best option is worth {best:g}.")
    if not writer and (check.needs_gold or not (check.judge or check._target_)):
        raise KilnError(
            f"{key}: without generate, there is no sample to compare with a row's answer. To filter a source's own "
            "rows, use score: judge, a _target_, or where."
        )
    if not writer and check.keep != "all":
        raise KilnError(f"{key}.keep: chooses among a prompt's samples, so it applies only with generate.")
    if check.keep == "pair" and not (score or check._target_):
        raise KilnError(f"{key}.keep: a pair needs a score or a _target_ that tells its better sample.")
    if check.keep == "pair" and writer and writer.n < 2:
        raise KilnError(f"{key}.keep: a pair needs two samples or more. Raise generate.n.")
