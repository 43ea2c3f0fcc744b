"""Stores a teacher's rows for one source, computing only the shards that exist nowhere yet."""

import dataclasses
import hashlib
import os
import shutil
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from tokenkiln.artifacts.examples import Examples
from tokenkiln.artifacts.folder import writing
from tokenkiln.artifacts.teacher import Shard
from tokenkiln.config.plans import LogitsPlan, TeacherPlan
from tokenkiln.errors import KilnError
from tokenkiln.files import file_sha256, write_atomic
from tokenkiln.logits.reuse import fetch_earlier_shards
from tokenkiln.logits.sharding import shards
from tokenkiln.logits.work import Work
from tokenkiln.site import Site
from tokenkiln.terminal import progress, say, size, warn
from tokenkiln.tokenization.resolve import require_same_tokenizer
from tokenkiln.tokenization.tokenizer import Tokenizer


def side_folder(site: Site, plan: LogitsPlan) -> Path:
    """Holds finished shards as CHECKSUM-NAME until the stage ends, so that a killed run resumes."""
    return site.work / "resume" / f"logits-{plan.teacher}-{plan.source}"


def finished_shards(side: Path) -> dict[str, Path]:
    return {path.name.partition("-")[2]: path for path in side.glob("[!.]*.safetensors")}


def store_logits(plan: LogitsPlan, site: Site) -> None:
    parts, label = ("logits", plan.teacher, plan.source), f"logits {plan.teacher}-{plan.source}"
    if not plan.scoring:
        with writing(site, *parts) as draft:
            draft.manifest.update(examples=0, shards=[])
        say(f"{label}: this teacher leaves the source out → {site.shown(*parts)}")
        return
    examples, tokenizer = Examples(site.input("formatted", plan.source)), Tokenizer(site.input("tokenizer"))
    works = list(shards(examples, plan.scoring, tokenizer.vocab_size))
    side = side_folder(site, plan)
    side.mkdir(parents=True, exist_ok=True)
    for path in finished_shards(side).values():
        if not path.name.startswith(file_sha256(path)):
            path.unlink()

    def missing() -> list[Work]:
        done = finished_shards(side)
        return list({work.file: work for work in works if work.file not in done}.values())

    fetch_earlier_shards(site.root, "/".join(("data", *parts)), [work.file for work in missing()], side)
    if computed := missing():
        _compute(label, computed, plan.scoring, site, tokenizer, side)

    with writing(site, *parts) as draft:
        done = finished_shards(side)
        for name in {work.file for work in works}:
            _link(done[name], draft.path / name)
            draft.checksums[name] = {"bytes": done[name].stat().st_size, "sha256": done[name].name.partition("-")[0]}
        draft.manifest.update(
            tokens_hash=examples.tokens_hash,
            **dataclasses.asdict(plan.scoring.storing)
            | {"top_k": min(plan.scoring.storing.top_k, tokenizer.vocab_size)},
            **_summary(draft.path, works),
        )
    shutil.rmtree(side)
    made = draft.manifest
    n_bytes = sum(path.stat().st_size for path in site.output(*parts).iterdir())
    say(
        f"{label}: {made['targets']:,} targets in {len(works)} shards ({len(computed)} computed), "
        f"mass covered {made['mass']:.2%}, teacher's loss {made['loss']:.3f}, "
        f"{n_bytes / max(made['targets'], 1):.1f} bytes a target, {size(n_bytes)} → {site.shown(*parts)}"
    )


def _link(source: Path, target: Path) -> None:
    """Moving would lose the shard if the stage died before its manifest was written."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)


def _compute(label: str, works: list[Work], plan: TeacherPlan, site: Site, tokenizer: Tokenizer, side: Path) -> None:
    from tokenkiln.logits.cluster import run_on_ray
    from tokenkiln.logits.compute import Teacher
    from tokenkiln.models import load_model, model_context, pick_device

    origin, runtime = plan.model.origin, site.runtime
    if runtime.engine == "local":
        pick_device(runtime.device)
    require_same_tokenizer(tokenizer, plan.tokenizer, site, origin.key)
    context = model_context(plan.model, site.locate(origin, ("*.json", "*.py")))
    for work in works:
        if (lengths := np.diff(work.offsets)).max() > context:
            raise KilnError(
                f"{origin.key}: row {work.rows[lengths.argmax()]} has {lengths.max():,} tokens, and the teacher's "
                f"context is {context:,}. Set format.max_tokens to {context} or less."
            )

    with progress(label, sum(len(work.tokens) for work in works), "tokens") as advance:

        def sink(work: Work, content: bytes) -> None:
            write_atomic(side / f"{hashlib.sha256(content).hexdigest()}-{work.file}", content)
            advance(len(work.tokens))

        if runtime.engine == "ray":
            run_on_ray(works, sink, plan, site, tokenizer.vocab_size)
            return
        model = load_model(plan.model, site.locate(origin), runtime)
        if model.route != "forest":
            warn(
                f"{origin.key}: shared prefixes do not apply to this architecture, so it takes the {model.route} route."
            )
        Teacher(origin.key, model, plan.storing, tokenizer.vocab_size, runtime.batch_tokens).run(works, sink)


def _summary(folder: Path, works: list[Work]) -> dict[str, Any]:
    facts = [Shard(folder / work.file).facts for work in works]
    targets, mass = sum(fact["targets"] for fact in facts), Counter[str]()
    for fact in facts:
        mass.update(fact["mass"])
    coverage = {k: round(total / targets, 6) for k, total in mass.items()}
    return {
        "examples": sum(len(work.rows) for work in works),
        "targets": targets,
        "loss": round(sum(fact["loss"] for fact in facts) / max(targets, 1), 6),
        "mass": max(coverage.values(), default=0.0),
        "mass_by_k": coverage,
        "shard_bytes_per_target": round(
            sum((folder / work.file).stat().st_size for work in works) / max(targets, 1), 2
        ),
        "shards": [
            {"file": work.file, "examples": len(work.rows), "dtype": fact["dtype"]}
            for work, fact in zip(works, facts, strict=True)
        ],
    }
