"""The output's final expression is mathematically equal to the gold one, as math-verify judges it."""

import logging
import re
from functools import lru_cache
from typing import Any

from tokenkiln.evaluation.records import Prediction, ScoredItem, TaskItem
from tokenkiln.evaluation.scorers.base import Scorer, ScoringConfig, Unscorable, extracted

# A text is a bare expression, such as 2\sqrt{3}, if it has no maths delimiters, and no words outside LaTeX commands.
_MARKED_AS_MATH = re.compile(r"\\boxed|\\\(|\\\[|(?<!\\)\$.*\$", re.DOTALL)
_COMMAND = re.compile(r"\\(?:text\w*|mbox|begin|end)\{[^{}]*\}|\\[a-zA-Z]+|sqrt|sin|cos|tan|log|exp")
_WORD = re.compile(r"[^\W\d_]{4}|[^\W\d_]{2} ")  # shorter runs of letters may be variables, as in 2xy


@lru_cache(maxsize=4096)
def _parsed(text: str) -> list[Any]:
    """Return math-verify's reading of a text: [expression, its text], or a shorter list if it finds none."""
    from math_verify import parse

    logging.getLogger("math_verify").setLevel(logging.CRITICAL)  # its warnings quote the text, which may be private
    if "####" in text and r"\boxed" not in text and len(last := text.rpartition("####")[2].strip().splitlines()) == 1:
        text = last[0]  # GSM8K writes the final answer after ####
    # Outside $...$ or \boxed, math-verify takes only a number, and would read 2\sqrt{3} as 2.
    is_bare = not (_MARKED_AS_MATH.search(text) or _WORD.search(_COMMAND.sub("", text)) or "\n" in text)
    return parse(f"${text.removesuffix('.')}$" if is_bare else text)


def _equal(gold: str, said: str) -> bool:
    from math_verify import verify

    return bool(verify(_parsed(gold), _parsed(said)))


def _as_gold(answer: str) -> str:
    """Mark a gold answer as maths if math-verify finds none in it, as with the word "even"."""
    return answer if _parsed(answer) else f"${answer}$"


def _score(item: TaskItem, prediction: Prediction, settings: ScoringConfig) -> ScoredItem:
    golds = [gold for answer in item.answers if _parsed(gold := _as_gold(answer.strip()))]
    if not golds:
        raise Unscorable("math-verify cannot read its answer")
    text = (prediction.text or "").strip()
    said = (extracted(text, settings) or "").strip()
    scored = ScoredItem.of(item, text, correct=any(_equal(gold, said) for gold in golds))
    scored.extracted = str(_parsed(said)[-1]) if _parsed(said) else None
    return scored


def _agree(first: ScoredItem, second: ScoredItem, settings: ScoringConfig) -> bool:
    """Return whether two samples count as the same answer in a majority vote."""
    if first.correct != second.correct:
        return False
    return first.extracted == second.extracted or _equal(f"${first.extracted}$", f"${second.extracted}$")


SCORER = Scorer(request="generate", score=_score, agree=_agree, max_new_tokens=256, package="math_verify")
