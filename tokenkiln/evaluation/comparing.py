"""Two models on one task, with all that makes the comparison unfair."""

from dataclasses import dataclass

from tokenkiln.artifacts.results import Results
from tokenkiln.evaluation.statistics import paired_difference


@dataclass(frozen=True)
class Comparison:
    task: str
    first: str
    second: str
    difference: float
    stderr: float
    n: int
    metric: str
    is_share: bool
    warnings: list[str]


def compare(task: str, first: str, second: str, a: Results, b: Results) -> Comparison | None:
    """None if the main metric has no value for each item."""
    headline = a.headline()
    if not (headline.pairs and b.headline().pairs and headline.metric == b.headline().metric):
        return None
    paired = paired_difference(a.outcomes(), b.outcomes())
    ours, theirs = a.manifest.warnings, b.manifest.warnings
    warnings = [f"both: {text}" if text in theirs else f"{first}: {text}" for text in ours]
    warnings += [f"{second}: {text}" for text in theirs if text not in ours]
    return Comparison(
        task, first, second, paired.difference, paired.stderr, paired.n, headline.metric, headline.is_share, warnings
    )
