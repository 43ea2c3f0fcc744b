"""Apply a source's `check`: to a model's samples, which take the place of a row's own answer, or else to that answer.

A user's function and a judge have been asked beforehand (`checking.py`), so this only looks up what they said.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from xxhash import xxh3_128_hexdigest

from tokenkiln.chat.messages import Chat, Message, SizedDrop, as_question
from tokenkiln.chat.reading import BROKEN_CHARACTER, FAULTS
from tokenkiln.chat.reasoning import split_inline_thought
from tokenkiln.chat.tools import calls_of
from tokenkiln.core.errors import DroppedRow, KilnError, choose
from tokenkiln.core.json_values import Row, parse, to_json_text
from tokenkiln.core.settings import select_keys
from tokenkiln.data.filters import RowFilter
from tokenkiln.data.formats.base import Sample
from tokenkiln.data.formats.converter import Converter
from tokenkiln.evaluation.judges.prompt import JudgePrompt, columns_of, output_of, question_key, values_in
from tokenkiln.evaluation.records import Prediction, TaskItem
from tokenkiln.evaluation.scorers import SCORERS
from tokenkiln.evaluation.scorers.base import ScoringConfig, Unscorable, extracted
from tokenkiln.preparation.config import FormatPlan
from tokenkiln.preparation.format_input import FormatInput
from tokenkiln.preparation.records import CUT_OFF, NO_PAIR, NOT_KEPT, REJECTED_BY_CHECK
from tokenkiln.preparation.samples import Answer, AnsweredRow, read_answered

_NO_VERDICT = "the judge gave no verdict"
_UNUSABLE = {
    "max_new_tokens": CUT_OFF,
    "context": "cut off at the end of the model's context",
    "too_long": "the prompt is longer than the model's context",
    "filtered": "the server's filter stopped it",
    "malformed": "its markup or its calls cannot be read",
}


@dataclass(frozen=True)
class Case:
    """One answer to check, for the row `number`. `prompt` is its last request, and `gold` the row's own answer."""

    number: int
    row: Row
    text: str  # without its reasoning
    calls: list[Row]
    prompt: str = ""
    gold: str = ""

    @property
    def key(self) -> str:
        """Return the hash under which a function's verdict is stored."""
        return xxh3_128_hexdigest(to_json_text([self.text, self.row]).encode(errors="backslashreplace"))


class _Verdict(NamedTuple):
    reason: str | None = None  # why an answer is not used
    score: float | None = None  # a judge's

    def detail(self, *parts: str) -> str:
        return ", ".join([*parts, *([] if self.score is None else [f"score {self.score:.3g}"])])


class Checker:
    """A source's `check`, with the verdicts in `given`. `shows_reasoning` says what the source's template does."""

    def __init__(self, plan: FormatPlan, given: FormatInput, shows_reasoning: bool = True) -> None:
        assert plan.check
        self._plan, self._check, self._given, self._shows_reasoning = plan, plan.check, given, shows_reasoning
        self._scorer = SCORERS[choose("score", plan.check.score, SCORERS)] if plan.check.needs_gold else None
        if judge := plan.judge:
            self._prompt, self._columns, self._salt = JudgePrompt(judge), columns_of(judge), judge.salt
            usual = -math.inf if plan.check.keep in ("best", "pair") else judge.rubric.middle
            self._min_score = usual if plan.check.min_score is None else plan.check.min_score

    def question(self, case: Case) -> str:
        """Return what the judge is asked about an answer."""
        values, output = values_in(case.row, self._columns), output_of(case.text, case.calls)
        try:
            return self._prompt(values, output, case.prompt, case.gold)
        except KilnError as error:
            raise KilnError(f"sources.{self._plan.source}: row {case.number}: {error}") from None

    def cases(self) -> Iterator[Case]:
        """Yield each answer of the source that passes as far as the verdicts in `given` go."""
        plan, convert = self._plan, Converter(self._plan.formatting, self._plan.is_generated)
        row_filter = RowFilter(f"sources.{plan.source}", plan.filters, plan.formatting.ignore_columns)
        with self._given.file.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                answered = read_answered(line) if plan.is_generated else None
                row = answered.row if answered else parse(line)
                if row is None or (not answered and row_filter.left_out(row, number)):
                    continue
                try:
                    samples, _ = convert(row)
                except KilnError as error:
                    raise KilnError(f"sources.{plan.source}: row {number}: {error}") from None
                found = (
                    self._generated_cases(number, answered, samples) if answered else _own_cases(number, row, samples)
                )
                yield from (case for case in found if case and not self._verdict(case).reason)

    def _generated_cases(self, number: int, line: AnsweredRow, samples: list[Sample]) -> Iterator[Case]:
        for sample, question in zip(samples, line.questions, strict=True):
            if not question.dropped and isinstance(sample, Chat):
                chat, gold = as_question(sample, self._plan.formatting.system)
                for answer in question.answers:
                    if not self._fault(number, answer, gold):
                        yield _case_of(number, line.row or {}, chat, answer.message, gold)

    def filter(self, number: int, row: Row, samples: list[Sample]) -> Iterator[Sample]:
        """Yield each of a row's own samples that passes, and a DroppedRow for each other one."""
        verdict = _Verdict()
        for sample, case in zip(samples, _own_cases(number, row, samples), strict=True):
            if not (isinstance(sample, Chat) and sample.is_rejected):  # that shares the fate of the chosen one
                verdict = self._verdict(case) if case else _Verdict()
            if verdict.reason and isinstance(sample, Chat):
                yield SizedDrop(verdict.reason, verdict.detail(), sample)
            else:
                yield DroppedRow(verdict.reason, verdict.detail()) if verdict.reason else sample

    def fill(self, number: int, line: AnsweredRow, samples: list[Sample]) -> Iterator[Sample]:
        """Yield a chat for each generated sample that is kept, and a DroppedRow for each other one.

        `samples` are the conversations that row `number` makes, and `line` has the model's answers to them.
        """
        before, is_pair = 0, self._check.keep == "pair"  # samples of the row's earlier questions
        for pair, (sample, question) in enumerate(zip(samples, line.questions, strict=True), 1):
            if question.dropped or not isinstance(sample, Chat):
                yield DroppedRow(*question.dropped) if question.dropped else sample
                continue
            chat, gold = as_question(sample, self._plan.formatting.system)
            verdicts = [
                _Verdict(fault)
                if (fault := self._fault(number, answer, gold))
                else self._verdict(_case_of(number, line.row or {}, chat, answer.message, gold))
                for answer in question.answers
            ]
            kept = self._kept(question.answers, verdicts)
            for place, i in enumerate(kept):
                answered = self._answered(chat, question.answers[i])
                yield replace(answered, pair=pair, is_rejected=place == 1) if is_pair else answered
            for i, verdict in enumerate(verdicts):
                if i not in kept:
                    reason = verdict.reason or (NOT_KEPT if kept else NO_PAIR)
                    detail = verdict.detail(f"sample {before + i + 1}")
                    yield SizedDrop(reason, detail, self._answered(chat, question.answers[i]))
            before += len(verdicts)

    def _kept(self, answers: list[Answer], verdicts: list[_Verdict]) -> list[int]:
        """Return the indices of one prompt's samples to keep. For a pair, the chosen one comes first."""
        keep, passed = self._check.keep, [i for i, verdict in enumerate(verdicts) if not verdict.reason]

        def rank(i: int) -> tuple[bool, float]:
            reason, score = verdicts[i]
            return not reason, -math.inf if score is None else score

        if keep == "all" or not passed:
            return passed
        if keep == "shortest":
            return [min(passed, key=lambda i: (answers[i].tokens, len(str(answers[i].message))))]
        best = passed[0] if keep == "first" else max(passed, key=rank)
        if keep != "pair":
            return [best]
        worst = min((i for i, verdict in enumerate(verdicts) if verdict.reason in (None, REJECTED_BY_CHECK)), key=rank)
        return [best, worst] if rank(worst) < rank(best) else []

    def _verdict(self, case: Case) -> _Verdict:
        """Look up what the function and the judge have said about an answer."""
        if self._given.rejected and case.key in self._given.rejected:
            return _Verdict(REJECTED_BY_CHECK)
        if self._given.scores is None:
            return _Verdict()
        if (score := self._given.scores[question_key(self._salt, self.question(case))]) is None:
            return _Verdict(_NO_VERDICT)
        return _Verdict(None if score >= self._min_score else REJECTED_BY_CHECK, score)

    def _fault(self, number: int, answer: Answer, gold: Message | None) -> str | None:
        """Return why a sample is unfinished or does not match the row's answer, or None."""
        assert self._given.limit
        if answer.cause:
            return f"the server {'gave no answer' if answer.ended == 'failed' else 'ended it'}: {answer.cause}"
        if reason := _UNUSABLE.get(answer.ended_under(self._given.limit)):
            return reason
        if answer.fault:
            return FAULTS[answer.fault]
        if BROKEN_CHARACTER in answer.message.get("reasoning_content", ""):  # which is trained, though never scored
            return FAULTS["broken_character"]
        text = answer.message["content"]
        if not (text.strip() or "tool_calls" in answer.message):
            return "empty answer"
        if not self._scorer:
            return None
        if gold is None:
            return "the row has no answer to check against"
        scoring = select_keys(ScoringConfig, self._check)
        _, right = split_inline_thought(gold["content"])
        right = extracted(right, scoring) or right
        item = TaskItem(id=str(number), description="", prompt="", groups={}, answers=[right], calls=calls_of(gold))
        try:
            scored = self._scorer.score(item, Prediction(text=text, calls=calls_of(answer.message)), scoring)
        except Unscorable as error:
            return f"the row cannot be checked: {error}"
        return None if scored.correct else REJECTED_BY_CHECK

    def _answered(self, chat: Chat, answer: Answer) -> Chat:
        message = dict(answer.message)
        if not self._shows_reasoning and (reasoning := message.pop("reasoning_content", None)):
            message["content"] = f"<think>\n{reasoning}\n</think>\n\n{message['content']}"
        # Earlier answers are the row's own, and would be trained once for each sample.
        untrained = {} if self._plan.formatting.train_on == "all" else {"weight": 0}
        earlier = [each | untrained if each["role"] == "assistant" else dict(each) for each in chat.messages]
        return replace(chat, messages=[*earlier, message], group=chat.group or repr(chat.messages))


def _case_of(number: int, row: Row, asked: Chat, answer: Message, gold: Message | None) -> Case:
    prompt = next((each["content"] for each in reversed(asked.messages) if each["role"] == "user"), "")
    right = output_of(split_inline_thought(gold["content"])[1], calls_of(gold)) if gold else ""
    return Case(number, row, answer["content"], calls_of(answer), prompt, right)


def _own_cases(number: int, row: Row, samples: list[Sample]) -> Iterator[Case | None]:
    """Yield each sample's last answer or its document, or None if it has nothing to check."""
    for sample in samples:
        if not isinstance(sample, Chat):
            yield None if isinstance(sample, DroppedRow) else Case(number, row, sample.text, [])
            continue
        last = max((i for i, each in enumerate(sample.messages) if each["role"] == "assistant"), default=None)
        if last is None or sample.is_rejected:
            yield None
            continue
        answer = sample.messages[last]
        bare = answer | {"content": split_inline_thought(answer["content"])[1]}
        yield _case_of(number, row, Chat(sample.messages[:last]), bare, answer)
