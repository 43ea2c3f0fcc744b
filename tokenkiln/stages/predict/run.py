"""Runs one model on one task. Finished items go to a journal at once, so that a killed run resumes."""

import dataclasses
from collections import Counter
from collections.abc import Iterator

from tokenkiln.artifacts.folder import json_lines, writing
from tokenkiln.artifacts.predictions import Prediction, PredictionsManifest
from tokenkiln.artifacts.prompts import Prompts
from tokenkiln.artifacts.site import Site
from tokenkiln.artifacts.students import TrainedStudent
from tokenkiln.config.plans import PredictPlan
from tokenkiln.evaluation.wording import describe_endings
from tokenkiln.stages.code import stage_code
from tokenkiln.stages.predict.from_ids import FromIds
from tokenkiln.stages.predict.from_messages import from_messages
from tokenkiln.stages.predict.journal import Journal
from tokenkiln.stages.predict.wanted import Query, all_wanted
from tokenkiln.util.files import digest, user_cache
from tokenkiln.util.terminal import progress, say, warn
from tokenkiln.util.text import counted


def predict(plan: PredictPlan, site: Site) -> None:
    prompts, label = Prompts(site.input("prompts", plan.model, plan.task)), f"predict {plan.model}-{plan.task}"
    student = TrainedStudent(site.input("students", plan.model)) if plan.student else None
    inputs = [prompts.manifest.checksum, student.manifest.checksum if student else None]
    key = digest([dataclasses.asdict(plan), stage_code(site.root, "predict"), inputs])
    if plan.private:
        journal = Journal(user_cache("private") / f"journal-{digest([key, str(site.root)])}")
    else:
        journal = Journal(site.work / "resume" / f"predict-{plan.model}-{plan.task}-{key[:16]}")
    wanted, resumed = all_wanted(plan, prompts), len(journal.done)
    unit = "item" if len(wanted) == len(prompts) and plan.job else "prediction"
    if waiting := [each for each in wanted if each.index not in journal.done]:
        with journal.adding() as add, progress(label, len(waiting), f"{unit}s") as advance:
            for index, prediction in _predict(plan, site, prompts, waiting, student, journal):
                add(index, prediction)
                advance(1)

    endings = Counter[str](prediction.ended for prediction in journal.done.values() if prediction.ended)
    manifest = PredictionsManifest(
        count=len(wanted),
        request=prompts.manifest.request,
        ended=dict(sorted(endings.items())),
        samples=plan.job.samples if plan.job else 1,
        mode=prompts.manifest.mode,
        warnings=list(prompts.manifest.warnings),
    )
    if cut := sum(prediction.truncated for prediction in journal.done.values()):
        manifest.warnings.append(f"{cut:,} of {len(wanted):,} prompts lost their start to fit the context")
        warn(f"{label}: {manifest.warnings[-1]}.")
    if setup := journal.setup:
        manifest.engine, manifest.route, manifest.probe = setup.engine, setup.route, setup.probe
    with writing(site, "predictions", plan.model, plan.task, private=plan.private) as draft:
        (draft.secret / "predictions.jsonl").write_bytes(json_lines(journal.done[i] for i in range(len(wanted))))
        draft.manifest = manifest
    journal.remove()

    if endings["max_new_tokens"]:
        limits = sorted({each.job.max_new_tokens for each in wanted} - {0})
        outputs = counted(endings["max_new_tokens"], "output")
        warn(f"{label}: {outputs} hit max_new_tokens, which is {' or '.join(map(str, limits))}.")
    summary = counted(manifest.count, unit)
    if resumed:
        summary += f", {resumed:,} resumed"
    if endings:
        summary += f" ({describe_endings(endings)})"
    say(f"{label}: {summary} → {site.shown('predictions', plan.model, plan.task)}")


def _predict(
    plan: PredictPlan,
    site: Site,
    prompts: Prompts,
    waiting: list[Query],
    student: TrainedStudent | None,
    journal: Journal,
) -> Iterator[tuple[int, Prediction]]:
    if not prompts.manifest.tokenizer:
        return from_messages(plan, site, prompts, waiting, journal)
    return FromIds(plan, site, prompts, student).predict(waiting, journal)
