"""The `logits` stage: store a teacher's top-k distributions for one source.

The teacher scores its view of the source (`viewing.py`). Shards that exist anywhere already are reused (`reuse.py`),
and only the others are computed. If the view is not the student's examples, or end tokens are to be merged, those
shards are kept in own/ and projected onto the student's targets (`projecting.py`).
"""

import dataclasses
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from tokenkiln.chat.same_tokenizer import require_same_tokenizer
from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.chat.tokenizer_stage import require_workspace_vocabulary
from tokenkiln.core.artifact import Draft, FileSum, draft_artifact, write_artifact
from tokenkiln.core.context import RunContext
from tokenkiln.core.errors import KilnError
from tokenkiln.core.files import link_or_copy
from tokenkiln.core.settings import select_keys
from tokenkiln.core.stage import PlanContext, Stage, for_each
from tokenkiln.core.terminal import counted, progress, say, size, tally, warn
from tokenkiln.distill.config import TeacherConfig, TopKConfig
from tokenkiln.distill.estimate import estimate_pass, save_rate
from tokenkiln.distill.plans import LogitsPlan, TeacherPlan
from tokenkiln.distill.projecting import ShardProjection, take_earlier
from tokenkiln.distill.reuse import PartialShards, ShardReuse
from tokenkiln.distill.shard_parts import ShardInput
from tokenkiln.distill.sharding import EXAMPLE_KEYS, salt_of
from tokenkiln.distill.shards import OWN, VIEW, LeftOutManifest, Shard, ShardEntry, TeacherLogits, TeacherManifest
from tokenkiln.distill.verify import verify_logits
from tokenkiln.distill.view import TeacherView
from tokenkiln.distill.viewing import Render, Viewing, teachers_view
from tokenkiln.models.engine import Engine, Probe
from tokenkiln.models.open import open_engine
from tokenkiln.models.pinning import as_first_pinned, own_tokenizer, pin_model
from tokenkiln.models.versions import installed_versions
from tokenkiln.preparation.config import FormatPlan, LearnerConfig, MixConfig
from tokenkiln.preparation.records import Examples


def plan_teacher(name: str, teacher: TeacherConfig, ctx: PlanContext) -> TeacherPlan:
    """Pin a teacher, and return its settings."""
    model = pin_model(f"teachers.{name}", teacher, ctx.pins)
    tokenizer, storing = own_tokenizer(model), select_keys(TopKConfig, teacher)
    if teacher.path:
        model = as_first_pinned(teacher.path, model, ctx.pins)
    return TeacherPlan(
        model, tokenizer, storing, teacher.limit, teacher.shard_rows, teacher.mode, teacher.template_args
    )


def _plan(name: str, teacher: TeacherConfig, ctx: PlanContext) -> Iterator[LogitsPlan]:
    scoring, sources = plan_teacher(name, teacher, ctx), ctx.entries("sources", MixConfig)
    covered = teacher.sources
    if covered is None:
        covered = [source for source in sources if sources[source].weight != 0]
        for student in ctx.entries("students", LearnerConfig).values():
            own = [source for source, weight in student.weights.items() if weight != 0]
            covered += [source for source, its in student.teachers_of(own).items() if its == name]
    if covered and not scoring.has_own_view:
        require_workspace_vocabulary(f"teachers.{name}", scoring.tokenizer, ctx, scoring.way_to_own_view)
    formats = {plan.source: plan for plan in ctx.plans_of(FormatPlan)}
    for source in sources:
        if source in covered and source in formats:  # a source with a mistake has no plan
            yield LogitsPlan(name, source, scoring, formatting_for(scoring, formats[source]))
        else:
            yield LogitsPlan(name, source, None)


def formatting_for(scoring: TeacherPlan, plan: FormatPlan) -> FormatPlan | None:
    """Return the settings that give a source's chats again, or None if the teacher has no use for its chats."""
    if plan.formatting.has_teacher_only and scoring.storing.positions == "all":
        raise KilnError(
            f"{scoring.model.origin.key}.positions: all describes the student's very tokens, but "
            f"sources.{plan.source}.teacher_only gives the teacher others. Remove one, or name the teacher's sources."
        )
    if not (scoring.has_own_view or plan.formatting.has_teacher_only):
        return None
    return plan.unchecked()


def store_logits(plan: LogitsPlan, ctx: RunContext, render: Render | None = None) -> None:
    """Gather or compute every shard of one teacher for one source, and write them. `render` is for `teachers_view`."""
    parts, label = ("logits", plan.teacher, plan.source), f"logits {plan.teacher}-{plan.source}"
    if not plan.scoring or (examples := Examples(ctx.input("formatted", plan.source))).manifest.is_only_prompts:
        with write_artifact(ctx, *parts) as draft:
            draft.manifest = LeftOutManifest()
        say(f"{label}: this teacher leaves the source out → {ctx.shown(*parts)}")
        return
    with teachers_view(plan, ctx, examples, render) as viewing:
        reuse = ShardReuse(plan, ctx, viewing)
        reuse.partial_shards.begin(viewing.plan.storing)
        reuse.gather(label)
        computed = reuse.missing()
        for _ in range(2):  # the second time only if an earlier shard turns out to be damaged
            if inputs := reuse.missing():
                probes = _stored_probes(reuse) if plan.scoring.model.serving else []
                _compute(label, inputs, viewing, ctx, reuse.partial_shards, probes)
            reuse.complete()
        with write_artifact(ctx, *parts) as draft:
            if viewing.pair:
                made = _write_projected(draft, plan, ctx, viewing, reuse, examples)
            else:
                made = _write_own(draft, viewing, reuse)
    shutil.rmtree(reuse.partial_shards.path)
    n_bytes = sum(file.bytes for file in made.files.values())
    say(
        f"{label}: {counted(made.targets, 'target')} in {counted(len(reuse.inputs), 'shard')} ({len(computed)} "
        f"computed), mass covered {made.mass:.2%}, teacher's loss {made.loss:.3f}, "
        f"{made.shard_bytes_per_target:.1f} bytes a target, {size(n_bytes)} → {ctx.shown(*parts)}"
    )
    if made.without_row:
        share = 1 - made.taught_targets / made.targets
        tell = warn if share > 0.5 else say
        tell(f"{label}: {share:.1%} of the targets have no row, and take cross-entropy ({tally(made.without_row)})")


def _write_own(draft: Draft, viewing: Viewing, reuse: ShardReuse) -> TeacherManifest:
    """Fill a draft with the shards that the teacher has computed."""
    made = _write_shards(draft, reuse.inputs, reuse.partial_shards, viewing.plan, viewing.sequences, viewing.vocab_size)
    (draft.path / EXAMPLE_KEYS).write_bytes(reuse.example_keys.tobytes())
    made.salt = salt_of(viewing.plan, viewing.vocab_size).decode()
    made.same_under = viewing.same_under or msgspec.UNSET
    return made


def _write_projected(
    draft: Draft, plan: LogitsPlan, ctx: RunContext, viewing: Viewing, reuse: ShardReuse, examples: Examples
) -> TeacherManifest:
    """Fill a draft with the teacher's own shards and its view, and with the student's shards that are made of those."""
    assert plan.scoring
    with draft_artifact(draft.path / OWN, draft.path / f"{OWN}.draft", "logits") as own_draft:
        own = _write_own(own_draft, viewing, reuse)
    draft.checksums |= {f"{OWN}/{name}": checksum for name, checksum in own.files.items()}
    vocab_size = Tokenizer(ctx.input("tokenizer")).vocab_size_for(examples.tokens)
    projection = ShardProjection(
        TeacherLogits(draft.path / OWN, verify=False), viewing, examples, plan.scoring, vocab_size
    )
    inputs = projection.inputs
    take_earlier({shard_input.file for shard_input in inputs}, reuse.partial_shards, ctx, plan)
    projection.store(reuse.partial_shards, f"logits {plan.teacher}-{plan.source}")
    if viewing.sequences is not examples:
        shutil.copytree(viewing.sequences.path, draft.path / VIEW)
    made = _write_shards(draft, inputs, reuse.partial_shards, plan.scoring, examples, vocab_size)
    made.without_row = made.without_row or {}
    return made


def _write_shards(
    draft: Draft, inputs: list[ShardInput], stored: PartialShards, plan: TeacherPlan, examples: Examples, vocab: int
) -> TeacherManifest:
    for name in {shard_input.file for shard_input in inputs}:
        link_or_copy(stored.shards[name], draft.path / name)  # a kill before the manifest loses none
        draft.checksums[name] = FileSum(stored.shards[name].stat().st_size, stored.checksum(name))
    draft.manifest = made = _summarise(draft.path, inputs, plan, examples, vocab)
    made.libraries = stored.libraries
    return made


def _stored_probes(reuse: ShardReuse) -> list[Probe]:
    """Return the distinct probes in this run's shards and in all earlier results, for a server to agree with."""
    found = [*(Shard(path).facts.probe for _, path in sorted(reuse.partial_shards.shards.items())), *reuse.probes]
    distinct: list[Probe] = []
    for probe in found:
        if isinstance(probe, Probe) and probe not in distinct:
            distinct.append(probe)
    return distinct


def _compute(
    label: str,
    inputs: list[ShardInput],
    viewing: Viewing,
    ctx: RunContext,
    partial_shards: PartialShards,
    probes: list[Probe],
) -> None:
    from tokenkiln.distill.compute import ShardMaker, shard_job
    from tokenkiln.models.loading import pick_device
    from tokenkiln.models.ray import run_on_ray

    plan = dataclasses.replace(viewing.plan, model=viewing.plan.model.deciding())
    runtime, vocab_size = ctx.runtime, viewing.vocab_size
    if not (runtime.uses_ray or plan.model.serving):
        pick_device(runtime.device)

    def sink(shard_input: ShardInput, content: bytes) -> None:
        partial_shards.add(shard_input.file, content)
        advance(len(shard_input.tokens))

    with open_engine(plan.model, ctx, viewing.tokenizer) as engine:
        largest = max(int(shard_input.tokens.max()) for shard_input in inputs)
        if viewing.in_students_ids:
            _require_known_tokens(plan, viewing.tokenizer, largest, ctx)
        _require_room(label, engine, inputs, viewing)
        on_ray = runtime.uses_ray and not plan.model.serving
        if not on_ray:
            engine.start(min(plan.storing.top_k, vocab_size), probes).report(label)
            engine.require_known_ids(largest)
        partial_shards.note(installed_versions() if on_ray else engine.setup.libraries)
        start = time.monotonic()
        with progress(label, sum(len(shard_input.tokens) for shard_input in inputs), "tokens") as advance:
            if on_ray:
                job = partial(shard_job, plan.storing, vocab_size)
                for shard_input, content, _ in run_on_ray(label, plan.model, ctx, job, inputs, ShardInput.described):
                    sink(shard_input, content)
            else:
                ShardMaker(engine, plan.storing, vocab_size).run(inputs, sink)
        save_rate(plan.model, runtime, sum(len(shard_input.tokens) for shard_input in inputs), time.monotonic() - start)


def _require_room(label: str, engine: Engine, inputs: list[ShardInput], viewing: Viewing) -> None:
    """Refuse a sequence that is longer than the teacher's context."""
    for shard_input in inputs:
        if (lengths := np.diff(shard_input.offsets)).max() <= engine.context:
            continue
        whose, remedy = "", f"Set format.max_tokens to {engine.context} or less"
        if isinstance(viewing.sequences, TeacherView):
            whose, remedy = " as the teacher reads it", "Shorten that row, or leave it out with the source's where"
        raise KilnError(
            f"{label}: row {shard_input.rows[lengths.argmax()]} has {lengths.max():,} tokens{whose}, and the "
            f"teacher's context is {engine.context:,}. {remedy}{engine.longer_context}."
        )


def _require_known_tokens(plan: TeacherPlan, tokenizer: Tokenizer, largest: int, ctx: RunContext) -> None:
    """Refuse data with an id that the teacher was never trained on. A padded embedding would take it, and give noise.

    `largest` is the data's largest id.
    """
    from tokenkiln.models.loading import load_config

    key, folder = plan.model.origin.key, ctx.locate_model(plan.model.base or plan.model.origin, weights=False)
    size = load_config(plan.model, folder).get_text_config().vocab_size
    own = require_same_tokenizer(tokenizer, plan.tokenizer, size, ctx, key, plan.way_to_own_view)
    gained = tokenizer.manifest.turn_tokens or []
    # Without a tokenizer, nothing tells a padded embedding's last rows from trained ones.
    known = own.vocab_size if own else min(size, tokenizer.vocab_size - len(gained))
    if largest < known:
        return
    token = tokenizer.decode([largest])
    if token in gained:
        cause = "It was added so that a student can stop. Set tokenizer.add_special_tokens: [] to spell it in pieces"
    else:
        cause = "Leave it out of tokenizer.add_special_tokens, if it is there"
    raise KilnError(
        f"{key}: the data holds {token!r}, which its tokenizer lacks. {cause}. Or use a template or a teacher that "
        "fits the tokenizer, or let this teacher write answers with a source's generate."
    )


def _summarise(
    folder: Path, inputs: list[ShardInput], plan: TeacherPlan, examples: Examples, vocab: int
) -> TeacherManifest:
    facts = [Shard(folder / shard_input.file).facts for shard_input in inputs]
    taught, without_row = sum(fact.targets for fact in facts), Counter[str]()
    mass: dict[str, float] = {}
    for fact in facts:
        without_row.update(fact.without_row)
        for k, covered in fact.mass.items():
            mass[k] = mass.get(k, 0) + covered
    coverage = {k: round(total / max(taught, 1), 6) for k, total in mass.items()}
    targets = taught + without_row.total()
    n_bytes = sum((folder / shard_input.file).stat().st_size for shard_input in inputs)
    return TeacherManifest(
        tokens_hash=examples.tokens_hash,
        engine=plan.model.serving.engine if plan.model.serving else "transformers",
        top_k=min(plan.storing.top_k, vocab),
        asked_top_k=plan.storing.top_k if plan.storing.top_k > vocab else msgspec.UNSET,
        min_prob=plan.storing.min_prob,
        temperature=plan.storing.temperature,
        positions=plan.storing.positions,
        store_dtype=plan.storing.store_dtype,
        route=", ".join(sorted({fact.route for fact in facts if fact.route})) or None,
        probe=next((fact.probe for fact in facts if fact.probe), msgspec.UNSET),
        examples=sum(len(shard_input.rows) for shard_input in inputs),
        targets=targets,
        without_row=dict(without_row.most_common()) or msgspec.UNSET,
        loss=round(sum(fact.loss for fact in facts) / max(taught, 1), 6),
        mass=max(coverage.values(), default=0.0),
        mass_by_k=coverage,
        shard_bytes_per_target=round(n_bytes / max(targets, 1), 2),
        shards=[
            ShardEntry(shard_input.file, len(shard_input.rows), fact.dtype)
            for shard_input, fact in zip(inputs, facts, strict=True)
        ],
    )


STAGE = Stage(
    name="logits",
    version=3,
    folder="logits",
    per=("teacher", "source"),
    plan_type=LogitsPlan,
    plans=for_each("teachers", TeacherConfig, _plan),
    run=store_logits,
    model_work=("*",),
    verify=verify_logits,
    is_costly=lambda plan: bool(plan.scoring),
    estimate=estimate_pass,
)
