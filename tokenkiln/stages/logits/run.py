"""Stores a teacher's rows for one source, computing only the shards that exist nowhere yet."""

import dataclasses
import os
import shutil
import time
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from tokenkiln.artifacts.examples import Examples
from tokenkiln.artifacts.folder import writing
from tokenkiln.artifacts.manifest import FileSum
from tokenkiln.artifacts.probe import Probe
from tokenkiln.artifacts.site import Site
from tokenkiln.artifacts.teacher import LeftOutManifest, Shard, ShardEntry, TeacherManifest
from tokenkiln.config.plans import LogitsPlan, TeacherPlan
from tokenkiln.engines.opening import open_engine
from tokenkiln.stages.logits.rates import note_pass
from tokenkiln.stages.logits.reuse import Reuse
from tokenkiln.stages.logits.side import SideFolder
from tokenkiln.stages.logits.work import Work
from tokenkiln.tokenization.resolve import require_same_tokenizer
from tokenkiln.tokenization.tokenizer import Tokenizer
from tokenkiln.util.errors import KilnError
from tokenkiln.util.terminal import progress, say, size
from tokenkiln.util.text import counted


def store_logits(plan: LogitsPlan, site: Site) -> None:
    parts, label = ("logits", plan.teacher, plan.source), f"logits {plan.teacher}-{plan.source}"
    if not plan.scoring:
        with writing(site, *parts) as draft:
            draft.manifest = LeftOutManifest()
        say(f"{label}: this teacher leaves the source out → {site.shown(*parts)}")
        return
    examples, tokenizer = Examples(site.input("formatted", plan.source)), Tokenizer(site.input("tokenizer"))
    reuse = Reuse(plan, site, examples, tokenizer.vocab_size)
    works, side = reuse.works, reuse.side
    side.begin(plan.scoring.storing)
    reuse.gather(label)
    if computed := reuse.missing():
        probes = _stored_probes(reuse) if plan.scoring.model.serving else []
        scoring = dataclasses.replace(plan.scoring, model=plan.scoring.model.deciding())
        _compute(label, computed, scoring, site, tokenizer, side, probes)

    with writing(site, *parts) as draft:
        for name in {work.file for work in works}:
            _link(side.shards[name], draft.path / name)
            draft.checksums[name] = FileSum(side.shards[name].stat().st_size, side.checksum(name))
        draft.manifest = made = _summarise(draft.path, works, plan.scoring, examples, tokenizer.vocab_size)
    shutil.rmtree(side.path)
    n_bytes = sum(path.stat().st_size for path in site.output(*parts).iterdir())
    say(
        f"{label}: {counted(made.targets, 'target')} in {counted(len(works), 'shard')} ({len(computed)} computed), "
        f"mass covered {made.mass:.2%}, teacher's loss {made.loss:.3f}, "
        f"{n_bytes / max(made.targets, 1):.1f} bytes a target, {size(n_bytes)} → {site.shown(*parts)}"
    )


def _link(source: Path, target: Path) -> None:
    """Moving would lose the shard if the stage died before its manifest was written."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def _stored_probes(reuse: Reuse) -> list[Probe]:
    """From this run's shards and from all earlier results. The engine heeds those of its own model."""
    found = [*(Shard(path).facts.probe for _, path in sorted(reuse.side.shards.items())), *reuse.probes]
    distinct: list[Probe] = []
    for probe in found:
        if isinstance(probe, Probe) and probe not in distinct:
            distinct.append(probe)
    return distinct


def _compute(
    label: str,
    works: list[Work],
    plan: TeacherPlan,
    site: Site,
    tokenizer: Tokenizer,
    side: SideFolder,
    probes: list[Probe],
) -> None:
    from tokenkiln.engines.cluster import run_on_ray
    from tokenkiln.engines.devices import pick_device
    from tokenkiln.stages.logits.compute import ShardMaker, shard_job

    key, runtime = plan.model.origin.key, site.runtime
    if not (runtime.uses_ray or plan.model.serving):
        pick_device(runtime.device)

    def sink(work: Work, content: bytes) -> None:
        side.add(work.file, content)
        advance(len(work.tokens))

    with open_engine(plan.model, site, tokenizer) as engine:
        own = require_same_tokenizer(tokenizer, plan.tokenizer, site, key)
        largest = max(int(work.tokens.max()) for work in works)
        if own and largest >= own.vocab_size:  # a padded embedding would take the id, and give noise
            raise KilnError(
                f"{key}: the data holds {tokenizer.decode([largest])!r}, which its tokenizer lacks. Use a teacher that "
                "knows that token, or let this one write answers with a source's generate."
            )
        for work in works:
            if (lengths := np.diff(work.offsets)).max() > engine.context:
                raise KilnError(
                    f"{key}: row {work.rows[lengths.argmax()]} has {lengths.max():,} tokens, and the teacher's context "
                    f"is {engine.context:,}. Set format.max_tokens to {engine.context} or less{engine.longer_context}."
                )
        on_ray = runtime.uses_ray and not plan.model.serving
        if not on_ray:
            engine.start(min(plan.storing.top_k, tokenizer.vocab_size), probes).report(label)
            engine.require_known_ids(largest)
        start = time.monotonic()
        with progress(label, sum(len(work.tokens) for work in works), "tokens") as advance:
            if on_ray:
                job = partial(shard_job, plan.storing, tokenizer.vocab_size)
                for work, content, _ in run_on_ray(label, plan.model, site, job, works, Work.described):
                    sink(work, content)
            else:
                ShardMaker(engine, plan.storing, tokenizer.vocab_size).run(works, sink)
        note_pass(plan.model, runtime, sum(len(work.tokens) for work in works), time.monotonic() - start)


def _summarise(folder: Path, works: list[Work], plan: TeacherPlan, examples: Examples, vocab: int) -> TeacherManifest:
    facts = [Shard(folder / work.file).facts for work in works]
    targets = sum(fact.targets for fact in facts)
    mass: dict[str, float] = {}
    for fact in facts:
        for k, covered in fact.mass.items():
            mass[k] = mass.get(k, 0) + covered
    coverage = {k: round(total / targets, 6) for k, total in mass.items()}
    n_bytes = sum((folder / work.file).stat().st_size for work in works)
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
        examples=sum(len(work.rows) for work in works),
        targets=targets,
        loss=round(sum(fact.loss for fact in facts) / max(targets, 1), 6),
        mass=max(coverage.values(), default=0.0),
        mass_by_k=coverage,
        shard_bytes_per_target=round(n_bytes / max(targets, 1), 2),
        shards=[ShardEntry(work.file, len(work.rows), fact.dtype) for work, fact in zip(works, facts, strict=True)],
    )
