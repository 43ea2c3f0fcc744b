"""The keys of a `judge`, their rules, and its plan.

docs/params.md explains each key.
"""

import math
from dataclasses import asdict, dataclass, field
from typing import Literal

from tokenkiln.chat.config import TokenizerPlan
from tokenkiln.chat.tokenizer_stage import workspace_tokenizer
from tokenkiln.core.context import RuntimeConfig
from tokenkiln.core.errors import KilnError
from tokenkiln.core.files import digest
from tokenkiln.core.settings import Choice, Count, Options, Settings, Share, require_one_origin, select_keys
from tokenkiln.core.stage import PlanContext
from tokenkiln.data.row_template import RowTemplate
from tokenkiln.models.config import WeightsConfig, validate_serving
from tokenkiln.models.pinning import own_tokenizer, pin_model
from tokenkiln.models.ref import ModelRef

# Every judgement's key holds this. Raise it only if stored judgements are wrong, and must be bought again.
JUDGEMENT_VERSION = 1

_MOST_OPTIONS = 10  # servers give 20 log-probabilities, and each option has two spellings


@dataclass(frozen=True, kw_only=True)
class RubricConfig(Settings):
    """A judge's keys that say what it is asked, and what its verdicts are worth."""

    prompt: str = ""
    options: dict[str, float] = field(default_factory=dict)
    answer_prefix: str = ""
    mode: Choice[Literal["auto", "chat", "plain", "raw"]] = "auto"
    template_args: Options = field(default_factory=dict)
    max_new_tokens: Count | None = None
    min_mass: Share = 0.1
    allow_private: bool = False

    @property
    def lowest(self) -> float:
        """Return the lowest score that an answer can get."""
        return float(min(self.options.values()))

    @property
    def middle(self) -> float:
        """Return the score halfway between the lowest and the highest."""
        return (self.lowest + max(self.options.values())) / 2


@dataclass(frozen=True, kw_only=True)
class JudgeConfig(WeightsConfig, RubricConfig):
    """The `judge` of a task, or of a source's `check`."""


@dataclass(frozen=True)
class JudgePlan:
    """A pinned judge with its rubric."""

    model: ModelRef
    tokenizer: TokenizerPlan | None  # None for a server that takes messages
    rubric: RubricConfig
    fields: dict[str, str] = field(default_factory=dict)  # a name in the prompt → the row's column

    @property
    def key(self) -> str:
        """Return the judge's place in params.yaml."""
        return self.model.origin.key

    @property
    def salt(self) -> str:
        """Return a hash of all but the question that decides a judgement. The options' values are not in it."""
        rubric, own = self.rubric, self.tokenizer
        tokenizer = own and [own.origin.commit, own.origin.files, asdict(own.options)]
        asking = [sorted(rubric.options), rubric.answer_prefix, rubric.mode, rubric.template_args]
        return digest([JUDGEMENT_VERSION, self.model.deciding().key_parts, tokenizer, asking])[:32]


def validate_judge(key: str, score: str | None, judge: JudgeConfig | None) -> None:
    """Raise an error if `score` and `judge` under `key` do not go together, or the judge's keys cannot be used."""
    if not judge:
        if score == "judge":
            raise KilnError(f"{key}.judge: score judge needs one, such as {{repo: ..., prompt: ..., options: ...}}.")
        return
    if score != "judge":
        raise KilnError(f"{key}.judge: applies only with score: judge.")
    key, is_hosted = f"{key}.judge", judge.engine == "openai"
    require_one_origin(key, judge, "repo", "path", required=not (is_hosted and judge.served_as))
    validate_serving(key, judge)
    if "output" not in RowTemplate(f"{key}.prompt", judge.prompt, {}).columns:
        raise KilnError(f"{key}.prompt: it must show the judge the answer, as {{{{ output }}}}.")
    _validate_options(f"{key}.options", judge.options)
    if is_hosted and (judge.answer_prefix or judge.mode not in ("auto", "chat")):
        name = "answer_prefix" if judge.answer_prefix else "mode"
        raise KilnError(f"{key}.{name}: with engine openai, the server applies its own chat template.")
    if not is_hosted and (judge.max_new_tokens or judge.extra_body):
        name = "max_new_tokens" if judge.max_new_tokens else "extra_body"
        raise KilnError(f"{key}.{name}: applies only with engine openai. Any other judge writes nothing.")


def _validate_options(key: str, options: dict[str, float]) -> None:
    if len(set(options.values())) < 2 or not all(map(math.isfinite, options.values())):
        raise KilnError(f'{key}: give each verdict its value, such as {{"No": 0, "Yes": 1}}. Two must differ.')
    if len(options) > _MOST_OPTIONS:
        raise KilnError(f"{key}: there are {len(options)}, and a judge can weigh at most {_MOST_OPTIONS}.")
    for option in options:
        if not option or option != option.strip():
            raise KilnError(f'{key}: write "{option}" as a word without spaces around it. Both spellings count.')


def plan_judge(key: str, judge: JudgeConfig, fields: dict[str, str], ctx: PlanContext) -> JudgePlan:
    """Pin the judge under `key`. `fields` are those of its task or source."""
    model = pin_model(f"{key}.judge", judge, ctx.pins)
    tokenizer = None if judge.engine == "openai" else own_tokenizer(model) or workspace_tokenizer(ctx)
    return JudgePlan(model, tokenizer, select_keys(RubricConfig, judge), fields)


def require_private_allowed(plan: JudgePlan, runtime: RuntimeConfig) -> None:
    """Raise an error if a private task's text would go to a server that the run does not start itself."""
    if plan.model.runs_elsewhere(runtime.servers) and not plan.rubric.allow_private:
        raise KilnError(
            f"{plan.key}: the task is private, and this judge's server would get its text. "
            f"Use a judge that runs here, or set {plan.key}.allow_private: true."
        )
