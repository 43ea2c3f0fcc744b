"""Ways to score a prediction. To add one, write its module and list it here."""

from tokenkiln.evaluation.scorers import choice, exact_match, likelihood, mathematics, number, perplexity, tool_call
from tokenkiln.evaluation.scorers.base import Scorer

SCORERS: dict[str, Scorer] = {
    "exact_match": exact_match.SCORER,
    "number": number.SCORER,
    "math": mathematics.SCORER,
    "tool_call": tool_call.SCORER,
    "likelihood": likelihood.SCORER,
    "choice": choice.SCORER,
    "perplexity": perplexity.SCORER,
}
