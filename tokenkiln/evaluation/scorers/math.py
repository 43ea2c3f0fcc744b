"""The output's final answer is mathematically equal to the gold one, however each is written."""

from tokenkiln.evaluation.records import Prediction, TaskItem
from tokenkiln.evaluation.results import ScoredItem
from tokenkiln.evaluation.scorers.base import Scorer, ScoringConfig, Unscorable, extracted


def _gold(text: str) -> str | None:
    """Return the answer in a gold text. All of a solution's boxes belong to it."""
    from tokenkiln.evaluation.answers.final import gold_answer

    answer = gold_answer(text)
    return ", ".join(answer.listed if answer.is_marked else answer.claims) if answer else None


def _judge(gold: str, output: str) -> tuple[bool, str | None]:
    """Return whether an output gives a gold answer, and the answer that it gives."""
    from tokenkiln.evaluation.answers.equality import has_several_values, is_in_words, same_answer
    from tokenkiln.evaluation.answers.final import final_answer
    from tokenkiln.evaluation.answers.quantity import read_quantity

    answer = final_answer(output, in_words=is_in_words(gold))
    if answer is None:
        return False, None
    claims, listed = ", ".join(answer.claims), ", ".join(answer.listed)
    if all(same_answer(gold, claim) for claim in answer.claims):
        return True, answer.claims[-1]
    if len(answer.listed) > 1 and has_several_values(gold) and same_answer(gold, listed):
        return True, listed
    return False, listed if has_several_values(gold) and not read_quantity(gold) else claims


def _score(item: TaskItem, prediction: Prediction, settings: ScoringConfig) -> ScoredItem:
    golds = [gold for answer in item.answers if (gold := _gold(answer))]
    if not golds:
        raise Unscorable("its answer is empty")
    text = (prediction.text or "").strip()
    verdicts = [_judge(gold, extracted(text, settings) or "") for gold in golds]
    correct, said = max(verdicts, key=lambda verdict: verdict[0])
    scored = ScoredItem.of(item, text, correct=correct)
    scored.extracted = said
    return scored


def _agree(first: ScoredItem, second: ScoredItem, settings: ScoringConfig) -> bool:
    """Return whether two samples count as the same answer in a majority vote."""
    from tokenkiln.evaluation.answers.equality import same_answer

    one, other = first.extracted or "", second.extracted or ""
    return first.correct == second.correct and (same_answer(one, other) or same_answer(other, one))


SCORER = Scorer(request="generate", score=_score, agree=_agree, max_new_tokens=256, package="math_verify")
