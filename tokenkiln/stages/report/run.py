"""Writes one page about the whole run, and its main figures for DVC."""

import dataclasses
from pathlib import Path

import jinja2
import numpy as np

from tokenkiln.artifacts.folder import writing
from tokenkiln.artifacts.generated import Generated
from tokenkiln.artifacts.packed import PackedManifest
from tokenkiln.artifacts.site import Site
from tokenkiln.artifacts.tasks import TaskItems
from tokenkiln.config.plans import ReportPlan
from tokenkiln.evaluation import overlap
from tokenkiln.evaluation.comparing import Comparison
from tokenkiln.evaluation.wording import describe_endings, figure, score_line
from tokenkiln.stages.report import charts
from tokenkiln.stages.report.facts import Facts, ScoreSummary, SourceSummary, TeacherSummary
from tokenkiln.stages.report.samples import Samples
from tokenkiln.stages.report.written import summarise_written
from tokenkiln.tokenization.tokenizer import Tokenizer
from tokenkiln.util.files import to_json
from tokenkiln.util.tables import to_csv
from tokenkiln.util.terminal import say, warn
from tokenkiln.util.text import one_line

_HITS_SHOWN = 50
_FAMILIES_SAID = 8


def report(plan: ReportPlan, site: Site) -> None:
    facts, tasks = Facts(plan, site), [TaskItems(site.input("tasks", name)) for name in plan.tasks]
    private = overlap.Matcher([task.array("ngrams.bin", overlap.INDEX) for task in tasks if task.private])
    samples = Samples(facts, Tokenizer(site.input("tokenizer")), private)
    mix, teachers, scores, comparisons = facts.mix(), facts.teachers(), facts.scores(), facts.comparisons()
    shares = [score for score in scores if score.headline.is_share]
    edges, histograms = facts.lengths()
    hits = [removal for removal in facts.packed.removals() if removal.reason == "contaminated"]

    source = Path(__file__).with_name("run.html.j2").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters.update(n="{:,}".format, percent="{:.1%}".format, figure=figure, endings=describe_endings)
    page = environment.from_string(source).render(
        pack=facts.packed.manifest,
        mix=mix,
        written={
            name: summarise_written(Generated(site.input("generated", name)), facts.sources[name], samples.is_private)
            for name in plan.generated
        },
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
        loss_chart=charts.curves(facts.students, "val_loss", "cross-entropy"),
        kl_chart=charts.curves(facts.students, "val_kl", "KL from the teacher"),
        scores_chart=shares and charts.scores(shares),
    )
    totals = np.sum(list(histograms.values()), axis=0).tolist() if histograms else []
    coverage = [(name, k, mass) for name, teacher in teachers.items() for k, mass in teacher.mass_by_k.items()]
    accuracies = [(f"{score.model}-{score.task}", score.headline.value, score.headline.stderr) for score in shares]
    files = {
        "index.html": page.encode(),
        "metrics.json": to_json(_metrics(facts.packed.manifest, mix, teachers)),
        "comparisons.json": to_json([dataclasses.asdict(comparison) for comparison in comparisons]),
        "mix.csv": to_csv(("source", "tokens"), [(source.packed.name, source.packed.train.tokens) for source in mix]),
        "lengths.csv": to_csv(("tokens", "examples"), zip(edges, totals, strict=False)),
        "coverage.csv": to_csv(("teacher", "k", "mass"), coverage),
        "scores.csv": to_csv(("run", "accuracy", "stderr"), accuracies),
    }
    with writing(site, "report") as draft:
        for name, content in files.items():
            (draft.path / name).write_bytes(content)
    say(f"report: → {site.shown('report', 'index.html')}")
    _say_scores(scores, comparisons)


def _metrics(pack: PackedManifest, mix: list[SourceSummary], teachers: dict[str, TeacherSummary]) -> dict[str, object]:
    """Few, since each one is a column of `dvc exp show`."""
    train = pack.splits["train"]
    dropped = sum(sum(source.formatted.dropped.values()) + sum(source.packed.dropped.values()) for source in mix)
    figures = {name: {"mass": round(each.mass, 4), "loss": round(each.loss, 4)} for name, each in teachers.items()}
    return {"tokens": train.tokens, "fill": round(train.fill, 5), "dropped": dropped, "teachers": figures}


def _say_scores(scores: list[ScoreSummary], comparisons: list[Comparison]) -> None:
    for score in scores:
        line = f"  {score.model} on {score.task}: {score_line(score.headline, score.manifest.others)}"
        families = score.manifest.breakdowns.get("family", {})
        if 0 < len(families) <= _FAMILIES_SAID:
            line += " (" + ", ".join(f"{one_line(name)} {part.accuracy:.2f}" for name, part in families.items()) + ")"
        say(line)
    for pair in comparisons:
        label = f"{pair.first} against {pair.second} on {pair.task}"
        say(f"  {label}: {pair.metric} {pair.difference:+.3f} ± {pair.stderr:.3f}")
        for text in pair.warnings:
            warn(f"{label}: {text}.")
