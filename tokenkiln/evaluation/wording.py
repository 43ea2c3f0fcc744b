"""Scores in words, for the terminal and the report."""

from collections.abc import Mapping

from tokenkiln.artifacts.results import Headline

_ENDINGS = {
    "end_token": "ended by themselves",
    "stop": "reached a stop string",
    "max_new_tokens": "hit max_new_tokens",
    "context": "filled the context",
    "too_long": "had too long a prompt",
    "generator": "were ended by the generator",
    "filtered": "were stopped by the server's filter",
    "malformed": "could not be read",
}


def describe_endings(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {_ENDINGS.get(reason, reason)}" for reason, count in counts.items())


def figure(value: float) -> str:
    if abs(value) >= 1e6:
        return f"{value:.3g}"
    return f"{value:.4f}" if abs(value) < 10 else f"{value:,.2f}"


def score_line(headline: Headline, others: dict[str, float]) -> str:
    error = "" if headline.stderr is None else f" ± {figure(headline.stderr)}"
    rest = "".join(f", {name} {figure(value)}" for name, value in others.items())
    return f"{headline.metric} {figure(headline.value)}{error}{rest}, n = {headline.n:,}"
