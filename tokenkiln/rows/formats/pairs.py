"""`alpaca` and `prompt_answer`: one request and one answer."""

from tokenkiln.rows.formats.samples import Chat, Fields, RowFormat, exchange


def _alpaca(row: Fields) -> list[Chat]:
    given = row.text("input", needed=False)
    return [Chat(exchange(row.text("instruction", needed=not given.strip()), given, row.text("output")))]


def _prompt_answer(row: Fields) -> list[Chat]:
    return [Chat(exchange(row.text("prompt"), "", row.text("answer")))]


ALPACA = RowFormat(("instruction", "input", "output"), (("instruction", "output"),), _alpaca)
PROMPT_ANSWER = RowFormat(("prompt", "answer"), (("prompt", "answer"),), _prompt_answer)
