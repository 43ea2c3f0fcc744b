"""Draw the report's charts as inline SVG, with the same bytes for the same figures."""

import io
from collections.abc import Callable

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from tokenkiln.report.facts import ScoreSummary, TeacherSummary
from tokenkiln.training.records import StudentManifest

_STYLE = {
    "svg.hashsalt": "tokenkiln",
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}


def _svg(draw: Callable[[Axes], None], height: float = 2.6) -> Markup:
    with matplotlib.rc_context(_STYLE):
        figure, text = Figure((7.5, height), layout="constrained"), io.StringIO()
        draw(figure.subplots())
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return Markup('<div class="chart">' + text.getvalue()[text.getvalue().index("<svg") :] + "</div>")


def coverage(teachers: dict[str, TeacherSummary]) -> Markup:
    """Plot how much of each teacher's probability its first k tokens hold."""

    def draw(axes: Axes) -> None:
        for name, teacher in teachers.items():
            axes.plot(list(teacher.mass_by_k), list(teacher.mass_by_k.values()), marker="o", label=name)
        axes.set_xscale("log", base=2)
        axes.set(xlabel="k", ylabel="probability covered")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.legend()

    return _svg(draw)


def scores(results: list[ScoreSummary]) -> Markup:
    """Plot each model's accuracy on each task, with its standard error."""

    def draw(axes: Axes) -> None:
        values = [result.headline.value for result in results]
        errors = [result.headline.stderr or 0 for result in results]
        axes.barh([f"{result.task}: {result.model}" for result in results], values, 0.6, xerr=errors, capsize=3)
        axes.set(xlim=(0, 1), xlabel="accuracy ± one standard error", ylim=(len(results) - 0.4, -0.6))
        axes.xaxis.set_major_formatter(PercentFormatter(1))

    return _svg(draw, 0.8 + 0.3 * len(results))


def curves(students: dict[str, StudentManifest], name: str, meaning: str) -> Markup | None:
    """Plot one of the students' validation figures by step. Return None if no curve has two points."""
    measured = {
        student: manifest.curve for student, manifest in students.items() if getattr(manifest, name) is not None
    }
    if not any(len(curve) > 1 for curve in measured.values()):
        return None

    def draw(axes: Axes) -> None:
        for student, curve in measured.items():
            axes.plot(
                [point.step for point in curve], [getattr(point, name) for point in curve], marker="o", label=student
            )
        axes.set(xlabel="step", ylabel=f"{name}: {meaning}")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend()

    return _svg(draw)
