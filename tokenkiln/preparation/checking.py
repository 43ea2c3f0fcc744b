"""Before a source is formatted, get the verdicts of its `check`: first a user's function's, and then a judge's."""

import heapq
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path

from tokenkiln.core.context import RunContext
from tokenkiln.core.terminal import shortened
from tokenkiln.evaluation.judges.config import JudgePlan
from tokenkiln.evaluation.judges.judging import Judging, estimate_judging
from tokenkiln.evaluation.judges.prompt import columns_of, output_of, require_columns
from tokenkiln.evaluation.judges.records import JudgedBy
from tokenkiln.preparation.checks import Checker
from tokenkiln.preparation.config import FormatPlan
from tokenkiln.preparation.format_input import FormatInput, format_input
from tokenkiln.preparation.records import ExamplesManifest, Extremes, JudgedAnswer
from tokenkiln.preparation.verdicts import Verdicts, check_key, collect_verdicts

_EXTREMES, _CHARS = 3, 600  # answers at each end of the judge's scale that the report shows, and their length


@dataclass
class Checked:
    """A source's lines with the verdicts on their answers, and what is to be stored of those."""

    given: FormatInput
    verdicts: Verdicts | None = None
    judged: tuple[Judging, JudgedBy, Extremes] | None = None

    def write(self, folder: Path, manifest: ExamplesManifest) -> None:
        """Store the verdicts in an artifact's draft."""
        if self.verdicts:
            self.verdicts.write(folder)
            manifest.checked_by = self.verdicts.checked_by
        if self.judged:
            judging, manifest.judged_by, manifest.extremes = self.judged
            judging.write(folder)


@contextmanager
def checked_input(plan: FormatPlan, ctx: RunContext) -> Iterator[Checked]:
    """Yield a source's input with all verdicts. Their journals are deleted if the block succeeds."""
    with format_input(plan, ctx) as given, ExitStack() as stack:
        checked = Checked(given)
        if check_key(plan):
            checked.verdicts = collect_verdicts(plan, ctx, given)
            checked.given = replace(given, rejected=checked.verdicts.rejected)
        if plan.judge:
            checker = Checker(plan, checked.given)
            _require_columns(plan.judge, checker)
            judging = stack.enter_context(Judging(plan.judge, ctx, ("formatted", plan.source)))
            made = judging.judge(lambda: map(checker.question, checker.cases()))
            checked.judged = judging, made, _extremes(plan.judge, checker, judging)
            checked.given = replace(checked.given, scores=judging.scores())
        yield checked
    if checked.verdicts and not ctx.scratch:
        checked.verdicts.journal.remove()


def _require_columns(judge: JudgePlan, checker: Checker) -> None:
    present, has_answers = set[str](), False
    for case in checker.cases():
        present.update(case.row)
        has_answers |= bool(case.gold)
    if present:
        require_columns(judge.key, columns_of(judge), present, has_answers)


def _extremes(judge: JudgePlan, checker: Checker, judging: Judging) -> Extremes:
    best, worst, by_score = list[JudgedAnswer](), list[JudgedAnswer](), attrgetter("score")
    for case in checker.cases():
        if (score := judging[checker.question(case)].score(judge.rubric)) is not None:
            texts = (shortened(text, _CHARS) for text in (case.prompt, output_of(case.text, case.calls)))
            if (answer := JudgedAnswer(case.number, round(score, 4), *texts)) not in (*best, *worst):
                best = heapq.nlargest(_EXTREMES, [*best, answer], by_score)
                worst = heapq.nsmallest(_EXTREMES, [*worst, answer], by_score)
    return Extremes(best, worst)


def estimate_check(plan: FormatPlan, ctx: RunContext) -> str | None:
    """Say how many verdicts a source's judge may have to give. A user's function is not called for that."""
    if not plan.judge:
        return None
    with format_input(plan, ctx) as given:
        checker = Checker(plan, given)
        return estimate_judging(plan.judge, ctx, ("formatted", plan.source), map(checker.question, checker.cases()))
