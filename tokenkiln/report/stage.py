"""The `report` stage: write one HTML page about the whole run, and its main figures for DVC."""

import dataclasses
from pathlib import Path

import jinja2
from markupsafe import Markup

from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.core.artifact import Artifact, Manifest, write_artifact
from tokenkiln.core.context import RunContext
from tokenkiln.core.files import to_csv, to_json
from tokenkiln.core.settings import GROUPS
from tokenkiln.core.stage import PlanContext, Stage
from tokenkiln.core.terminal import counted, one_line, say, warn
from tokenkiln.evaluation import decontamination
from tokenkiln.evaluation.statistics import Comparison
from tokenkiln.evaluation.summary import describe_endings, format_figure, score_line
from tokenkiln.preparation.config import SourceConfig
from tokenkiln.preparation.records import PackedManifest
from tokenkiln.report.answers import extremes_of_source, extremes_of_task, wrong_answers
from tokenkiln.report.facts import (
    Facts,
    ReportPlan,
    ScoreSummary,
    SourceSummary,
    TeacherSummary,
    count_losses,
    find_warnings,
    losses_of,
)
from tokenkiln.report.samples import ExampleViewer, summarize_samples_of

_HITS_SHOWN = 50
_FAMILIES_SAID = 8


class ReportManifest(Manifest, kw_only=True):
    """The manifest of data/report, with what `tokenkiln repro` prints at the end of a run."""

    scores: list[str] = []  # a line for each score and comparison, as the terminal shows them
    attention: int = 0  # how many points the page opens with


class Report(Artifact[ReportManifest]):
    """The reader of data/report."""

    manifest_type = ReportManifest


def _plans(ctx: PlanContext) -> list[ReportPlan]:
    generated = [name for name, source in ctx.entries("sources", SourceConfig).items() if source.generate]
    return [ReportPlan(**{group: ctx.names(group) for group in GROUPS}, generated=generated)]


def report(plan: ReportPlan, ctx: RunContext) -> None:
    """Write the page, the metrics and the tables for DVC's plots, and print the scores."""
    facts = Facts(plan, ctx)
    private = [task.array("ngrams.bin", decontamination.NGRAM_INDEX) for task in facts.tasks.values() if task.private]
    samples = ExampleViewer(facts, Tokenizer(ctx.input("tokenizer")), decontamination.QuoteFinder(private))
    mix, teachers, scores, comparisons = facts.mix(), facts.teachers(), facts.scores(), facts.comparisons()
    shares, lengths = [score for score in scores if score.headline.is_share], facts.lengths()
    hits = [removal for removal in facts.packed.removals() if removal.reason == "contaminated"]
    warnings, losses = list(find_warnings(facts)), count_losses(mix)

    page = _template().render(
        warnings=warnings,
        losses=losses,
        hits=hits[:_HITS_SHOWN],
        n_hits=len(hits),
        scores=scores,
        comparisons=comparisons,
        wrong={
            (m, k): wrong_answers(facts.tasks[k], each, samples.is_private) for (m, k), each in facts.results.items()
        },
        task_extremes={
            (m, k): extremes_of_task(facts.tasks[k], each, samples.is_private) for (m, k), each in facts.results.items()
        },
        source_extremes={name: extremes_of_source(each, samples.is_private) for name, each in facts.sources.items()},
        students=facts.students,
        comparable_kls=facts.comparable_kls(),
        pack=facts.packed.manifest,
        mix=mix,
        lengths=lengths,
        examples={name: samples.first_of(name) for name in facts.sources},
        written={
            name: summarize_samples_of(generated, facts.sources[name], samples.is_private)
            for name, generated in facts.generated.items()
        },
        teachers=teachers,
        without_row=facts.targets_without_row(),
        least_likely={name: samples.least_likely(name) for name in teachers},
        charts=_charts(facts, teachers, shares),
    )
    coverage = [(name, k, mass) for name, teacher in teachers.items() for k, mass in teacher.mass_by_k.items()]
    accuracies = [(f"{score.model}-{score.task}", score.headline.value, score.headline.stderr) for score in shares]
    files = {
        "index.html": page.encode(errors="backslashreplace"),
        "metrics.json": to_json(_metrics(facts.packed.manifest, mix, teachers)),
        "comparisons.json": to_json([dataclasses.asdict(comparison) for comparison in comparisons]),
        "mix.csv": to_csv(("source", "tokens"), [(source.packed.name, source.packed.train.tokens) for source in mix]),
        "lengths.csv": to_csv(("tokens", "examples"), lengths),
        "coverage.csv": to_csv(("teacher", "k", "mass"), coverage),
        "scores.csv": to_csv(("run", "accuracy", "stderr"), accuracies),
    }
    lines = _score_lines(scores, comparisons)
    with write_artifact(ctx, "report") as draft:
        for name, content in files.items():
            (draft.path / name).write_bytes(content)
        draft.manifest = ReportManifest(scores=lines, attention=len(warnings) + len(losses))
    say(f"report: → {ctx.shown('report', 'index.html')}")
    for line in lines:
        say(f"  {line}")
    for pair in comparisons:
        for text in pair.warnings:
            warn(f"{pair.first} against {pair.second} on {pair.task}: {text}.")


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("page")),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    environment.filters.update(n="{:,}".format, percent="{:.1%}".format, figure=format_figure, counted=counted)
    environment.filters.update(endings=describe_endings, losses=losses_of)
    return environment.get_template("run.html.j2")


def _charts(facts: Facts, teachers: dict[str, TeacherSummary], shares: list[ScoreSummary]) -> dict[str, Markup | None]:
    if not (teachers or shares or facts.students):  # importing matplotlib would be most of this stage's time
        return {}
    from tokenkiln.report import charts

    kls = [charts.curves(group, "val_kl", "KL from the teacher") for group in facts.comparable_kls()]
    return {
        "scores": charts.scores(shares) if shares else None,
        "coverage": charts.coverage(teachers) if teachers else None,
        "loss": charts.curves(facts.students, "val_loss", "cross-entropy"),
        "accuracy": charts.curves(facts.students, "val_accuracy", "pairs ranked right"),
        "margin": charts.curves(facts.students, "val_margin", "chosen less rejected"),
    } | {f"kl {number}": chart for number, chart in enumerate(kls, 1)}


def _metrics(pack: PackedManifest, mix: list[SourceSummary], teachers: dict[str, TeacherSummary]) -> dict[str, object]:
    """Return the run's few main figures, each of which is a column of `dvc exp show`."""
    train = pack.splits["train"]
    dropped = sum(sum(source.formatted.dropped.values()) + sum(source.packed.dropped.values()) for source in mix)
    figures = {name: {"mass": round(each.mass, 4), "loss": round(each.loss, 4)} for name, each in teachers.items()}
    return {"tokens": train.tokens, "fill": round(train.fill, 5), "dropped": dropped, "teachers": figures}


def _score_lines(scores: list[ScoreSummary], comparisons: list[Comparison]) -> list[str]:
    lines = []
    for score in scores:
        line = f"{score.model} on {score.task}: {score_line(score.headline, score.manifest.others)}"
        families = score.manifest.breakdowns.get("family", {})
        if 0 < len(families) <= _FAMILIES_SAID:
            line += " (" + ", ".join(f"{one_line(name)} {part.accuracy:.2f}" for name, part in families.items()) + ")"
        lines.append(line)
    for pair in comparisons:
        difference = f"{pair.metric} {pair.difference:+.3f} ± {pair.stderr:.3f}"
        line = f"{pair.first} against {pair.second} on {pair.task}: {difference}"
        lines.append(f"{line} (with a warning)" if pair.warnings else line)
    return lines


STAGE = Stage(
    name="report",
    version=4,
    folder="report",
    plan_type=ReportPlan,
    plans=_plans,
    run=report,
    needs_own_process=lambda plan, ctx: True,  # it is the last stage, so the worker can end with it
)
