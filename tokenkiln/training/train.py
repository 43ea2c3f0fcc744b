"""The `train` stage: fine-tune or distil one student. `loop.py` does the work, since planning must not need torch."""

import dataclasses
from collections.abc import Iterator

from tokenkiln.chat.config import TemplateConfig
from tokenkiln.chat.tokenizer_stage import require_workspace_vocabulary
from tokenkiln.core.artifact import AnyArtifact
from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import choose
from tokenkiln.core.files import digest
from tokenkiln.core.ownership import named_files
from tokenkiln.core.result_cache import cached_results
from tokenkiln.core.settings import select_keys
from tokenkiln.core.stage import PlanContext, Stage, for_each
from tokenkiln.core.terminal import say
from tokenkiln.distill.assign import shards_hash
from tokenkiln.distill.shards import TeacherLogits
from tokenkiln.models.pinning import adapter_base, own_tokenizer, pin_model
from tokenkiln.prepare.records import Packed
from tokenkiln.training.config import StudentConfig, TrainingConfig, TrainPlan
from tokenkiln.training.losses import LOSSES
from tokenkiln.training.records import StudentManifest


def _plan(name: str, student: StudentConfig, ctx: PlanContext) -> Iterator[TrainPlan]:
    key, training = f"students.{name}", select_keys(TrainingConfig, student)
    model, base_name = pin_model(key, student, ctx.pins), None
    if student.lora is not None:
        # The new adapter's config must name the base model, even if the student starts from another adapter.
        base = adapter_base(key, student.path, ctx.pins) if model.base and student.path else student
        base_name = base.repo or base.path
    require_workspace_vocabulary(key, own_tokenizer(model), ctx)
    yield TrainPlan(
        student=name,
        model=model,
        tokenizer=own_tokenizer(model),
        training=dataclasses.replace(training, divergence=choose("divergence", training.divergence, LOSSES)),
        template=ctx.section("template", TemplateConfig),
        base_name=base_name,
    )


def _run(plan: TrainPlan, ctx: RunContext) -> None:
    made_from = hash_of_inputs(plan, ctx)
    is_asked_again = (ctx.dvc_run and ctx.dvc_run.repeats_work) or named_files(ctx.output("students", plan.student))
    if not is_asked_again and _restore(plan, ctx, made_from):
        say(f"train {plan.student}: trained before on these settings and data → {ctx.shown('students', plan.student)}")
        return
    from tokenkiln.training.loop import train

    train(plan, ctx, made_from)


def hash_of_inputs(plan: TrainPlan, ctx: RunContext) -> str:
    """Return the hash of a student's settings and data, which its manifest has as `made_from`."""
    packed, teacher = Packed(ctx.input("packed")).manifest, plan.training.teacher
    sources = packed.sources if teacher else []
    shards = [shards_hash(TeacherLogits(ctx.input("logits", str(teacher), source.name))) for source in sources]
    tokenizer = AnyArtifact(ctx.input("tokenizer")).manifest
    return digest([STAGE.stored_plan(plan, ctx.root), packed.checksum, tokenizer.checksum, shards])


def _restore(plan: TrainPlan, ctx: RunContext, made_from: str) -> bool:
    """Take the student from an earlier run that DVC has lost sight of, as on the other side of a merge."""
    parts = ("students", plan.student)
    for earlier in cached_results(ctx, parts, StudentManifest, any_name=False):
        if earlier.manifest.made_from == made_from and earlier.restore(ctx, parts):
            return True
    return False


STAGE: Stage[TrainPlan] = Stage(
    name="train",
    version=3,
    folder="students",
    per=("student",),
    plan_type=TrainPlan,
    plans=for_each("students", StudentConfig, _plan),
    run=_run,
    model_work=("*",),
)
