"""Choose the texts that the report shows: training examples and generated samples."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.chat.tools import calls_of
from tokenkiln.core.json_values import to_json_text
from tokenkiln.core.terminal import printable, shortened
from tokenkiln.distill.hardest import hardest_first
from tokenkiln.evaluation.decontamination import QuoteFinder
from tokenkiln.preparation.records import NO_PAIR, NOT_KEPT, REJECTED_BY_CHECK, Drop, Example, Examples
from tokenkiln.preparation.samples import Answer, Generated, GeneratedManifest, read_answered
from tokenkiln.report.facts import Facts

_EACH_SOURCE, _LEAST_LIKELY, _ALTERNATIVES = 2, 5, 5
_PROMPT_SHOWN, _ANSWER_SHOWN, _VIEWS_SHOWN = 150, 250, 3

_SAMPLES_SHOWN, _CHARS_SHOWN, _ROWS_SEARCHED = 3, 1200, 5000


@dataclass(frozen=True)
class ShownToken:
    """One token of an example on the page."""

    text: str
    target: bool
    tip: str | None  # what the teacher expected in its place


@dataclass(frozen=True)
class Excerpt:
    """The part of a sequence around its first target, token by token."""

    tokens: list[ShownToken]
    skipped: int  # tokens before those shown
    remaining: int  # tokens left out after the ones shown


@dataclass(frozen=True)
class ShownExample:
    """An example on the page, and what each teacher with a view of its own reads in its place."""

    source: str
    row: int
    teacher: str | None
    loss: float | None
    text: Excerpt
    views: dict[str, list[Excerpt]]
    half: str  # which answer of a pair it is, if any


class ExampleViewer:
    """A chooser of examples to show. It skips any that quote a task in `private`."""

    def __init__(self, facts: Facts, tokenizer: Tokenizer, private: QuoteFinder) -> None:
        self._facts, self._tokenizer, self._private = facts, tokenizer, private

    def first_of(self, source: str) -> list[ShownExample]:
        """Return a source's first examples, with the first covering teacher's alternatives for each target."""
        shown = []
        for index in islice(self._public(source, range(len(self._facts.sources[source]))), _EACH_SOURCE):
            teacher = next((name for name, covered in self._facts.logits.items() if index < len(covered[source])), None)
            shown.append(self._sample(source, index, teacher, list(self._facts.logits)))
        return shown

    def least_likely(self, teacher: str) -> list[ShownExample]:
        """Return the examples on which a teacher has its highest loss."""
        ranked = hardest_first(self._facts.logits[teacher], self._facts.sources)
        public = ((source, index) for _, source, index in ranked if list(self._public(source, [index])))
        return [self._sample(source, index, teacher, [teacher]) for source, index in islice(public, _LEAST_LIKELY)]

    def _public(self, source: str, indices: Iterable[int]) -> Iterator[int]:
        """Yield the indices of those examples that quote no private task."""
        for index in indices:
            if not self.is_private(self._tokenizer.decode(self._facts.sources[source][index].tokens)):
                yield int(index)

    def is_private(self, text: str) -> bool:
        """Say whether a text quotes a private task."""
        if not self._private:
            return False
        data = text.encode(errors="replace")
        return bool(self._private.find(data, np.array([0, len(data)])))

    def _sample(self, source: str, index: int, teacher: str | None, readers: list[str]) -> ShownExample:
        example, tips, loss = self._facts.sources[source][index], {}, None
        if teacher:
            logits = self._facts.logits[teacher][source]
            rows, shown = logits[index], _shown_range(example, _PROMPT_SHOWN)
            described = zip(logits.row_positions(example.mask).tolist(), rows.ids, rows.logprobs, strict=True)
            for at, ids, logprobs in described:
                if at in shown:
                    real = self._tokenizer.decode([example.tokens[at]])
                    tips[at] = f"{teacher}, in place of {real!r}:\n{self._tip(ids, logprobs) or 'no row'}"
            loss = None if np.isnan(rows.loss) else rows.loss
        text = _excerpt(example, self._tokenizer.token_texts, _PROMPT_SHOWN, tips)
        views = {name: excerpts for name in readers if (excerpts := self._view(name, source, index))}
        half = example.half if self._facts.sources[source].manifest.has_pairs else ""
        return ShownExample(source, example.row, teacher, loss, text, views, half)

    def _view(self, teacher: str, source: str, index: int) -> list[Excerpt]:
        """Return what a teacher read for an example, if it has a view of its own and that quotes no private task."""
        logits = self._facts.logits[teacher][source]
        if index >= len(logits) or (view := logits.view) is None:
            return []
        sequences = [view[number] for number in view.sequences_for(self._facts.sources[source], index)[:_VIEWS_SHOWN]]
        public = [each for each in sequences if not self.is_private("".join(view.token_texts(each.tokens)))]
        return [_excerpt(sequence, view.token_texts, 2 * _PROMPT_SHOWN, {}) for sequence in public]

    def _tip(self, ids: np.ndarray, logprobs: np.ndarray) -> str:
        pairs = zip(ids[:_ALTERNATIVES], np.exp(logprobs), strict=False)
        return "\n".join(f"{probability:6.1%}  {self._tokenizer.decode([token])!r}" for token, probability in pairs)


def _shown_range(example: Example, before: int) -> range:
    """Return the positions to show, of which up to `before` lie before the first target."""
    start = max(0, int(example.mask.argmax()) - before)
    return range(start, min(len(example.tokens), start + before + _ANSWER_SHOWN))


def _excerpt(
    example: Example, texts_of: Callable[[np.ndarray], list[str]], before: int, tips: dict[int, str]
) -> Excerpt:
    shown = _shown_range(example, before)
    texts = zip(shown, texts_of(example.tokens[shown.start : shown.stop]), strict=True)
    tokens = [ShownToken(printable(text), bool(example.mask[at]), tips.get(at)) for at, text in texts]
    return Excerpt(tokens, shown.start, len(example.tokens) - shown.stop)


@dataclass(frozen=True)
class ShownAnswer:
    """A generated sample on the page, and what its source's `check` made of it."""

    row: int
    verdict: str
    given: str  # the row
    text: str


@dataclass
class SampleSummary:
    """How a source's generated samples fared, with a few kept and rejected ones to show."""

    manifest: GeneratedManifest
    passed: int | None  # finished, and accepted by the check if there is one
    rejected: int
    examples: int
    kept_samples: list[ShownAnswer] = field(default_factory=list)
    rejected_samples: list[ShownAnswer] = field(default_factory=list)


def summarize_samples_of(generated: Generated, examples: Examples, is_private: Callable[[str], bool]) -> SampleSummary:
    """Count a source's generated samples by their verdicts, and choose some to show."""
    verdicts = Counter[str]()
    by_row: dict[int, dict[str, str]] = {}  # a row → the reason for each of its samples that was dropped
    for drop in examples.lines("dropped.jsonl", Drop):
        if drop.detail.startswith("sample "):
            verdicts[drop.reason] += 1
            if drop.row <= _ROWS_SEARCHED:
                by_row.setdefault(drop.row, {})[drop.detail.partition(",")[0]] = drop.reason
    passed = generated.manifest.samples - verdicts.total() + verdicts[NOT_KEPT] + verdicts[NO_PAIR]
    summary = SampleSummary(generated.manifest, passed, verdicts[REJECTED_BY_CHECK], len(examples))
    if examples.manifest.has_pairs:  # a rejected sample may be in a pair, which the source's examples show
        return replace(summary, passed=None)
    with closing(generated.row_lines()) as lines:
        for number, line in zip(range(1, _ROWS_SEARCHED + 1), lines, strict=False):
            if min(len(summary.kept_samples), len(summary.rejected_samples)) == _SAMPLES_SHOWN:
                break
            answered = read_answered(line)
            given = "\n".join(f"{name}: {value}" for name, value in (answered.row or {}).items())
            for place, answer in enumerate((each for question in answered.questions for each in question.answers), 1):
                verdict = by_row.get(number, {}).get(f"sample {place}", "kept")
                shown = summary.kept_samples if verdict == "kept" else summary.rejected_samples
                wanted = (
                    verdict != NOT_KEPT and len(shown) < _SAMPLES_SHOWN and all(each.row != number for each in shown)
                )
                if wanted and not is_private(f"{given} {_text(answer)}"):
                    shown.append(
                        ShownAnswer(
                            number, verdict, *(shortened(text, _CHARS_SHOWN) for text in (given, _text(answer)))
                        )
                    )
    return summary


def _text(answer: Answer) -> str:
    calls = map(to_json_text, calls_of(answer.message))
    return "\n\n".join(filter(None, [answer.message.get("reasoning_content"), answer.message.get("content"), *calls]))
