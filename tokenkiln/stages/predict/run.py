"""Runs one model on one task. Finished items go to a journal at once, so that a killed run resumes."""

import dataclasses
from collections import Counter
from collections.abc import Iterator

from tokenkiln.artifacts.folder import json_lines, writing
from tokenkiln.artifacts.predictions import Prediction, PredictionsManifest
from tokenkiln.artifacts.prompts import Prompt, Prompts
from tokenkiln.artifacts.site import Site
from tokenkiln.artifacts.students import TrainedStudent
from tokenkiln.config.plans import PredictPlan
from tokenkiln.engines.base import Engine
from tokenkiln.engines.endings import Endings, own_ends
from tokenkiln.stages.code import stage_code
from tokenkiln.stages.predict import builtin
from tokenkiln.stages.predict.custom import generate_with
from tokenkiln.stages.predict.journal import Journal
from tokenkiln.tokenization.resolve import resolve_tokenizer
from tokenkiln.util.errors import KilnError
from tokenkiln.util.files import digest, user_cache
from tokenkiln.util.terminal import progress, say, tally, warn


def predict(plan: PredictPlan, site: Site) -> None:
    prompts, label = Prompts(site.input("prompts", plan.model, plan.task)), f"predict {plan.model}-{plan.task}"
    student = TrainedStudent(site.input("students", plan.model)) if plan.student else None
    inputs = [prompts.manifest.checksum, student.manifest.checksum if student else None]
    key = digest([dataclasses.asdict(plan), stage_code(site.root, "predict"), inputs])
    if plan.private:
        journal = Journal(user_cache("private") / f"journal-{digest([key, str(site.root)])}")
    else:
        journal = Journal(site.work / "resume" / f"predict-{plan.model}-{plan.task}-{key[:16]}")
    resumed, waiting = len(journal.done), [i for i in range(len(prompts)) if i not in journal.done]
    if waiting:
        with journal.adding() as add, progress(label, len(waiting), "items") as advance:
            for index, prediction in _predict(plan, site, prompts, waiting, student, journal):
                add(index, prediction)
                advance(1)

    endings = Counter[str](prediction.ended for prediction in journal.done.values() if prediction.ended)
    manifest = PredictionsManifest(
        count=len(journal.done), request=prompts.manifest.request, ended=dict(sorted(endings.items()))
    )
    if setup := journal.setup:
        manifest.engine, manifest.route, manifest.probe = setup.engine, setup.route, setup.probe
    with writing(site, "predictions", plan.model, plan.task, private=plan.private) as draft:
        (draft.secret / "predictions.jsonl").write_bytes(json_lines(journal.done[i] for i in range(len(prompts))))
        draft.manifest = manifest
    journal.remove()

    if endings["max_new_tokens"]:
        warn(f"{label}: {endings['max_new_tokens']:,} outputs hit max_new_tokens ({plan.decoding.max_new_tokens}).")
    summary = f"{manifest.count:,} items"
    if resumed:
        summary += f", {resumed:,} resumed"
    if endings:
        summary += f" ({tally(endings)})"
    say(f"{label}: {summary} → {site.shown('predictions', plan.model, plan.task)}")


def _predict(
    plan: PredictPlan,
    site: Site,
    prompts: Prompts,
    waiting: list[int],
    student: TrainedStudent | None,
    journal: Journal,
) -> Iterator[tuple[int, Prediction]]:
    tokenizer, decoding, weights = resolve_tokenizer(plan.tokenizer, site), plan.decoding, plan.weights
    if tokenizer.fingerprint != prompts.manifest.tokenizer:
        raise KilnError(f"{prompts.path} was made with another tokenizer. Run `dvc repro --force` on its stage.")
    folder = None
    if student:
        student.check("model/")
        folder = student.path / "model"
    elif weights:
        folder = site.locate_model(weights.origin, weights=bool(plan.generator))
    ends = own_ends(weights, plan.tokenizer, site) if weights else []
    endings = Endings(tokenizer, decoding.max_new_tokens, decoding.stop, prompts.manifest.terminators, ends)

    if plan.generator:
        ids = [prompts[i].input_ids for i in waiting]
        results = generate_with(
            f"models.{plan.model}",
            plan.generator,
            site.root,
            ids,
            tokenizer,
            endings,
            max_new_tokens=decoding.max_new_tokens,
            model_path=folder,
            device=site.runtime.device,
        )
        yield from ((waiting[index], prediction) for index, prediction in results)
        return

    from tokenkiln.engines.opening import open_engine

    assert weights
    with open_engine(weights, site, tokenizer, folder if student else None) as engine:
        overlong = _overlong(plan, engine, prompts, waiting)
        yield from ((i, Prediction(ended="too_long")) for i in overlong)
        waiting = sorted(set(waiting) - set(overlong))
        setup = engine.start(earlier=[journal.setup.probe] if journal.setup and journal.setup.probe else [])
        setup.report(f"predict {plan.model}-{plan.task}")
        journal.note_setup(setup)
        engine.require_known_ids(int(prompts.array("ids.bin", "<u4").max()))
        chosen = [prompts[i] for i in waiting]
        if prompts.manifest.request == "generate":
            results = builtin.generations(engine, chosen, endings, tokenizer.vocab_size)
        else:
            results = builtin.likelihoods(engine, chosen, tokenizer)
        yield from ((waiting[index], prediction) for index, prediction in results)


def _overlong(plan: PredictPlan, engine: Engine, prompts: Prompts, waiting: list[int]) -> list[int]:
    def needed(prompt: Prompt) -> int:
        if not prompt.continuations:
            return len(prompt.input_ids)
        return engine.positions_for(len(prompt.input_ids) + max(map(len, prompt.continuations)))

    overlong = [i for i in waiting if needed(prompts[i]) > engine.context]
    if overlong and plan.decoding.too_long == "error":
        raise KilnError(
            f"tasks.{plan.task}: item {overlong[0] + 1} has {needed(prompts[overlong[0]]):,} tokens, and the context "
            f"of {plan.model} is {engine.context:,} ({len(overlong):,} items are too long). Prompts are never "
            f"truncated: shorten them, or set tasks.{plan.task}.too_long: wrong to count them as wrong"
            f"{engine.longer_context}."
        )
    return overlong
