"""Score a model's answers on a task by a judge's verdicts."""

from collections.abc import Sequence
from statistics import fmean

from tokenkiln.core.terminal import counted, tally
from tokenkiln.evaluation.judges.config import JudgePlan
from tokenkiln.evaluation.judges.judging import Judging
from tokenkiln.evaluation.judges.prompt import JudgePrompt
from tokenkiln.evaluation.records import Prediction, TaskItem
from tokenkiln.evaluation.results import Headline, ScoredItem
from tokenkiln.evaluation.scorers.base import ScoringConfig
from tokenkiln.evaluation.statistics import mean_of
from tokenkiln.evaluation.summary import Summary, mean_numbers, score_each


class JudgedAnswers:
    """One model's answers on one task. `predictions` has each item's samples in turn."""

    def __init__(self, plan: JudgePlan, items: Sequence[TaskItem], predictions: Sequence[Prediction]) -> None:
        self._rubric, self._samples, prompt = plan.rubric, len(predictions) // len(items), JudgePrompt(plan)
        self._records = score_each(plan.key, ScoringConfig(score="judge"), items, predictions)
        self._questions: dict[int, str] = {}  # by the record. An output that is no answer has none
        for number, record in enumerate(self._records):
            if predictions[number].is_answered:
                item = items[number // self._samples]
                self._questions[number] = prompt(item.columns, record.prediction, item.prompt, item.answers[0])

    def questions(self) -> list[str]:
        """Return what the judge is asked."""
        return list(self._questions.values())

    def summarize(self, judging: Judging) -> Summary:
        """Get the verdicts, and compute the task's metrics. An output that is no answer gets the lowest score."""
        made, rubric, each = judging.judge(self.questions), self._rubric, self._records
        for number, record in enumerate(each):
            record.score = rubric.lowest
            if question := self._questions.get(number):
                judgement = judging[question]
                record.score, record.mass = judgement.score(rubric), round(judgement.mass, 6)
        records = [self._combined(each[start : start + self._samples]) for start in range(0, len(each), self._samples)]
        mean = mean_of([record.outcome() for record in records])
        headline = Headline(metric="score", value=mean.accuracy, stderr=mean.stderr, n=mean.n, is_share=False)
        unreadable, warnings = sum(record.score is None for record in each), []
        if unreadable:
            causes = f" ({tally(made.causes)})" if made.causes else ""
            warnings.append(
                f"the judge gave no verdict on {counted(unreadable, 'answer')}{causes}, which the score omits"
            )
        metrics: dict[str, object] = {"mass": made.mass, "unreadable": unreadable}
        return Summary(records, headline, metrics, {}, mean_numbers(each), warnings, made)

    def _combined(self, samples: list[ScoredItem]) -> ScoredItem:
        """Return an item's record, with the mean of its samples' scores. One without any has no weight."""
        for sample in samples:
            sample.correct = isinstance(sample.score, float) and sample.score > self._rubric.middle
        record = samples[0].with_samples(samples) if len(samples) > 1 else samples[0]
        scores = [sample.score for sample in samples if isinstance(sample.score, float)]
        record.score = record.value = fmean(scores) if scores else None
        record.weight = 1 if scores else 0
        return record
