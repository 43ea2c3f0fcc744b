"""Lines of answers.jsonl. They hold users' rows, so numbers keep their spelling there as they do in raw rows."""

import msgspec

from tokenkiln.artifacts.generated import AnsweredRow
from tokenkiln.rows.values import parse


def read_answered(line: bytes) -> AnsweredRow:
    return msgspec.convert(parse(line), AnsweredRow)
