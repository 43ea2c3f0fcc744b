"""The keys of params.yaml that decide how tasks, models and students are scored, their rules, and a task's plan.

docs/params.md explains each key.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

from tokenkiln.chat.config import TokenizerConfig, validate_tokenizer
from tokenkiln.core.errors import KilnError, choose
from tokenkiln.core.pins import Pinned
from tokenkiln.core.settings import (
    Choice,
    Count,
    Many,
    Natural,
    Options,
    Range,
    Settings,
    non_default_keys,
    require_one_origin,
)
from tokenkiln.core.stage import PlanContext
from tokenkiln.data.config import RowsConfig, RowsPlan, validate_rows
from tokenkiln.evaluation.judges.config import JudgeConfig, validate_judge
from tokenkiln.evaluation.records import RequestKind
from tokenkiln.evaluation.scorers import SCORERS, require_scorer_installed
from tokenkiln.evaluation.scorers.base import ScoringConfig, validate_scoring
from tokenkiln.models.config import (
    LoadingConfig,
    LocalWeightsConfig,
    SamplingConfig,
    WeightsConfig,
    validate_sampling,
    validate_serving,
)

# What surrounds a prompt. chat: the model's chat template. plain: "Answer:" follows it. raw: nothing.
# train: the workspace's training template. auto: chat if the model has a template, and otherwise plain.
Mode = Choice[Literal["auto", "chat", "plain", "raw", "train"]]
# The only keys that a task may set beside `lm_eval`.
_WITH_LM_EVAL = (
    *("lm_eval", "lm_eval_path", "metric", "allow_code", "fewshot", "seed", "limit", "subset", "system", "mode"),
    *("template_args", "max_new_tokens", "stop", "temperature", "top_p", "top_k", "too_long", "window"),
)


@dataclass(frozen=True, kw_only=True)
class ItemsConfig(Settings):
    """A task's keys that turn its rows into items: templates, few-shot examples and the subset."""

    fields: dict[str, str] = field(default_factory=dict)
    description: str = ""
    prompt: str = "{{ prompt }}"
    answer: str = "{{ answer }}"
    choices: str = "{{ choices }}"
    text: str = "{{ text }}"
    system: str | None = None
    answer_is: Choice[Literal["auto", "text", "index", "index_from_1", "letter"]] = "auto"
    family: str | None = None  # a template for the label by which the score is broken down
    group_by: Many[str] = field(default_factory=list)
    fewshot: Natural | None = None  # None: the default in lm-eval's task file, or else 0
    fewshot_sampler: Choice[Literal["fixed", "first", "per_item"]] = "fixed"
    subset: Count | None = None  # this many items at random, whereas `limit` takes the first ones
    seed: Natural = 1234


@dataclass(frozen=True, kw_only=True)
class DecodingConfig(Settings):
    """A task's keys that end a generation, and say what to do with a prompt that is too long."""

    max_new_tokens: Count = 32
    stop: Many[str] = field(default_factory=list)
    too_long: Choice[Literal["error", "wrong", "truncate"]] = "error"


@dataclass(frozen=True, kw_only=True)
class LmEvalConfig(Settings):
    """A task's keys that name one of lm-eval's tasks."""

    lm_eval: str | None = None
    lm_eval_path: str | None = None
    metric: str | None = None
    allow_code: bool = False


@dataclass(frozen=True, kw_only=True)
class TaskConfig(RowsConfig, ItemsConfig, DecodingConfig, ScoringConfig, SamplingConfig, LmEvalConfig):
    """An entry of `tasks` in params.yaml."""

    max_new_tokens: Count | None = None  # type: ignore[assignment]  # None: the score's default, or lm-eval's
    max_plain_tokens: Count | None = None  # in place of the score's default, for an output that does not reason
    samples: Annotated[int, Range(1, 1024)] = 1
    window: Annotated[int, Range(2)] | None = None
    preset: str | None = None
    fewshot_from: RowsConfig | None = None
    answers_from: RowsConfig | None = None
    mode: Mode = "auto"
    answer_prefix: str | None = None
    template_args: Options = field(default_factory=dict)
    private: bool = False
    judge: JudgeConfig | None = None


@dataclass(frozen=True, kw_only=True)
class ModelConfig(WeightsConfig):
    """An entry of `models` in params.yaml."""

    tokenizer: TokenizerConfig | None = None
    mode: Mode | None = None
    template_args: Options = field(default_factory=dict)
    generator: Options | None = None


@dataclass(frozen=True, kw_only=True)
class ScoredStudentConfig(LocalWeightsConfig):
    """The keys of a student's entry that decide how it is loaded and prompted for scoring."""

    mode: Mode = "train"
    lora: Options | None = None
    from_: str | None = None


def lineage(name: str, ctx: PlanContext) -> list[str]:
    """List the students that a student starts from, and last itself. It is empty if any of them has a mistake."""
    students, names = ctx.entries("students", ScoredStudentConfig), [name]
    while names[0] in students and f"students.{names[0]}" not in ctx.mistakes.entries:
        if not (earlier := students[names[0]].from_):
            return names
        names.insert(0, earlier)
    return []


def loading_of(students: Sequence[ScoredStudentConfig]) -> LoadingConfig:
    """Return how the last student of a `lineage` is loaded. What it does not set, it has from those before it."""
    dtype = next((student for student in reversed(students) if student.dtype != "auto"), students[0]).dtype
    return LoadingConfig(dtype=dtype, trust_remote_code=any(student.trust_remote_code for student in students))


def saves_adapter(students: Sequence[ScoredStudentConfig]) -> bool:
    """Say whether the last student of a `lineage` is stored as an adapter, which all of them have then trained.

    Any other adapter is stored merged, since it would load only on another student's weights.
    """
    first = students[0].lora
    return first is not None and all(
        student.lora is not None
        and all(first.get(name) == value or name == "quantize" for name, value in student.lora.items())
        for student in students
    )


@dataclass(frozen=True)
class LmEvalPlan:
    """A task, group or tag of lm-eval's, with its version, its task files and its data pinned."""

    key: str
    name: str
    version: str  # lm-eval's version, from pins.json
    folders: list[str]  # the folders in the lm-eval package that hold its task files
    tags: dict[str, list[str]]  # each tag that it names, with its tasks
    own_folder: Pinned | None  # the user's folder of task files
    own_settings: str  # a hash of the user's task files, with all that they include
    data: list[Pinned]
    allow_code: bool
    fewshot: int | None
    seed: int
    limit: int | None
    subset: int | None
    system: str | None
    generation: Options  # laid over each task's generation_kwargs
    needs_likelihoods: bool
    starts_answers: bool  # its prompts end inside the assistant's turn


@dataclass(frozen=True)
class TaskPlan:
    """The plan of the `task` stage for one task."""

    task: str
    rows: RowsPlan | None  # None for a task of lm-eval's
    shots: RowsPlan | None
    items: ItemsConfig
    request: RequestKind
    private: bool
    calls: bool = False  # its gold answers are tool calls
    lm_eval: LmEvalPlan | None = None
    chat: bool = False  # some model needs lm-eval's requests as conversations
    answers: RowsPlan | None = None  # BFCL's possible answers, where they are not in the task's own rows
    for_judge: dict[str, str] | None = None  # the columns that its judge reads, by their names in the judge's prompt


def validate_task(key: str, task: TaskConfig) -> None:
    """Raise an error if a task's keys contradict each other, or do not apply to its score."""
    validate_sampling(key, task, task.samples, task.stop)
    if task.lm_eval:
        _validate_lm_eval_task(key, task)
        return
    if keys := non_default_keys(task, LmEvalConfig):
        raise KilnError(f"{key}.{keys[0]}: applies only with lm_eval.")
    validate_rows(key, task)
    if task.fewshot_from:
        validate_rows(f"{key}.fewshot_from", task.fewshot_from)
    score = choose(f"{key}.score", task.score, SCORERS)
    if task.answers_from:
        validate_rows(f"{key}.answers_from", task.answers_from)
        if score != "tool_call":
            raise KilnError(f"{key}.answers_from: names BFCL's possible answers, so it needs score: tool_call.")
    require_scorer_installed(f"{key}.score", score)
    validate_scoring(key, task)
    validate_judge(key, score, task.judge)
    request = SCORERS[score].request
    if request != "generate" and (task.samples > 1 or task.temperature):
        raise KilnError(f"{key}: score {score} generates nothing, so samples and temperature do not apply.")
    if task.too_long == "truncate":
        raise KilnError(f"{key}.too_long: truncate applies only with lm_eval. Set it to error or wrong.")
    if request != "documents" and (task.window or task.text != TaskConfig.text):
        raise KilnError(f"{key}.{'window' if task.window else 'text'}: applies only with score: perplexity.")
    if request == "documents":
        unused = {"prompt", "answer", "description", "system", "fewshot"} & {*non_default_keys(task, ItemsConfig)}
        if unused:
            raise KilnError(
                f'{key}.{min(unused)}: perplexity scores whole documents. Name them in text, as "{{{{ body }}}}".'
            )
    if score == "tool_call" and task.fewshot:
        raise KilnError(f"{key}.fewshot: does not apply to tool calls. Put examples among each row's messages.")


def _validate_lm_eval_task(key: str, task: TaskConfig) -> None:
    for name in non_default_keys(task, TaskConfig):
        if name not in _WITH_LM_EVAL:
            instead = {"path": " For a folder of task files, use lm_eval_path.", "score": " To pick one, use metric."}
            raise KilnError(
                f"{key}.{name}: does not apply with lm_eval, whose task file decides the data, the prompts and the "
                f"metrics.{instead.get(name, '')}"
            )
    if task.limit and task.subset:
        raise KilnError(f"{key}: set limit or subset, not both.")
    if task.mode == "plain":
        raise KilnError(
            f"{key}.mode: lm-eval's prompts are given as they are, or in a template. Use raw, chat or train."
        )
    if task.too_long == "wrong":
        raise KilnError(f"{key}.too_long: lm-eval's metrics need every response. Set it to error or truncate.")


def validate_model(key: str, model: ModelConfig) -> None:
    """Raise an error if a model's keys contradict each other."""
    # A custom generator with a tokenizer, or a hosted model, needs no files.
    is_named = (model.generator and model.tokenizer) or (model.engine == "openai" and model.served_as)
    require_one_origin(key, model, "repo", "path", required=not is_named)
    validate_serving(key, model)
    if model.generator and model.engine != "transformers":
        raise KilnError(f"{key}: set generator or engine, not both.")
    if model.engine == "openai" and (model.tokenizer or model.mode not in (None, "auto", "chat")):
        name = "tokenizer" if model.tokenizer else "mode"
        raise KilnError(f"{key}.{name}: with engine openai, the server applies its own tokenizer and chat template.")
    if model.tokenizer:
        validate_tokenizer(f"{key}.tokenizer", model.tokenizer)
    if model.generator is not None and not isinstance(model.generator.get("_target_"), str):
        raise KilnError(f"{key}.generator: needs a _target_, such as my_module.MyGenerator.")
