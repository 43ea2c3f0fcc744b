"""See to it that the limit on new tokens lets a model write a task's gold answers.

A default limit grows to hold the longest one. A limit of the user's own is refused if no right output fits in it,
and so is a stop string that would end every right output too soon.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.core.errors import KilnError
from tokenkiln.core.json_values import as_text
from tokenkiln.core.limits import remove_matches
from tokenkiln.core.terminal import counted, quoted
from tokenkiln.evaluation.config import TaskConfig
from tokenkiln.evaluation.records import TaskItem

_SPARE = 4  # tokens for the end of the turn, and for an answer that is spelt in other tokens after its prompt
_FOR_A_CALL = 32  # tokens for the marks around a call


@dataclass(frozen=True)
class OwnLimits:
    """The keys with which a task limits its outputs, and which part of a gold answer an output must hold."""

    key: str | None = None  # that of its limit on tokens, unless it has the default of its score
    stop: list[str] = field(default_factory=list)
    final_only: bool = False  # of a worked solution, only the result
    ignore: list[str] = field(default_factory=list)
    is_judged: bool = False  # so a good output need not hold a gold answer

    @classmethod
    def of(cls, task: TaskConfig, score: str) -> "OwnLimits":
        """Return the task's own limits."""
        if score == "judge":
            return cls(is_judged=True)
        key = next((key for key in ("max_new_tokens", "max_plain_tokens") if getattr(task, key)), None)
        if not (key or task.stop):
            return cls()
        return cls(key, task.stop, score in ("number", "math"), task.ignore if score == "exact_match" else [])


def require_no_stop_inside(key: str, items: Sequence[TaskItem], own: OwnLimits) -> None:
    """Raise an error if each right output for some item holds one of the task's stop strings."""

    def has_stop(text: str) -> bool:
        return any(stop in text for stop in own.stop)

    for number, item in enumerate(items, 1):
        if item.calls or not (item.answers and all(map(has_stop, item.answers))):
            continue
        if all(has_stop(_needed_of(key, answer, own)) for answer in item.answers):
            raise KilnError(
                f"{key}.stop: the gold answer of item {quoted(item.id, str(number))} holds a stop string, so even a "
                "perfect model would be cut off. Change stop, or the answer."
            )


def raised_default(items: Sequence[TaskItem], default: int, tokenizer: Tokenizer | None) -> int | None:
    """Return a limit with room for every gold answer, or None if `default` has that.

    It is a power of two, so that editing an answer seldom changes it. A hosted model has no tokenizer here, so each
    byte counts as a token.
    """
    answers = [(answer, _FOR_A_CALL * len(item.calls)) for item in items for answer in item.answers]
    texts = [answer for answer, _ in answers]
    lengths = _count_tokens(texts, tokenizer) if tokenizer else [len(text.encode(errors="replace")) for text in texts]
    needed = _SPARE + max((length + marks for length, (_, marks) in zip(lengths, answers, strict=True)), default=0)
    return 1 << (needed + needed // 4).bit_length() if needed > default else None


def require_room(key: str, items: Sequence[TaskItem], own: OwnLimits, limit: int, tokenizer: Tokenizer | None) -> None:
    """Raise an error if some item has no right output of `limit` tokens. Without a tokenizer, a word counts as one."""
    texts = [_shortest_output(key, item, own, limit) for item in items]
    lengths = _count_tokens(texts, tokenizer) if tokenizer else [len(text.split()) for text in texts]
    if count := sum(length > limit for length in lengths):
        longest = int(np.argmax(lengths))
        raise KilnError(
            f"{key}.{own.key}: {limit:,} is too short for the gold answers of {counted(count, 'item')}, so even a "
            f"perfect model would be cut off. That of item {quoted(items[longest].id, str(longest + 1))} has at least "
            f"{lengths[longest]:,} tokens. Raise {own.key}, or remove it."
        )


def _count_tokens(texts: list[str], tokenizer: Tokenizer) -> list[int]:
    encodable = [text.encode(errors="replace").decode() for text in texts]
    return np.diff(Tokenizer(tokenizer.path, fast=False).encode_flat(encodable)[1]).tolist()


def _shortest_output(key: str, item: TaskItem, own: OwnLimits, limit: int) -> str:
    """Return the least that a model must write to get an item right."""
    if item.calls or item.any_call:  # notations differ, but each has the names and the values
        return " ".join(_values([call["name"] for call in item.calls] if item.alternatives else item.calls))
    if (shortest := min(map(str.strip, item.answers), key=len)) and len(shortest.encode(errors="replace")) < limit:
        return shortest
    return min((_needed_of(key, answer, own) for answer in item.answers), key=len)


def _needed_of(key: str, answer: str, own: OwnLimits) -> str:
    """Return the part of a gold answer that an output must hold."""
    answer = answer.strip()
    for pattern in own.ignore:
        answer = remove_matches(f"{key}.ignore", pattern, answer)
    return _result_of(answer) if own.final_only else answer.strip()


def _result_of(solution: str) -> str:
    from tokenkiln.evaluation.answers.final import gold_answer

    answer = gold_answer(solution)
    return answer.claims[-1] if answer else ""


def _values(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        yield from (text for item in (value.values() if isinstance(value, dict) else value) for text in _values(item))
    else:
        yield as_text(value) or ""
