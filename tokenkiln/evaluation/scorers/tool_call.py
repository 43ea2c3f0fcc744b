"""The model makes the gold calls and no others, in any order. Arguments are compared as values."""

import json
from statistics import fmean

from tokenkiln.chat.reading import ANY_MODEL
from tokenkiln.evaluation.alternatives import calls_fit
from tokenkiln.evaluation.records import Objects, Prediction, TaskItem
from tokenkiln.evaluation.results import ScoredItem
from tokenkiln.evaluation.scorers.base import Scorer, ScoringConfig


def _plain(value: object, settings: ScoringConfig) -> object:
    """Bring a value into one form, so that 2.0 equals 2. Neither equals "2", and 1 does not equal true."""
    if isinstance(value, dict):
        return {str(key): _plain(item, settings) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, settings) for item in value]
    if isinstance(value, float):
        return int(value) if value.is_integer() else float(value)
    return value.casefold() if isinstance(value, str) and settings.ignore_case else value


def _spelt(calls: Objects, settings: ScoringConfig) -> str:
    plain = ({"name": call["name"], "arguments": _plain(call["arguments"], settings)} for call in calls)
    return (
        f"[{', '.join(sorted(json.dumps(call, sort_keys=True, ensure_ascii=False, default=repr) for call in plain))}]"
    )


def _score(item: TaskItem, prediction: Prediction, settings: ScoringConfig) -> ScoredItem:
    text = (prediction.text or "").strip()
    calls, unreadable = prediction.calls or [], False
    if not (calls or item.tools):  # the prompt describes its tools in words, so nobody has looked for calls yet
        reply = ANY_MODEL.read(text, tools=[])
        calls, unreadable = reply.calls, bool(reply.fault)
    said = None if unreadable else _spelt(calls, settings)
    scored = ScoredItem.of(item, text, correct=not unreadable and _are_right(calls, item, settings))
    scored.extracted = said
    scored.correct_name = not unreadable and (bool(calls) if item.any_call else _names(calls) == _names(item.calls))
    return scored


def _are_right(calls: Objects, item: TaskItem, settings: ScoringConfig) -> bool:
    if item.any_call:
        return bool(calls)
    if item.alternatives:
        return calls_fit(calls, item)
    return _spelt(calls, settings) == _spelt(item.calls, settings)


def _names(calls: Objects) -> list[str]:
    return sorted(call["name"] for call in calls)


def _summarize(scored: list[ScoredItem]) -> dict[str, float | None]:
    return {"name_accuracy": fmean(bool(item.correct_name) for item in scored)}


SCORER = Scorer(request="generate", score=_score, summarize=_summarize, max_new_tokens=256)
