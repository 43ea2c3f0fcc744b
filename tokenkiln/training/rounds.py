"""Plan a student's on-policy rounds: which teacher scores its samples of each source."""

from dataclasses import asdict, replace

from tokenkiln.core.errors import KilnError
from tokenkiln.core.files import digest
from tokenkiln.core.stage import PlanContext
from tokenkiln.core.terminal import warn
from tokenkiln.distill.config import TeacherConfig
from tokenkiln.distill.logits import formatting_for, plan_teacher
from tokenkiln.distill.plans import LogitsPlan
from tokenkiln.models.ref import ModelRef
from tokenkiln.preparation.config import FormatPlan, MixConfig, PackConfig
from tokenkiln.preparation.download import DownloadPlan
from tokenkiln.preparation.generate import GeneratePlan
from tokenkiln.training.config import DataPlan, RoundsPlan, TrainPlan


def plan_rounds(key: str, data: DataPlan, start: TrainPlan | None, ctx: PlanContext) -> RoundsPlan:
    """Return what a student's rounds need beside its own settings. `start` is the student that it starts from."""
    teachers = ctx.entries("teachers", TeacherConfig)
    rows = {plan.source: plan.rows for plan in ctx.plans_of(DownloadPlan)}
    scorers, deciding = {}, list[object]()
    for formatting in ctx.plans_of(FormatPlan):
        source = formatting.source
        teacher = data.teachers.get(source)
        if teacher not in teachers or source not in data.asked or source not in rows:
            continue
        if not formatting.makes_chats or formatting.formatting.train_on == "all":
            raise KilnError(
                f"{key}.on_policy: sources.{source} has no prompts to answer, since all of its text is trained. Name "
                "the student's sources, or give its teacher by source and leave this one out."
            )
        scoring = replace(plan_teacher(teacher, teachers[teacher], ctx), limit=None)
        scorers[source] = LogitsPlan(teacher, source, scoring, formatting_for(scoring, formatting))
        files = scoring.tokenizer and scoring.tokenizer.origin.files
        deciding += [scoring.model.deciding().key_parts, files, scoring.mode, scoring.template_args]
        # The rows may hold text that only the teacher gets.
        deciding += [asdict(scoring.storing), asdict(formatting), asdict(rows[source])]
    _warn_of_other_writers(key, [plan.scoring.model for plan in scorers.values() if plan.scoring], start, ctx)
    return RoundsPlan(scorers, ctx.section("pack", PackConfig), digest(deciding))


def _warn_of_other_writers(key: str, teachers: list[ModelRef], start: TrainPlan | None, ctx: PlanContext) -> None:
    """Warn if the student was fine-tuned on another model's answers, which biases its rounds (arXiv 2604.13010)."""
    learnt = set[str]()
    while start:
        shares = start.data.mix or ctx.entries("sources", MixConfig)
        learnt |= {name for name, share in shares.items() if share.use == "train" and share.weight != 0} - {
            *start.data.asked
        }
        start = start.start
    known = [teacher.deciding().key_parts[:2] for teacher in teachers]  # their weights
    for plan in ctx.plans_of(GeneratePlan):
        if plan.source in learnt and plan.writer and plan.writer.model.deciding().key_parts[:2] not in known:
            warn(f"{key}.on_policy: another model than its teacher wrote {plan.source}, which it was trained on.")
