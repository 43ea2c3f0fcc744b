"""Writes one page about the whole run, and its main figures for DVC."""

from pathlib import Path
from typing import Any

import jinja2

from tokenkiln.artifacts.folder import Artifact, writing
from tokenkiln.artifacts.site import Site
from tokenkiln.config.plans import ReportPlan
from tokenkiln.evaluation import overlap
from tokenkiln.stages.report import charts
from tokenkiln.stages.report.facts import Facts
from tokenkiln.stages.report.samples import Samples
from tokenkiln.tokenization.tokenizer import Tokenizer
from tokenkiln.util.files import to_json
from tokenkiln.util.tables import to_csv
from tokenkiln.util.terminal import say

_HITS_SHOWN = 50


def report(plan: ReportPlan, site: Site) -> None:
    facts, tasks = Facts(plan, site), [Artifact(site.input("tasks", name)) for name in plan.tasks]
    private = overlap.Matcher([task.array("ngrams.bin", overlap.INDEX) for task in tasks if task.private])
    samples = Samples(facts, Tokenizer(site.input("tokenizer")), private)
    mix, teachers, scores, comparisons = facts.mix(), facts.teachers(), facts.scores(), facts.comparisons()
    edges, histograms = facts.lengths()
    hits = [entry for entry in facts.packed.records("removed.jsonl") if entry["reason"] == "contaminated"]

    source = Path(__file__).with_name("run.html.j2").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(n="{:,}".format, percent="{:.1%}".format)
    page = environment.from_string(source).render(
        pack=facts.packed.manifest,
        mix=mix,
        hits=hits[:_HITS_SHOWN],
        n_hits=len(hits),
        teachers=teachers,
        students=facts.students,
        scores=scores,
        comparisons=comparisons,
        examples=samples.first_of_each_source(),
        least_likely={name: samples.least_likely(name) for name in teachers},
        lengths_chart=histograms and charts.lengths(edges, histograms),
        coverage_chart=teachers and charts.coverage(teachers),
        scores_chart=scores and charts.scores(scores),
    )
    files = {
        "index.html": page.encode(),
        "metrics.json": to_json(_metrics(facts.packed.manifest, mix, teachers)),
        "comparisons.json": to_json(comparisons),
        "mix.csv": to_csv(("source", "tokens"), [(row["name"], row["packed"]["train"]["tokens"]) for row in mix]),
        "lengths.csv": to_csv(
            ("tokens", "examples"), zip(edges, map(sum, zip(*histograms.values(), strict=True)), strict=False)
        ),
        "coverage.csv": to_csv(
            ("teacher", "k", "mass"),
            [(name, *point) for name, t in teachers.items() for point in t["mass_by_k"].items()],
        ),
        "scores.csv": to_csv(
            ("run", "accuracy", "stderr"),
            [(f"{s['model']}-{s['task']}", s["metrics"]["accuracy"], s["metrics"]["stderr"]) for s in scores],
        ),
    }
    with writing(site, "report") as draft:
        for name, content in files.items():
            (draft.path / name).write_bytes(content)
    say(f"report: → {site.shown('report', 'index.html')}")
    _say_scores(scores, comparisons)


def _metrics(pack: dict[str, Any], mix: list[dict[str, Any]], teachers: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Few, since each one is a column of `dvc exp show`."""
    train = pack["splits"]["train"]
    dropped = sum(sum(row["dropped"].values()) + sum(row["packed"]["dropped"].values()) for row in mix)
    figures = {name: {key: round(teacher[key], 4) for key in ("mass", "loss")} for name, teacher in teachers.items()}
    return {"tokens": train["tokens"], "fill": round(train["fill"], 5), "dropped": dropped, "teachers": figures}


def _say_scores(scores: list[dict[str, Any]], comparisons: list[dict[str, Any]]) -> None:
    for result in scores:
        metrics = result["metrics"]
        families = ", ".join(f"{family} {value:.2f}" for family, value in list(metrics["by_family"].items())[:8])
        say(
            f"  {result['model']} on {result['task']}: accuracy {metrics['accuracy']:.3f} ± {metrics['stderr']:.3f}, "
            f"n = {metrics['n']:,}{f' ({families})' if families else ''}"
        )
    for pair in comparisons:
        say("  {first} against {second} on {task}: {difference:+.3f} ± {stderr:.3f}".format(**pair))
