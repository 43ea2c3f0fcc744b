"""The `train` stage: fine-tune or distil one student. `loop.py` does the work, since planning must not need torch.

Trained weights are found by a hash of all that they were made from. DVC does not know which student starts from which,
and may run their stages in any order. So a stage takes the student that it starts from wherever that is stored, or else
trains it first, and leaves it under data/.work for that student's own stage to find. Each on-policy round is such a
student too, and starts from the round before it.
"""

import dataclasses
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

from tokenkiln.chat.config import TemplateConfig
from tokenkiln.chat.tokenizer_stage import require_workspace_vocabulary
from tokenkiln.core.artifact import AnyArtifact, open_if_present, write_artifact
from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import KilnError, choose
from tokenkiln.core.files import digest, link_or_copy, to_json
from tokenkiln.core.ownership import named_files
from tokenkiln.core.result_cache import cached_results
from tokenkiln.core.settings import select_keys
from tokenkiln.core.stage import PlanContext, Stage, for_each
from tokenkiln.core.terminal import say
from tokenkiln.evaluation.config import lineage, loading_of, saves_adapter
from tokenkiln.models.pinning import adapter_base, own_tokenizer, pin_model
from tokenkiln.preparation.records import SPLITS, Packed, PackedData
from tokenkiln.training.assign import Assigned, hash_of_split, plan_data, teacher_rows
from tokenkiln.training.config import StudentConfig, TrainingConfig, TrainPlan
from tokenkiln.training.losses import LOSSES
from tokenkiln.training.records import METRICS, REFERENCE, StudentManifest, TrainedStudent
from tokenkiln.training.rounds import plan_rounds

_SAID = ("val_loss", "val_kl", "top_k", "val_accuracy", "val_margin")
_KEPT = "retired-students"  # below data/.work/resume, where `cached_results` looks too


def _plan(name: str, student: StudentConfig, ctx: PlanContext) -> Iterator[TrainPlan]:
    if not (names := lineage(name, ctx)):
        return
    students, key = ctx.entries("students", StudentConfig), f"students.{names[0]}"
    first, plan = students[names[0]], None
    model, base_name = pin_model(key, first, ctx.pins), None
    if first.lora is not None:
        # The new adapter's config must name the base model, even if the student starts from another adapter.
        base = adapter_base(key, first.path, ctx.pins) if model.base and first.path else first
        base_name = base.repo or base.path
    require_workspace_vocabulary(key, own_tokenizer(model), ctx)
    for count, each in enumerate(names, 1):
        so_far, training = [students[earlier] for earlier in names[:count]], select_keys(TrainingConfig, students[each])
        data = plan_data(students[each], ctx)
        plan = TrainPlan(
            student=each,
            model=dataclasses.replace(model, loading=loading_of(so_far)),
            tokenizer=own_tokenizer(model),
            training=dataclasses.replace(training, divergence=choose("divergence", training.divergence, LOSSES)),
            template=ctx.section("template", TemplateConfig),
            base_name=base_name,
            data=data,
            saves_adapter=saves_adapter(so_far),
            start=plan,
            rounds=plan_rounds(f"students.{each}", data, plan, ctx) if training.on_policy else None,
        )
    assert plan
    yield plan


class _Lineage:
    """The trained weights of one run's student, and of those that it starts from."""

    def __init__(self, student: str, ctx: RunContext) -> None:
        self._student, self._ctx = student, ctx

    @cached_property
    def _assigned(self) -> Assigned:
        return Assigned(self._ctx.input("assigned", self._student))

    def data_of(self, plan: TrainPlan) -> PackedData:
        """Return a student's own mix, or else the pack."""
        if plan.data.mix:
            return self._assigned.open(self._assigned.mix_of(plan), self._ctx)
        return Packed(self._ctx.input("packed"))

    def key(self, plan: TrainPlan) -> str:
        """Return the hash of a student's settings and data, and of those before it. No student's name is in it."""
        ctx, earlier = self._ctx, plan.before
        if plan.data.mix:
            tokens = [self._assigned.mix_of(plan).key]
        else:
            tokens = [hash_of_split(Packed(ctx.input("packed")), split) for split in SPLITS]
        tokenizer = AnyArtifact(ctx.input("tokenizer")).manifest.checksum
        settings = STAGE.stored_plan(plan.nameless(), ctx.root)
        rounds = plan.rounds and plan.rounds.key
        return digest(
            [settings, tokens, tokenizer, teacher_rows(plan.data, ctx), rounds, earlier and self.key(earlier)]
        )

    def kept(self, key: str) -> Path:
        """Return the folder for a trained student that is not yet in its place."""
        return self._ctx.work / "resume" / _KEPT / key[:32]

    def forget(self, key: str) -> None:
        """Delete a `kept` student."""
        shutil.rmtree(self.kept(key))
        with suppress(OSError):  # it holds others
            self.kept(key).parent.rmdir()

    def fetch(self, key: str) -> bool:
        """Put the student with this hash into its `kept` folder, if any workspace, cache or remote has it."""
        if _is_whole(self.kept(key), key):
            return True
        beside = dataclasses.replace(self._ctx, scratch=self.kept(key).parent.parent)
        found = cached_results(self._ctx, ("students", self._student), StudentManifest)
        return any(each.manifest.made_from == key and each.restore(beside, (_KEPT, key[:32])) for each in found)

    def train(self, plan: TrainPlan) -> None:
        """Train a student into its `kept` folder."""
        from tokenkiln.training.loop import train

        key = self.key(plan)
        with self._start_of(plan) as earlier:
            train(plan, self._ctx, self.data_of(plan), earlier, key, self.kept(key))

    @contextmanager
    def _start_of(self, plan: TrainPlan) -> Iterator[TrainedStudent | None]:
        """Yield the trained student that a plan starts from, if it has one."""
        if not (earlier := plan.before):
            yield None
            return
        key, place = self.key(earlier), self._ctx.input("students", earlier.student)
        if _is_whole(place, key):
            yield TrainedStudent(place)
            return
        was_kept = self.kept(key).exists()
        if not (is_found := self.fetch(key)):
            if earlier.student != plan.student:
                say(f"train {plan.student}: it starts from {earlier.student}, which is trained first")
            self.train(earlier)
        yield TrainedStudent(self.kept(key))
        is_awaited = earlier.student != plan.student and (was_kept or not is_found)  # by that student's own stage
        if not is_awaited:
            self.forget(key)


def _is_whole(folder: Path, key: str) -> bool:
    """Say whether a folder holds the undamaged student with this hash."""
    student = open_if_present(TrainedStudent, folder)
    with suppress(KilnError):
        if student and student.manifest.made_from == key:
            TrainedStudent(folder).check()
            return True
    return False


def hash_of_inputs(plan: TrainPlan, ctx: RunContext) -> str:
    """Return the hash of a student's settings and data, which its manifest has as `made_from`."""
    return _Lineage(plan.student, ctx).key(plan)


def _run(plan: TrainPlan, ctx: RunContext) -> None:
    students = _Lineage(plan.student, ctx)
    key = students.key(plan)
    is_asked_again = (ctx.dvc_run and ctx.dvc_run.repeats_work) or named_files(ctx.output("students", plan.student))
    # One that a later student's stage has just trained is the very one that the later student started from.
    was_trained = _is_whole(students.kept(key), key) or (not is_asked_again and students.fetch(key))
    if not was_trained:
        students.train(plan)
    manifest = _put_in_place(plan, students.data_of(plan), TrainedStudent(students.kept(key)), ctx)
    students.forget(key)
    figures = manifest.metrics()
    said = f"steps {manifest.steps:,}, sequences a step {manifest.rows_per_step:,}"
    said += "".join(f", {name} {figures[name]:.4g}" for name in _SAID if name in figures)
    before = "trained before on these settings and data, " if was_trained else ""
    say(f"train {plan.student}: {before}{said} → {ctx.shown('students', plan.student)}")


def _put_in_place(plan: TrainPlan, data: PackedData, trained: TrainedStudent, ctx: RunContext) -> StudentManifest:
    """Write a trained student's artifact. One with its own mix is first measured on every source's validation rows."""
    manifest, packed = trained.manifest, Packed(ctx.input("packed"))
    own_rows = data.manifest.splits["val"].examples // (2 if plan.data.has_pairs else 1)
    lacks_rows = own_rows < packed.manifest.splits["val"].examples
    if (lacks_rows or manifest.measured_on) and manifest.measured_on != hash_of_split(packed, "val"):
        from tokenkiln.training.loop import measure

        manifest.val_loss, manifest.val_loss_by_source = measure(plan, ctx, trained, packed)
        manifest.measured_on = hash_of_split(packed, "val")
    with write_artifact(ctx, "students", plan.student) as draft:
        (draft.path / METRICS).write_bytes(to_json(manifest.metrics()))
        for name in manifest.files.keys() - {METRICS}:
            (draft.path / name).parent.mkdir(parents=True, exist_ok=True)
            link_or_copy(trained.path / name, draft.path / name)  # a kill before the manifest loses nothing
            draft.checksums[name] = manifest.files[name]
        draft.manifest = manifest
    return manifest


STAGE: Stage[TrainPlan] = Stage(
    name="train",
    version=5,
    folder="students",
    per=("student",),
    plan_type=TrainPlan,
    plans=for_each("students", StudentConfig, _plan),
    run=_run,
    optional_outputs=(REFERENCE,),
    model_work=("*",),
)
