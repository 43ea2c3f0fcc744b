"""Runs one model on one task. Finished items go to a journal at once, so that a killed run resumes."""

import dataclasses
from collections import Counter

from tokenkiln.artifacts.folder import AnyArtifact, json_lines, writing
from tokenkiln.artifacts.predictions import Prediction, PredictionsManifest
from tokenkiln.artifacts.prompts import Prompts
from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import PredictPlan
from tokenkiln.engines.journal import Journal, Keyed
from tokenkiln.evaluation.wording import describe_endings
from tokenkiln.stages.code import stage_code
from tokenkiln.stages.predict.from_ids import Predictor
from tokenkiln.stages.predict.wanted import all_wanted
from tokenkiln.util.files import digest, user_cache
from tokenkiln.util.terminal import progress, say, warn
from tokenkiln.util.text import counted


class _Finished(Keyed):
    """A line of the journal. Its key is the prediction's index."""

    prediction: Prediction


def _open_journal(plan: PredictPlan, site: Site, prompts: Prompts) -> Journal[_Finished]:
    inputs = [prompts.manifest.checksum]
    if plan.weights and plan.weights.output:
        inputs.append(AnyArtifact(site.input(*plan.weights.output)).manifest.checksum)
    key = digest([dataclasses.asdict(plan), stage_code(site.root, "predict"), inputs])
    if plan.private:
        return Journal(user_cache("private") / f"journal-{digest([key, str(site.root)])}", _Finished)
    return Journal(site.work / "resume" / f"predict-{plan.model}-{plan.task}-{key[:16]}", _Finished)


def predict(plan: PredictPlan, site: Site) -> None:
    prompts, label = Prompts(site.input("prompts", plan.model, plan.task)), f"predict {plan.model}-{plan.task}"
    wanted = all_wanted(plan, prompts)
    unit = "item" if len(wanted) == len(prompts) and plan.job else "prediction"
    with _open_journal(plan, site, prompts) as journal:
        resumed = len(journal)
        if waiting := [query for query in wanted if str(query.index) not in journal]:
            predictor = Predictor(plan, site, prompts)
            with progress(label, len(waiting), f"{unit}s") as advance:
                for index, prediction in predictor.predict(waiting, journal.probes):
                    journal.add(_Finished(prediction, key=str(index)), predictor.setup)
                    advance(1)
        predictions = [journal[str(query.index)].prediction for query in wanted]
    endings = Counter[str](prediction.ended for prediction in predictions if prediction.ended)
    manifest = PredictionsManifest(
        count=len(wanted),
        request=prompts.manifest.request,
        ended=dict(sorted(endings.items())),
        samples=plan.job.samples if plan.job else 1,
        mode=prompts.manifest.mode,
        warnings=list(prompts.manifest.warnings),
    )
    if cut := sum(prediction.truncated for prediction in predictions):
        manifest.warnings.append(f"{cut:,} of {len(wanted):,} prompts lost their start to fit the context")
        warn(f"{label}: {manifest.warnings[-1]}.")
    if setup := journal.setup:
        manifest.engine, manifest.route, manifest.probe = setup.engine, setup.route, setup.probe
    with writing(site, "predictions", plan.model, plan.task, private=plan.private) as draft:
        (draft.secret / "predictions.jsonl").write_bytes(json_lines(predictions))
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
