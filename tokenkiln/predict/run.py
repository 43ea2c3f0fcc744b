"""Runs one model on one task. Finished items go to a journal at once, so that a killed run resumes."""

import dataclasses
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenkiln.artifacts.folder import Artifact, json_lines, writing
from tokenkiln.artifacts.prompts import Prompt, Prompts
from tokenkiln.config.plans import PredictPlan
from tokenkiln.errors import KilnError
from tokenkiln.files import digest, user_cache
from tokenkiln.predict.custom import generate_with
from tokenkiln.predict.endings import Endings
from tokenkiln.site import Site
from tokenkiln.terminal import progress, say, tally, warn
from tokenkiln.tokenization.resolve import resolve_tokenizer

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
    resumed, waiting = len(done), [i for i in range(len(prompts)) if i not in done]
    with journal.open("ab", buffering=0) as file, progress(label, len(waiting), "items") as advance:
        for index, prediction in _predict(plan, site, prompts, waiting, student) if waiting else ():
            done[index] = prediction
            file.write(b"\n" + json.dumps([index, prediction, digest([index, prediction])[:16]]).encode())
            advance(1)

    endings = Counter(prediction["ended"] for prediction in done.values() if "ended" in prediction)
    with writing(site, "predictions", plan.model, plan.task, private=plan.private) as draft:
        (draft.secret / "predictions.jsonl").write_bytes(json_lines(done[i] for i in range(len(prompts))))
        draft.manifest.update(count=len(done), request=prompts.manifest["request"], ended=dict(sorted(endings.items())))
    journal.unlink()
    if endings["max_new_tokens"]:
        warn(f"{label}: {endings['max_new_tokens']:,} outputs hit max_new_tokens ({plan.decoding.max_new_tokens}).")
    notes = f"{f', {resumed:,} resumed' if resumed else ''}{f' ({tally(endings)})' if endings else ''}"
    say(f"{label}: {len(done):,} items{notes} → {site.shown('predictions', plan.model, plan.task)}")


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


def _model_ends(folder: Path | None) -> list[int]:
    config = folder and folder / "generation_config.json"
    ends = json.loads(config.read_bytes()).get("eos_token_id") if config and config.exists() else None
    return [] if ends is None else ends if isinstance(ends, list) else [ends]


def _predict(
    plan: PredictPlan, site: Site, prompts: Prompts, waiting: list[int], student: Artifact | None
) -> Iterator[tuple[int, Prediction]]:
    tokenizer, decoding, weights = resolve_tokenizer(plan.tokenizer, site), plan.decoding, plan.weights
    if tokenizer.fingerprint != prompts.manifest["tokenizer"]:
        raise KilnError(f"{prompts.path} was made with another tokenizer. Run `dvc repro --force` on its stage.")
    folder = site.locate(weights.origin) if weights and not student else None
    if student:
        student.check("model/")
        folder = student.path / "model"
    # With another tokenizer than the model's own, its configured end ids would mean other tokens.
    own = weights and plan.tokenizer and plan.tokenizer.origin.key == weights.origin.key
    endings = Endings(tokenizer, decoding, prompts.manifest["terminators"], _model_ends(folder) if own else [])

    if plan.generator:
        ids = [prompts[i].input_ids for i in waiting]
        options: dict[str, Any] = {
            "max_new_tokens": decoding.max_new_tokens,
            "model_path": folder,
            "device": site.runtime.device,
        }
        results = generate_with(f"models.{plan.model}", plan.generator, site.root, ids, tokenizer, endings, **options)
    else:
        from tokenkiln.models import load_model, model_context, require_known_ids
        from tokenkiln.predict.builtin import generations, likelihoods

        assert weights and folder
        context = model_context(weights, folder)
        overlong = [i for i in waiting if _positions_needed(prompts[i]) > context]
        if overlong and decoding.too_long == "error":
            raise KilnError(
                f"tasks.{plan.task}: item {overlong[0] + 1} has {_positions_needed(prompts[overlong[0]]):,} tokens, "
                f"and the context of {plan.model} is {context:,} ({len(overlong):,} items are too long). Prompts are "
                f"never truncated: shorten them, or set tasks.{plan.task}.too_long: wrong to count them as wrong."
            )
        yield from ((i, {"ended": "too_long"}) for i in overlong)
        waiting = sorted(set(waiting) - set(overlong))
        model, chosen = load_model(weights, folder, site.runtime), [prompts[i] for i in waiting]
        require_known_ids(weights.origin.key, int(prompts.array("ids.bin", "<u4").max()), model)
        if prompts.manifest["request"] == "generate":
            results = generations(model, chosen, endings, decoding.max_new_tokens, tokenizer.vocab_size, site.runtime)
        else:
            results = likelihoods(model, chosen, tokenizer, site.runtime)
    yield from ((waiting[index], prediction) for index, prediction in results)


def _positions_needed(prompt: Prompt) -> int:
    return len(prompt.input_ids) + max(map(len, prompt.continuations), default=1) - 1
