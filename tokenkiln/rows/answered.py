"""Lines of answers.jsonl. They hold users' rows, so numbers keep their spelling there as they do in raw rows."""

import msgspec

from tokenkiln.artifacts.generated import Answer, AnsweredRow
from tokenkiln.rows.values import parse, serialize


def _plain(value: object) -> object:
    if isinstance(value, msgspec.Struct):
        return {name: _plain(part) for name, part in msgspec.structs.asdict(value).items()}
    return [_plain(part) for part in value] if isinstance(value, list) else value


def to_line(record: Answer | AnsweredRow) -> bytes:
    return serialize(_plain(record))


def read_answered(line: bytes) -> AnsweredRow:
    return msgspec.convert(parse(line), AnsweredRow)
