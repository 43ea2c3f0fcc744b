"""Fill a judge's `prompt` with a row and the answer to be judged."""

from collections.abc import Collection, Sequence
from contextlib import suppress

from xxhash import xxh3_128_hexdigest

from tokenkiln.chat.messages import Message, read_messages
from tokenkiln.chat.tools import calls_of
from tokenkiln.core.errors import DroppedRow, KilnError, nearest
from tokenkiln.core.json_values import JsonObject, Row, cell, is_empty, normalize_name, to_json_text
from tokenkiln.core.terminal import quoted
from tokenkiln.data.row_template import RowTemplate
from tokenkiln.evaluation.judges.config import JudgePlan


def output_of(text: str, calls: Sequence[JsonObject]) -> str:
    """Return what a judge is shown of an answer: its text, and then each of its tool calls as JSON."""
    return "\n".join(filter(None, [text.strip(), *map(to_json_text, calls)]))


def question_key(salt: str, question: str) -> str:
    """Return the hash under which the judgement of a filled prompt is stored. `salt` is the judge's."""
    return xxh3_128_hexdigest(f"{salt}{question}".encode(errors="backslashreplace"))


def columns_of(plan: JudgePlan) -> dict[str, str]:
    """Return the row's column for each name in a judge's prompt."""
    names = RowTemplate(f"{plan.key}.prompt", plan.rubric.prompt, {}).columns
    return {name: plan.fields.get(name, name) for name in names if name != "output"}


def values_in(row: Row, columns: dict[str, str]) -> Row:
    """Return a row's value for each name in `columns_of` a judge, unless it is empty there."""
    return {name: value for name, column in columns.items() if not is_empty(value := cell(row, column))}


def require_columns(key: str, columns: dict[str, str], present: Collection[str], has_answers: bool) -> None:
    """Raise an error if the judge `key` is to read a column that no row has, and so would be shown nothing."""
    for name, column in columns.items():
        has_stand_in = name == "prompt" or (name == "answer" and has_answers)
        if not (has_stand_in or normalize_name(column) in map(normalize_name, present)):
            raise KilnError(f'{key}.prompt: no row has a column "{column}". {quoted(nearest(column, present), "")}')


def _is_chat(value: object) -> bool:
    with suppress(DroppedRow):
        return isinstance(value, list) and bool(read_messages(value, "", set()))
    return False


class _Turns(list[Message]):
    """Messages that a template can loop over, and that print as a transcript."""

    def __str__(self) -> str:
        messages = read_messages(list(self), "", set())
        said = [output_of(message["content"], calls_of(message)) for message in messages]
        lines = (f"{message['role'].capitalize()}: {text}" for message, text in zip(messages, said, strict=True))
        return said[0] if len(said) == 1 else "\n\n".join(lines)


class JudgePrompt:
    """A function that writes the question about one answer."""

    def __init__(self, plan: JudgePlan) -> None:
        self._template = RowTemplate(f"{plan.key}.prompt", plan.rubric.prompt, {})

    def __call__(self, values: Row, output: str, prompt: str, answer: str) -> str:
        """Fill the template. The last request and the gold answer stand in where `values` lack those names."""
        readable = {name: _Turns(value) if _is_chat(value) else value for name, value in values.items()}
        return str(self._template({"prompt": prompt, "answer": answer, **readable, "output": output}))
