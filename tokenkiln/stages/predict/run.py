"""Runs one model on one task. Finished items go to a journal at once, so that a killed run resumes."""

import dataclasses
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenkiln.artifacts.folder import Artifact, json_lines, writing
from tokenkiln.artifacts.prompts import Prompt, Prompts
from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import PredictPlan
from tokenkiln.engines.base import Engine
from tokenkiln.engines.probe import Probe
from tokenkiln.stages.predict import builtin
from tokenkiln.stages.predict.custom import generate_with
from tokenkiln.stages.predict.endings import Endings
from tokenkiln.tokenization.resolve import resolve_tokenizer
from tokenkiln.util.errors import KilnError
from tokenkiln.util.files import digest, to_json, user_cache, write_atomic
from tokenkiln.util.terminal import progress, say, tally, warn

Prediction = dict[str, Any]


def predict(plan: PredictPlan, site: Site) -> None:
    prompts, label = Prompts(site.input("prompts", plan.model, plan.task)), f"predict {plan.model}-{plan.task}"
    student = Artifact(site.input("students", plan.model)) if plan.student else None
    key = digest([dataclasses.asdict(plan), prompts.manifest["checksum"], student and student.manifest["checksum"]])
    if plan.private:
        journal = user_cache("private") / f"journal-{digest([key, str(site.root)])}"
    else:
        journal = site.work / "resume" / f"predict-{plan.model}-{plan.task}-{key[:16]}"
    done = _replay(journal)
    setup_file = journal.with_name(f"{journal.name}-setup")  # what computed the journal's items
    if not done:
        setup_file.unlink(missing_ok=True)
    resumed, waiting = len(done), [i for i in range(len(prompts)) if i not in done]
    with journal.open("ab", buffering=0) as file, progress(label, len(waiting), "items") as advance:
        for index, prediction in _predict(plan, site, prompts, waiting, student, setup_file) if waiting else ():
            done[index] = prediction
            file.write(b"\n" + json.dumps([index, prediction, digest([index, prediction])[:16]]).encode())
            advance(1)

    endings = Counter(prediction["ended"] for prediction in done.values() if "ended" in prediction)
    with writing(site, "predictions", plan.model, plan.task, private=plan.private) as draft:
        (draft.secret / "predictions.jsonl").write_bytes(json_lines(done[i] for i in range(len(prompts))))
        draft.manifest.update(count=len(done), request=prompts.manifest["request"], ended=dict(sorted(endings.items())))
        setup = _read_setup(setup_file)
        draft.manifest.update({name: setup[name] for name in ("engine", "route", "probe") if setup.get(name)})
    journal.unlink()
    setup_file.unlink(missing_ok=True)
    if endings["max_new_tokens"]:
        warn(f"{label}: {endings['max_new_tokens']:,} outputs hit max_new_tokens ({plan.decoding.max_new_tokens}).")
    notes = f"{f', {resumed:,} resumed' if resumed else ''}{f' ({tally(endings)})' if endings else ''}"
    say(f"{label}: {len(done):,} items{notes} → {site.shown('predictions', plan.model, plan.task)}")


def _read_setup(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.exists() else {}


def _replay(journal: Path) -> dict[int, Prediction]:
    journal.parent.mkdir(parents=True, exist_ok=True)
    done = {}
    for line in journal.read_bytes().splitlines() if journal.exists() else ():
        try:
            index, prediction, check = json.loads(line)
        except (ValueError, TypeError):
            continue  # cut short by the kill
        if check == digest([index, prediction])[:16]:
            done[index] = prediction
    return done


def _model_ends(folder: Path) -> list[int]:
    """From generation_config.json or, as in transformers, from config.json if that names none."""
    files = (folder / "generation_config.json", folder / "config.json")
    for config in (json.loads(file.read_bytes()) for file in files if file.exists()):
        for part in (config, config.get("text_config") or {}):
            if (ends := part.get("eos_token_id")) is not None:
                return ends if isinstance(ends, list) else [ends]
    return []


def _predict(
    plan: PredictPlan, site: Site, prompts: Prompts, waiting: list[int], student: Artifact | None, setup_file: Path
) -> Iterator[tuple[int, Prediction]]:
    tokenizer, decoding, weights = resolve_tokenizer(plan.tokenizer, site), plan.decoding, plan.weights
    if tokenizer.fingerprint != prompts.manifest["tokenizer"]:
        raise KilnError(f"{prompts.path} was made with another tokenizer. Run `dvc repro --force` on its stage.")
    folder = None
    if student:
        student.check("model/")
        folder = student.path / "model"
    elif weights:
        folder = site.locate_model(weights.origin, weights=bool(plan.generator))
    # With another tokenizer than the model's own, its configured end ids would mean other tokens.
    own = weights and plan.tokenizer and plan.tokenizer.origin.key == weights.origin.key
    endings = Endings(
        tokenizer, decoding, prompts.manifest["terminators"], _model_ends(folder) if folder and own else []
    )

    if plan.generator:
        ids = [prompts[i].input_ids for i in waiting]
        options: dict[str, Any] = {
            "max_new_tokens": decoding.max_new_tokens,
            "model_path": folder,
            "device": site.runtime.device,
        }
        results = generate_with(f"models.{plan.model}", plan.generator, site.root, ids, tokenizer, endings, **options)
        yield from ((waiting[index], prediction) for index, prediction in results)
        return

    from tokenkiln.engines.opening import open_engine

    assert weights
    with open_engine(weights, site, tokenizer, folder if student else None) as engine:
        overlong = _overlong(plan, engine, prompts, waiting)
        yield from ((i, {"ended": "too_long"}) for i in overlong)
        waiting = sorted(set(waiting) - set(overlong))
        probe = _read_setup(setup_file).get("probe")
        setup = engine.start(earlier=[Probe(**probe)] if probe else [])
        setup.report(f"predict {plan.model}-{plan.task}")
        write_atomic(setup_file, to_json(dataclasses.asdict(setup)))
        engine.require_known_ids(int(prompts.array("ids.bin", "<u4").max()))
        chosen = [prompts[i] for i in waiting]
        if prompts.manifest["request"] == "generate":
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
