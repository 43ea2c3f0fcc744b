"""The plans for each task, and for each model on each task."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tokenkiln.config import plans, schema
from tokenkiln.config.schema import project
from tokenkiln.evaluation.scorers import SCORERS
from tokenkiln.rows.templates import required_columns
from tokenkiln.stages.configure.harness import plan_harness
from tokenkiln.stages.configure.pins import Pins
from tokenkiln.util.errors import KilnError, choose

PlanRows = Callable[[str, schema.Rows, list[list[str]], dict[str, str]], plans.RowsPlan]


@dataclass(frozen=True)
class Contestant:
    """A model or a student."""

    name: str
    settings: schema.Model
    weights: plans.ModelPlan | None
    tokenizer: plans.TokenizerPlan | None  # None: the workspace's own
    is_student: bool = False
    generator_code: str | None = None


class TaskPlanner:
    def __init__(self, name: str, params: schema.Params, root: Path, pins: Pins) -> None:
        self._name, self._key, self._params, self._task = name, f"tasks.{name}", params, params.tasks[name]
        self._score = choose("score", self._task.score, SCORERS)
        self._harness = plan_harness(self._key, self._task, root, pins) if self._task.lm_eval else None
        self._request: plans.RequestKind = "lm_eval" if self._harness else SCORERS[self._score].request

    def task_plan(self, plan_rows: PlanRows) -> plans.TaskPlan:
        key, task, items = self._key, self._task, project(schema.Items, self._task)
        if self._harness:
            models = [
                *self._params.models.values(),
                *(schema.Model(mode=s.mode) for s in self._params.students.values()),
            ]
            chat = any(model.engine == "openai" or self._mode(model) != "raw" for model in models)
            return plans.TaskPlan(
                self._name, None, None, items, "lm_eval", False, harness=self._harness.plan, chat=chat
            )
        columns, shots = required_columns(key, items, self._request), None
        if task.fewshot and task.fewshot_from:
            shots = plan_rows(f"{key}.fewshot_from", task.fewshot_from, columns, {})
        rows = plan_rows(key, task, columns, task.fields)
        return plans.TaskPlan(self._name, rows, shots, items, self._request, task.private, self._score == "tool_call")

    def _mode(self, model: schema.Model) -> schema.Mode:
        if self._request == "documents":
            return "raw"
        if not self._harness:
            return model.mode or self._task.mode
        # lm-eval applies no template unless asked. A student follows the task in that, to be comparable with its base.
        if model.mode in ("chat", "raw", "plain"):
            return "chat" if model.mode == "chat" else "raw"
        if self._task.mode not in ("chat", "train"):
            return "raw"
        return "train" if model.mode == "train" else self._task.mode

    def _job(self) -> plans.Job | None:
        task = self._task
        if self._harness:
            return None
        if self._request != "generate":
            return plans.Job("rolling" if self._request == "documents" else "likelihood")
        limit = task.max_new_tokens or SCORERS[self._score].max_new_tokens
        return plans.Job("generate", limit, task.stop, task.for_count(task.samples), task.samples)

    def _require_served(self, candidate: Contestant) -> None:
        key, harness, is_server = f"models.{candidate.name}", self._harness, candidate.settings.engine == "openai"
        needs_likelihoods = harness.needs_likelihoods if harness else self._request != "generate"
        if needs_likelihoods and is_server:
            raise KilnError(
                f"{key}: {self._key} is scored by likelihood, which a server with engine openai does not give. "
                "Use engine vllm or transformers."
            )
        if needs_likelihoods and not candidate.weights:
            raise KilnError(f"{key}: {self._key} is scored by likelihood, which needs weights. Set repo or path.")
        if is_server and harness and harness.starts_answers:
            raise KilnError(
                f"{key}: {self._key} starts each answer for the model (gen_prefix), which engine openai cannot do. "
                "Use engine vllm or transformers."
            )

    def steps(self, candidate: Contestant, training: schema.Template, lender: plans.TokenizerPlan) -> plans.TaskSteps:
        """`training` and `lender` are the workspace's template and tokenizer, for mode train."""
        self._require_served(candidate)
        task, model, job, mode = self._task, candidate.settings, self._job(), self._mode(candidate.settings)
        template = training if mode == "train" else schema.Template(date=training.date)
        generates = job is None or job.kind == "generate"
        borrows = mode == "train" and not (candidate.is_student or template.jinja)
        pretokenize = plans.PretokenizePlan(
            model=candidate.name,
            task=self._name,
            tokenizer=candidate.tokenizer,
            training_tokenizer=lender if borrows else None,
            mode=mode,
            template=dataclasses.replace(template, args=template.args | task.template_args | model.template_args),
            request=self._request,
            answer_prefix=task.answer_prefix,
            max_new_tokens=job.max_new_tokens if job and generates else None,
            private=task.private,
            as_messages=model.engine == "openai",
        )
        predict = plans.PredictPlan(
            model=candidate.name,
            task=self._name,
            weights=candidate.weights,
            tokenizer=candidate.tokenizer,
            job=job,
            too_long=task.too_long,
            generator=model.generator if generates else None,
            generator_code=candidate.generator_code if generates else None,
            private=task.private,
            seed=task.seed if generates else 0,
            window=task.window,
        )
        scoring = dataclasses.replace(project(schema.Scoring, task), score=self._score)
        harness = self._harness.plan if self._harness else None
        evaluate = plans.EvaluatePlan(candidate.name, self._name, scoring, task.private, harness, task.metric)
        return plans.TaskSteps(pretokenize, predict, evaluate)
