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
from tokenkiln.prepare.config import FormatPlan, MixConfig, PackConfig
from tokenkiln.prepare.download import DownloadPlan
from tokenkiln.prepare.generate import GeneratePlan
from tokenkiln.training.config import DataPlan, RoundsPlan, TrainingConfig


def plan_rounds(key: str, training: TrainingConfig, data: DataPlan, ctx: PlanContext) -> RoundsPlan:
    """Return what a student's rounds need beside its own settings."""
    shares, teachers = data.mix or ctx.entries("sources", MixConfig), ctx.entries("teachers", TeacherConfig)
    rows = {plan.source: plan.rows for plan in ctx.plans_of(DownloadPlan)}
    writers = {plan.source: plan.writer.model for plan in ctx.plans_of(GeneratePlan) if plan.writer}
    scorers, deciding = {}, list[object]()
    for formatting in ctx.plans_of(FormatPlan):
        source = formatting.source
        teacher = data.teachers.get(source)
        if teacher not in teachers or shares[source].use == "val" or shares[source].weight == 0 or source not in rows:
            continue
        if not formatting.makes_chats or formatting.formatting.train_on == "all":
            raise KilnError(
                f"{key}.on_policy: sources.{source} has no prompts to answer, since all of its text is trained. Name "
                "the student's sources, or give its teacher by source and leave this one out."
            )
        scoring = replace(plan_teacher(teacher, teachers[teacher], ctx), limit=None)
        scorers[source] = plan = LogitsPlan(teacher, source, scoring, formatting_for(scoring, formatting))
        files = scoring.tokenizer and scoring.tokenizer.origin.files
        deciding += [scoring.model.deciding().key_parts, files, scoring.mode, scoring.template_args]
        # The rows may hold text that only the teacher gets.
        deciding += [asdict(scoring.storing), asdict(formatting), asdict(rows[source])]
        if source in writers and not _has_same_weights(writers[source], scoring.model):
            warn(
                f"{key}.on_policy: another model than {plan.teacher} wrote the answers of {source}. If the student "
                "has been trained on those, its rounds pull it towards two models at once."
            )
    return RoundsPlan(scorers, ctx.section("pack", PackConfig), digest(deciding))


def _has_same_weights(first: ModelRef, second: ModelRef) -> bool:
    return first.deciding().key_parts[:2] == second.deciding().key_parts[:2]
