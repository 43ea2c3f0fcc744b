"""The `assign` stage: record the data that a student learns from, so that only a change to that makes it stale.

dvc.yaml cannot name one student's sources, teachers or starting student. So this stage depends on all sources and
teachers, and `train` on its output. A student's own mix is stored here, as an index into its sources.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from hashlib import sha256

import msgspec
import numpy as np

from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.core.artifact import Artifact, Manifest, open_if_present, write_artifact
from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import KilnError
from tokenkiln.core.files import digest, to_json
from tokenkiln.core.stage import PlanContext, Stage, for_each
from tokenkiln.core.terminal import counted, say
from tokenkiln.distill.shards import TeacherLogits
from tokenkiln.evaluation.config import lineage
from tokenkiln.preparation.config import MixConfig, SourceConfig
from tokenkiln.preparation.pack import PackPlan, choose_examples
from tokenkiln.preparation.records import PACK_INDEX, SPLITS, Examples, Packed, PackedData, PackedManifest
from tokenkiln.training.config import DataPlan, StudentConfig, TrainPlan
from tokenkiln.training.mix import Mix

ASSIGNED, MIXES = "teacher_rows.json", "mixes.bin"


@dataclass(frozen=True)
class AssignPlan:
    """The plan of the `assign` stage for one student."""

    student: str
    data: dict[str, DataPlan]  # for each student that it starts from, and last for itself
    pack: PackPlan | None = None  # only if any of them has its own mix


class StoredMix(msgspec.Struct):
    """A student's own mix. Its splits' indexes lie in mixes.bin, one after the other from the entry `first`."""

    shares: dict[str, MixConfig]
    layout: PackedManifest
    first: int
    key: str  # a hash of its content


class AssignedManifest(Manifest, kw_only=True):
    """The manifest of data/assigned/U."""

    mixes: dict[str, StoredMix] = {}  # by student
    # These two are here only to make `train` stale.
    data: list[str] = []
    validation: str = ""


class Assigned(Artifact[AssignedManifest]):
    """The reader of data/assigned/U."""

    manifest_type = AssignedManifest

    def mix_of(self, plan: TrainPlan) -> StoredMix:
        """Return the own mix of this student, or of one that it starts from."""
        stored = self.manifest.mixes.get(plan.student)
        if not stored or stored.shares != plan.data.mix:
            raise KilnError(
                f"{self.path} was made for other sources than students.{plan.student} has now. Run `dvc repro`."
            )
        return stored

    def open(self, stored: StoredMix, ctx: RunContext) -> PackedData:
        """Return the data of one of its mixes."""
        counts = [stored.layout.splits[split].examples for split in SPLITS]
        both = self.copy_of(MIXES, PACK_INDEX, stored.first, stored.first + sum(counts))
        sources = [Examples(ctx.input("formatted", source.name)) for source in stored.layout.sources]
        for examples, source in zip(sources, stored.layout.sources, strict=True):
            if examples.tokens_hash != source.tokens_hash:
                raise KilnError(f"{self.path} was made from other tokens than {examples.path}. Run `dvc repro`.")
        return Mix(stored.layout, dict(zip(SPLITS, np.split(both, counts[:1]), strict=True)), sources)


def plan_data(student: StudentConfig, ctx: PlanContext) -> DataPlan:
    """Return a student's sources, and the teacher of each."""
    sources = ctx.entries("sources", MixConfig)
    mix = sources if student.on_policy else None  # the pack lacks any source that has only prompts
    if student.sources is not None:
        mix = {name: share for name, share in sources.items() if share.use == "val"}
        for name, weight in student.weights.items():
            usual = sources.get(name, MixConfig())  # a source with a mistake has no entry
            mix[name] = MixConfig(weight=weight) if weight is not None or usual.weight == 0 else usual
        mix = {name: mix[name] for name in sources if name in mix}
    if student.loss == "dpo":
        paired = [name for name, source in ctx.entries("sources", SourceConfig).items() if source.has_pairs]
        return DataPlan({name: share for name, share in (mix or sources).items() if name in paired}, has_pairs=True)
    asked = [
        name for name, share in (mix or {}).items() if student.asks(name) and share.use == "train" and share.weight != 0
    ]
    return DataPlan(mix, student.teachers_of(list(mix or sources)), asked)


def _plan(name: str, student: StudentConfig, ctx: PlanContext) -> Iterator[AssignPlan]:
    students = ctx.entries("students", StudentConfig)
    if names := lineage(name, ctx):
        data = {each: plan_data(students[each], ctx) for each in names}
        has_own_mix = any(each.mix for each in data.values())
        yield AssignPlan(name, data, ctx.plans_of(PackPlan)[0] if has_own_mix else None)


def shards_hash(logits: TeacherLogits) -> str:
    """Return a hash of a teacher's shards for one source, whatever the teacher is called."""
    return digest([logits.manifest.files[shard.file].sha256 for shard in logits.manifest.shards])


def teacher_rows(data: DataPlan, ctx: RunContext) -> dict[str, str]:
    """Return a hash of the teacher's shards for each source that has any."""
    stored = {source: TeacherLogits(ctx.input("logits", teacher, source)) for source, teacher in data.teachers.items()}
    return {source: shards_hash(logits) for source, logits in stored.items() if len(logits)}


def hash_of_split(packed: Packed, split: str) -> str:
    """Return a hash of one split of the pack, with the names of the sources in it."""
    manifest = packed.manifest
    files = [manifest.files[name].sha256 for name in sorted(manifest.files) if name.startswith(split)]
    names = [source.name for source in manifest.sources if getattr(source, split).examples]
    return digest([files, names, manifest.seq_len, manifest.strategy])[:32]


def assign(plan: AssignPlan, ctx: RunContext) -> None:
    """Write the own mixes of a student and of those that it starts from, and hashes of all that they learn from."""
    packed = open_if_present(Packed, ctx.input("packed"))  # an earlier release's dvc.yaml may run `pack` later
    own = plan.data[plan.student]
    with write_artifact(ctx, "assigned", plan.student) as draft:
        draft.manifest = manifest = AssignedManifest(validation=hash_of_split(packed, "val") if packed else "")
        (draft.path / ASSIGNED).write_bytes(to_json(teacher_rows(own, ctx)))
        with (draft.path / MIXES).open("wb") as file:
            for student, data in plan.data.items():
                if data.mix:
                    assert plan.pack
                    mix = _own_mix(f"students.{student}", data, plan.pack, ctx)
                    index = np.concatenate([mix.index(split) for split in SPLITS]).tobytes()
                    key = digest([msgspec.to_builtins(mix.manifest), sha256(index).hexdigest()])
                    manifest.mixes[student] = StoredMix(data.mix, mix.manifest, file.tell() // PACK_INDEX.itemsize, key)
                    file.write(index)
                tokens = hash_of_split(packed, "train") if packed and not data.mix else ""
                manifest.data.append(digest([tokens, teacher_rows(data, ctx)]))
    said = " and ".join(dict.fromkeys(own.teachers.values())) or "no teacher"
    if stored := manifest.mixes.get(plan.student):
        train = stored.layout.splits["train"]
        size = counted(train.examples // 2, "pair") if own.has_pairs else counted(train.examples, "example")
        said += f", its own mix of {size} and {train.tokens:,} tokens"
    say(f"assign {plan.student}: {said} → {ctx.shown('assigned', plan.student)}")


def _own_mix(key: str, data: DataPlan, pack: PackPlan, ctx: RunContext) -> Mix:
    """Clean, split and mix as `pack` does, with every other source at weight 0. That moves no validation row."""
    tokenizer, shares = Tokenizer(ctx.input("tokenizer")), data.mix or {}
    plan = replace(pack, sources={name: shares.get(name, MixConfig(weight=0)) for name in pack.sources})
    if data.has_pairs:  # no answer may lie across two sequences
        plan = replace(plan, pack=replace(plan.pack, strategy="best_fit"))
    corpus, chosen = choose_examples(plan, ctx, tokenizer, only=shares, asked=data.asked, for_pairs=data.has_pairs)
    if not len(chosen["train"]):
        raise KilnError(f"{key}.sources: no training example is left. See `tokenkiln show --dropped`, and its weights.")
    is_own = np.array([name in shares for name in corpus.names])[corpus.source]
    chosen, layout = {split: own[is_own[own]] for split, own in chosen.items()}, pack.pack
    if data.has_pairs:  # each rejected answer follows its chosen one, and the trainer makes the rows
        chosen = {split: np.column_stack([own, own + 1]).ravel() for split, own in chosen.items()}
        layout = replace(layout, strategy="concat", shuffle=False)
    return Mix.of(corpus, chosen, list(shares), layout, tokenizer)


STAGE = Stage(
    name="assign",
    version=2,
    folder="assigned",
    per=("student",),
    plan_type=AssignPlan,
    plans=for_each("students", StudentConfig, _plan),
    run=assign,
)
