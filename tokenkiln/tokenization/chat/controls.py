"""Finds the marks in a template that were meant as single tokens, and that this tokenizer would spell out."""

import re

from tokenkiln.tokenization.chat.habits import Habits
from tokenkiln.tokenization.tokenizer import Tokenizer

_LOOKS_LIKE_ONE = re.compile(r"<[|\uff5c][^<>\s]+>|<[^<>\s]+\|>|<[a-z]+_of_[a-z]+>|</s>|<extra_id_\d+>")


def missing_controls(habits: Habits, tokenizer: Tokenizer) -> list[str]:
    marks = _LOOKS_LIKE_ONE.findall(" ".join([habits.prompt, *sorted(habits.terminators)]))
    unknown = [mark for mark in dict.fromkeys(marks) if mark not in tokenizer.controls]
    return [mark for mark in unknown if mark.encode() not in tokenizer.pieces]
