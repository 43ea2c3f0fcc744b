"""How a model's answers fared in each source that it wrote."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from tokenkiln.artifacts.examples import NOT_KEPT, REJECTED_BY_CHECK, Drop, Examples
from tokenkiln.artifacts.generated import ANSWERS, Answer, Generated, GeneratedManifest
from tokenkiln.rows.answered import read_answered
from tokenkiln.rows.values import to_json_text
from tokenkiln.util.text import printable

_SHOWN, _CHARS_SHOWN, _ROWS_SEARCHED = 3, 1200, 5000


@dataclass(frozen=True)
class ShownAnswer:
    row: int
    verdict: str
    given: str  # the row
    text: str


@dataclass
class WrittenSummary:
    manifest: GeneratedManifest
    passed: int  # finished, and accepted by the check if there is one
    rejected: int
    examples: int
    kept_samples: list[ShownAnswer] = field(default_factory=list)
    rejected_samples: list[ShownAnswer] = field(default_factory=list)


def summarise_written(generated: Generated, examples: Examples, is_private: Callable[[str], bool]) -> WrittenSummary:
    verdicts = Counter[str]()
    by_row: dict[int, dict[str, str]] = {}  # a row → the reason for each of its samples that was dropped
    for drop in examples.lines("dropped.jsonl", Drop):
        if drop.detail.startswith("sample "):
            verdicts[drop.reason] += 1
            if drop.row <= _ROWS_SEARCHED:
                by_row.setdefault(drop.row, {})[drop.detail] = drop.reason
    passed = generated.manifest.samples - verdicts.total() + verdicts[NOT_KEPT]
    summary = WrittenSummary(generated.manifest, passed, verdicts[REJECTED_BY_CHECK], len(examples))
    with generated.file(ANSWERS).open("rb") as lines:
        for number, line in zip(range(1, _ROWS_SEARCHED + 1), lines, strict=False):
            if min(len(summary.kept_samples), len(summary.rejected_samples)) == _SHOWN:
                break
            answered = read_answered(line)
            given = "\n".join(f"{name}: {value}" for name, value in (answered.row or {}).items())
            for place, answer in enumerate((each for question in answered.questions for each in question.answers), 1):
                verdict = by_row.get(number, {}).get(f"sample {place}", "kept")
                shown = summary.kept_samples if verdict == "kept" else summary.rejected_samples
                wanted = verdict != NOT_KEPT and len(shown) < _SHOWN and all(each.row != number for each in shown)
                if wanted and not is_private(f"{given} {_text(answer)}"):
                    shown.append(ShownAnswer(number, verdict, _short(given), _short(_text(answer))))
    return summary


def _text(answer: Answer) -> str:
    calls = [to_json_text(call["function"]) for call in answer.message.get("tool_calls", ())]
    return "\n\n".join(filter(None, [answer.message.get("reasoning_content"), answer.message.get("content"), *calls]))


def _short(text: str) -> str:
    return printable(
        text if len(text) <= _CHARS_SHOWN else f"{text[: _CHARS_SHOWN // 2]} […] {text[-_CHARS_SHOWN // 2 :]}"
    )
