"""Scores one model's predictions on one task."""

from collections import defaultdict
from statistics import fmean
from typing import Any

from tokenkiln.artifacts.folder import Artifact, json_lines, writing
from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import EvaluatePlan
from tokenkiln.evaluation.scorers import SCORERS
from tokenkiln.evaluation.scorers.base import Record
from tokenkiln.evaluation.statistics import accuracy
from tokenkiln.util.errors import KilnError
from tokenkiln.util.files import to_json
from tokenkiln.util.terminal import say


def evaluate(plan: EvaluatePlan, site: Site) -> None:
    scorer, predicted = SCORERS[plan.scoring.score], Artifact(site.input("predictions", plan.model, plan.task))
    items = list(Artifact(site.input("tasks", plan.task)).records("items.jsonl"))
    predictions = list(predicted.records("predictions.jsonl"))
    if len(items) != len(predictions) or predicted.manifest["request"] != scorer.request:
        raise KilnError(f"{predicted.path} was made for other items or another score. Run `dvc repro`.")
    records = [_record(item, prediction, plan) for item, prediction in zip(items, predictions, strict=True)]

    breakdowns = _breakdowns(records)
    metrics: Record = (
        accuracy([record["correct"] for record in records]) | scorer.summarize(records) | {"by_family": {}}
    )
    metrics |= {
        f"by_{name}": {value: part["accuracy"] for value, part in parts.items()} for name, parts in breakdowns.items()
    }
    for name in sorted({name for record in records for name in record.get("numbers", ())}):
        if name in metrics:
            raise KilnError(
                f'models.{plan.model}.generator: "{name}" is the name of a metric. Give the number another.'
            )
        metrics[name] = fmean(record["numbers"][name] for record in records if name in record["numbers"])

    with writing(site, "eval", plan.model, plan.task, private=plan.private) as draft:
        (draft.path / "metrics.json").write_bytes(to_json(metrics))
        (draft.secret / ("private_records.jsonl" if plan.private else "records.jsonl")).write_bytes(json_lines(records))
        if plan.private:  # enough to pair two models, and no text
            shared = ({"id": str(number), "correct": record["correct"]} for number, record in enumerate(records, 1))
            (draft.path / "records.jsonl").write_bytes(json_lines(shared))
        draft.manifest.update(score=plan.scoring.score, ended=predicted.manifest["ended"], breakdowns=breakdowns)
    perplexity = f", perplexity {metrics['perplexity']:.2f}" if "perplexity" in metrics else ""
    say(
        f"evaluate {plan.model}-{plan.task}: accuracy {metrics['accuracy']:.4f} ± {metrics['stderr']:.4f}{perplexity}, "
        f"n = {metrics['n']:,} → {site.shown('eval', plan.model, plan.task)}"
    )


def _record(item: Record, prediction: Record, plan: EvaluatePlan) -> Record:
    record = {"id": item["id"], "prediction": "", "answer": item["answers"][0], "correct": False}
    if prediction.get("ended") != "too_long":
        record |= SCORERS[plan.scoring.score].score(item, prediction, plan.scoring)
    if len(item["answers"]) > 1:
        record["answers"] = item["answers"]
    return (
        record
        | {key: prediction[key] for key in ("ended", "numbers") if key in prediction}
        | {"groups": item["groups"]}
    )


def _breakdowns(records: list[Record]) -> dict[str, dict[str, Any]]:
    outcomes: defaultdict[str, defaultdict[str, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for record in records:
        for name, value in record["groups"].items():
            outcomes[name][value].append(record["correct"])
    return {name: {value: accuracy(groups[value]) for value in sorted(groups)} for name, groups in outcomes.items()}
