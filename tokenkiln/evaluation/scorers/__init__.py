"""Ways to score a prediction. To add one, write its module and list it here."""

from tokenkiln.evaluation.scorers import choice, exact_match, likelihood, number
from tokenkiln.evaluation.scorers.base import Scorer

SCORERS: dict[str, Scorer] = {
    "exact_match": exact_match.SCORER,
    "number": number.SCORER,
    "likelihood": likelihood.SCORER,
    "choice": choice.SCORER,
}
