"""The stages, in one table. The runner, `configure`, `status`, `verify` and `clean` all read it.

dvc.yaml has the same stages with their inputs, and a test holds the two together. `configure` is not listed, since it
has no plan: it writes the others' plans. `pretokenize`, `predict` and `evaluate` are the steps of `score`: each has a
plan, a folder and a script, but DVC knows only `score`.
"""

import json
import pkgutil
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec

from tokenkiln.artifacts.site import Site
from tokenkiln.config import plans
from tokenkiln.util.errors import KilnError
from tokenkiln.util.text import withholding


@contextmanager
def running(address: str, plan: object, site: Site) -> Iterator[None]:
    private = getattr(plan, "private", False)
    with site.lock(address), withholding(private):
        try:
            yield
        except Exception as error:
            if not private:
                raise
            # Its text may quote a prompt, as when a user's generator fails to look one up. So may that of its cause.
            frames = "".join(traceback.format_tb(error.__traceback__)[-3:])
            withheld = (
                f"{address}: {type(error).__name__}, whose text is withheld because the task is private.\n{frames}"
            )
            is_safe = isinstance(error, KilnError) or (isinstance(error, OSError) and error.errno)
            shown = error if is_safe else KilnError(withheld)
            try:
                raise shown from None
            finally:
                shown.__context__ = None


@dataclass(frozen=True)
class Stage:
    """`logits` runs per teacher and source, for example: its run `smol-chats` writes data/logits/smol/chats."""

    name: str
    plan: type[plans.Plan]
    function: str  # below tokenkiln.stages. It is imported only when it runs, since some stages need torch
    folder: str  # below data/
    per: tuple[str, ...] = ()  # the fields of its plan that tell its runs apart
    steps: tuple[str, ...] = ()  # the stages that it runs as its parts

    @property
    def module(self) -> str:
        return f"tokenkiln.stages.{self.function.partition(':')[0]}"

    @property
    def outputs(self) -> str:
        """A pattern below data/ that matches the output of every run."""
        return self.folder + "/*" * len(self.per)

    def output(self, plan: plans.Plan) -> tuple[str, ...]:
        """The parts of the path below data/ that this run writes."""
        return (self.folder, *(getattr(plan, field) for field in self.per))

    def run_name(self, plan: plans.Plan) -> str:
        """Empty for a stage that runs only once."""
        return "-".join(self.output(plan)[1:])

    def address(self, plan: plans.Plan) -> str:
        """What DVC calls this run, such as `logits@smol-chats`."""
        return f"{self.name}@{self.run_name(plan)}" if self.per else self.name

    def read_plan(self, site: Site, run_name: str) -> plans.Plan:
        """Return the plan that `configure` wrote for this run of the stage."""
        path = plans.plan_path(self.name, run_name)
        if not (site.root / path).exists():
            raise KilnError(
                f"{path} does not exist. Run `dvc repro`, or try one stage with overrides: "
                f"python -m stages.{self.name} [NAME] key=value"
            )
        try:
            return msgspec.convert(json.loads((site.root / path).read_bytes())["plan"], self.plan)
        except (ValueError, msgspec.ValidationError) as error:
            raise KilnError(f"{path} cannot be read ({error}). Run `dvc repro`, which writes it again.") from None

    def run(self, plan: plans.Plan, site: Site) -> None:
        with running(self.address(plan), plan, site):
            pkgutil.resolve_name(f"tokenkiln.stages.{self.function}")(plan, site)


_TABLE = [
    Stage("tokenizer", plans.TokenizerPlan, "tokenizer:save_tokenizer", "tokenizer"),
    Stage("download", plans.DownloadPlan, "download:download", "raw", ("source",)),
    Stage("generate", plans.GeneratePlan, "generate.run:generate", "generated", ("source",)),
    Stage("format", plans.FormatPlan, "format.run:format_source", "formatted", ("source",)),
    Stage("task", plans.TaskPlan, "task.run:prepare_task", "tasks", ("task",)),
    Stage("pack", plans.PackPlan, "pack.run:pack", "packed"),
    Stage("logits", plans.LogitsPlan, "logits.run:store_logits", "logits", ("teacher", "source")),
    Stage("assign", plans.AssignPlan, "assign:assign", "assigned", ("student",)),
    Stage("train", plans.TrainPlan, "train.run:train", "students", ("student",)),
    Stage("pretokenize", plans.PretokenizePlan, "pretokenize.run:pretokenize", "prompts", ("model", "task")),
    Stage("predict", plans.PredictPlan, "predict.run:predict", "predictions", ("model", "task")),
    Stage("evaluate", plans.EvaluatePlan, "evaluate:evaluate", "eval", ("model", "task")),
    Stage("score", plans.ScorePlan, "score.run:score", "scores", ("model",), ("pretokenize", "predict", "evaluate")),
    Stage("report", plans.ReportPlan, "report.run:report", "report"),
]
STAGES = {stage.name: stage for stage in _TABLE}


def stage_of(plan: plans.Plan) -> Stage:
    return next(stage for stage in _TABLE if isinstance(plan, stage.plan))
