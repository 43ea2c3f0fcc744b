"""Ways to score a prediction. To add one, write its module with a `SCORER`, and list its name here."""

import importlib.util

from tokenkiln.core.errors import KilnError
from tokenkiln.evaluation.scorers.base import Scorer

_NAMES = (
    "exact_match",
    "number",
    "math",
    "tool_call",
    "judge",
    "likelihood",
    "choice",
    "perplexity",
)
SCORERS: dict[str, Scorer] = {name: importlib.import_module(f"{__name__}.{name}").SCORER for name in _NAMES}


def require_scorer_installed(key: str, score: str) -> None:
    """Raise an error if a scorer needs a package that is not installed."""
    package = SCORERS[score].package
    if package and not importlib.util.find_spec(package):
        raise KilnError(f'{key}: {score} needs {package}. Run `pip install "tokenkiln[{score}]"`.')
