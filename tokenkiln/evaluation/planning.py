"""Plan each task, and the three steps of scoring each model and student on it."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field

from tokenkiln.chat.config import TemplateConfig, TokenizerPlan
from tokenkiln.chat.tokenizer_stage import plan_tokenizer, workspace_tokenizer
from tokenkiln.core.errors import KilnError, choose
from tokenkiln.core.pins import Pinned
from tokenkiln.core.settings import Options, select_keys
from tokenkiln.core.stage import PlanContext, for_each
from tokenkiln.core.user_code import targets_hash
from tokenkiln.data.files import plan_rows
from tokenkiln.evaluation.answer_room import OwnLimits
from tokenkiln.evaluation.config import (
    ItemsConfig,
    LmEvalPlan,
    Mode,
    ModelConfig,
    ScoredStudentConfig,
    TaskConfig,
    TaskPlan,
    lineage,
    loading_of,
    saves_adapter,
)
from tokenkiln.evaluation.items import required_columns
from tokenkiln.evaluation.judges.config import JudgePlan, plan_judge, require_private_allowed
from tokenkiln.evaluation.judges.prompt import columns_of
from tokenkiln.evaluation.lm_eval.planning import plan_lm_eval
from tokenkiln.evaluation.records import Job, RequestKind
from tokenkiln.evaluation.scorers import SCORERS
from tokenkiln.evaluation.scorers.base import ScoringConfig
from tokenkiln.models.pinning import own_tokenizer, pin_model
from tokenkiln.models.ref import ModelRef


@dataclass(frozen=True)
class PretokenizePlan:
    """The plan for turning one task's items into one model's prompts."""

    model: str
    task: str
    tokenizer: TokenizerPlan | None  # None: the workspace's own
    training_tokenizer: TokenizerPlan | None  # whose chat template is used in `train` mode
    mode: Mode
    template: TemplateConfig
    request: RequestKind
    answer_prefix: str | None
    max_new_tokens: int | None
    private: bool
    as_messages: bool = False  # for a server that has a template and a tokenizer of its own
    own_limits: OwnLimits = field(default_factory=OwnLimits)


@dataclass(frozen=True)
class PredictPlan:
    """The plan for running one model on one task's prompts."""

    model: str
    task: str
    weights: ModelRef | None  # None: a generator with no model behind it
    tokenizer: TokenizerPlan | None
    job: Job | None  # None: lm-eval says for each prompt
    too_long: str
    generator: Options | None
    generator_code: str | None
    private: bool
    seed: int = 0
    window: int | None = None
    max_new_tokens: int | None = None  # the user's, which unlike a default also limits an output that reasons
    own_sampling: list[str] = field(default_factory=list)  # the task's own keys, which a hosted model must accept


@dataclass(frozen=True)
class EvaluatePlan:
    """The plan for scoring one model's predictions on one task."""

    model: str
    task: str
    scoring: ScoringConfig
    private: bool
    lm_eval: LmEvalPlan | None = None
    metric: str | None = None
    judge: JudgePlan | None = None


@dataclass(frozen=True)
class TaskSteps:
    """The plans of the three steps for one model on one task."""

    pretokenize: PretokenizePlan
    predict: PredictPlan
    evaluate: EvaluatePlan


@dataclass(frozen=True)
class ScorePlan:
    """The plan of the `score` stage: all steps for one model, by task."""

    model: str
    tasks: dict[str, TaskSteps]


@dataclass(frozen=True)
class EvaluatedModel:
    """An entry of `models`, or a trained student."""

    name: str
    settings: ModelConfig
    weights: ModelRef | None  # None for a generator with no model behind it
    tokenizer: TokenizerPlan | None  # None for a hosted model, and for a student, which has the workspace's
    generator_code: str | None = None


def plan_task(name: str, task: TaskConfig, ctx: PlanContext) -> Iterator[TaskPlan]:
    """Pin a task's rows and few-shot examples, or its lm-eval task files and their data."""
    key, items = f"tasks.{name}", select_keys(ItemsConfig, task)
    if task.lm_eval:
        students = [ModelConfig(mode=student.mode) for student in ctx.entries("students", ScoredStudentConfig).values()]
        models = [*ctx.entries("models", ModelConfig).values(), *students]
        chat = any(model.engine == "openai" or _mode(task, "lm_eval", model) != "raw" for model in models)
        lm_eval = plan_lm_eval(key, task, ctx.root, ctx.pins)
        yield TaskPlan(
            name, rows=None, shots=None, items=items, request="lm_eval", private=False, lm_eval=lm_eval, chat=chat
        )
        return
    score = choose("score", task.score, SCORERS)
    request = SCORERS[score].request
    calls = score == "tool_call"
    judge = _judge(name, task, ctx)
    for_judge = columns_of(judge) if judge else None
    columns, shots, answers = required_columns(key, items, request, calls, for_judge), None, None
    if task.fewshot and task.fewshot_from:
        shots = plan_rows(f"{key}.fewshot_from", task.fewshot_from, columns, {}, ctx)
    if task.answers_from:
        answers = plan_rows(f"{key}.answers_from", task.answers_from, [["id"]], {}, ctx)
    rows = plan_rows(key, task, columns, task.fields, ctx)
    yield TaskPlan(name, rows, shots, items, request, task.private, calls=calls, answers=answers, for_judge=for_judge)


def _judge(name: str, task: TaskConfig, ctx: PlanContext) -> JudgePlan | None:
    if not task.judge:
        return None
    judge = plan_judge(f"tasks.{name}", task.judge, task.fields, ctx)
    if task.private:
        require_private_allowed(judge, ctx.run_context.runtime)
    return judge


def plan_scoring(ctx: PlanContext) -> Iterator[object]:
    """Yield the plan of each step for each model and student, and after a model's steps its `ScorePlan`."""
    models = [*for_each("models", ModelConfig, _model)(ctx), *for_each("students", ScoredStudentConfig, _student)(ctx)]
    configs = ctx.entries("tasks", TaskConfig)
    for model in models:
        tasks = {}
        for task in ctx.plans_of(TaskPlan):
            with ctx.mistakes.noting(f"models.{model.name}"):
                _require_capable(model, task)
                tasks[task.task] = steps = _steps(model, configs[task.task], task, ctx)
                yield from (steps.pretokenize, steps.predict, steps.evaluate)
        yield ScorePlan(model.name, tasks)


def _model(name: str, model: ModelConfig, ctx: PlanContext) -> Iterator[EvaluatedModel]:
    key, is_hosted = f"models.{name}", model.engine == "openai"
    weights = pin_model(key, model, ctx.pins) if model.repo or model.path or is_hosted else None
    if is_hosted:
        tokenizer = None
    elif model.tokenizer:
        tokenizer = plan_tokenizer(f"{key}.tokenizer", model.tokenizer, ctx.pins)
    else:
        tokenizer = (weights and own_tokenizer(weights)) or workspace_tokenizer(ctx)
    yield EvaluatedModel(
        name, model, weights, tokenizer, targets_hash(ctx.root, model.generator) if model.generator else None
    )


def _student(name: str, student: ScoredStudentConfig, ctx: PlanContext) -> Iterator[EvaluatedModel]:
    if not (names := lineage(name, ctx)):
        return
    students = [ctx.entries("students", ScoredStudentConfig)[each] for each in names]
    start = pin_model(f"students.{names[0]}", students[0], ctx.pins)
    base = (start.base or start.origin) if saves_adapter(students) else None
    trained = ModelRef(Pinned(f"students.{name}"), loading_of(students), base=base, output=["students", name])
    yield EvaluatedModel(name, ModelConfig(mode=student.mode), trained, tokenizer=None)


def _mode(task: TaskConfig, request: RequestKind, model: ModelConfig) -> Mode:
    if request == "documents":
        return "raw"
    if request != "lm_eval":
        return model.mode or task.mode
    # lm-eval applies no template unless asked. A student follows the task in that, to be comparable with its base.
    if model.mode in ("chat", "raw", "plain"):
        return "chat" if model.mode == "chat" else "raw"
    if task.mode not in ("chat", "train"):
        return "raw"
    return "train" if model.mode == "train" else task.mode


def _job(task: TaskConfig, request: RequestKind, score: str) -> Job | None:
    if request == "lm_eval":
        return None
    if request != "generate":
        return Job("rolling" if request == "documents" else "likelihood")
    limit = task.max_new_tokens or task.max_plain_tokens or SCORERS[score].max_new_tokens
    return Job("generate", limit, task.stop, task.for_count(task.samples), task.samples)


def _require_capable(model: EvaluatedModel, task: TaskPlan) -> None:
    """Refuse a task that asks for what the model's engine cannot give."""
    where, is_hosted = f"models.{model.name}: tasks.{task.task}", model.settings.engine == "openai"
    needs_likelihoods = task.lm_eval.needs_likelihoods if task.lm_eval else task.request != "generate"
    if needs_likelihoods and is_hosted:
        raise KilnError(
            f"{where} is scored by likelihood, which a server with engine openai does not give. "
            "Use engine vllm or transformers."
        )
    if needs_likelihoods and not model.weights:
        raise KilnError(f"{where} is scored by likelihood, which needs weights. Set repo or path.")
    if is_hosted and task.lm_eval and task.lm_eval.starts_answers:
        raise KilnError(
            f"{where} starts each answer for the model (gen_prefix), which engine openai cannot do. "
            "Use engine vllm or transformers."
        )


def _steps(model: EvaluatedModel, task: TaskConfig, plan: TaskPlan, ctx: PlanContext) -> TaskSteps:
    score, trained_with = choose("score", task.score, SCORERS), ctx.section("template", TemplateConfig)
    job, mode = _job(task, plan.request, score), _mode(task, plan.request, model.settings)
    template = trained_with if mode == "train" else TemplateConfig(date=trained_with.date)
    generates, is_student = job is None or job.kind == "generate", bool(model.weights and model.weights.output)
    borrows_template = mode == "train" and not (is_student or template.jinja)
    pretokenize = PretokenizePlan(
        model=model.name,
        task=plan.task,
        tokenizer=model.tokenizer,
        training_tokenizer=workspace_tokenizer(ctx) if borrows_template else None,
        mode=mode,
        template=template.with_args(task.template_args | model.settings.template_args),
        request=plan.request,
        answer_prefix=task.answer_prefix,
        max_new_tokens=job.max_new_tokens if job and generates else None,
        private=task.private,
        as_messages=model.settings.engine == "openai",
        own_limits=OwnLimits.of(task, score) if job and generates else OwnLimits(),
    )
    predict = PredictPlan(
        model=model.name,
        task=plan.task,
        weights=model.weights,
        tokenizer=model.tokenizer,
        job=job,
        too_long=task.too_long,
        generator=model.settings.generator if generates else None,
        generator_code=model.generator_code if generates else None,
        private=task.private,
        seed=task.seed if generates else 0,
        window=task.window,
        max_new_tokens=task.max_new_tokens if generates else None,
        own_sampling=task.chosen if model.settings.engine == "openai" else [],
    )
    scoring = dataclasses.replace(select_keys(ScoringConfig, task), score=score)
    judge = _judge(plan.task, task, ctx)
    evaluate = EvaluatePlan(model.name, plan.task, scoring, task.private, plan.lm_eval, task.metric, judge)
    return TaskSteps(pretokenize, predict, evaluate)
