"""Fill a judge's `prompt` with a row and the answer to be judged."""

from collections.abc import Collection, Sequence

from xxhash import xxh3_128_hexdigest

from tokenkiln.core.errors import KilnError, nearest
from tokenkiln.core.json_values import JsonObject, Row, cell, find_column, normalize_name, to_json_text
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
    """Return a row's value for each name in `columns_of` a judge that has a column there."""
    return {name: cell(row, column) for name, column in columns.items() if find_column(row, column)}


def require_columns(key: str, columns: dict[str, str], present: Collection[str], has_answers: bool) -> None:
    """Raise an error if the judge `key` is to read a column that no row has, and so would be shown nothing."""
    for name, column in columns.items():
        has_stand_in = name == "prompt" or (name == "answer" and has_answers)
        if not (has_stand_in or normalize_name(column) in map(normalize_name, present)):
            raise KilnError(f'{key}.prompt: no row has a column "{column}". {quoted(nearest(column, present), "")}')


class JudgePrompt:
    """A function that writes the question about one answer."""

    def __init__(self, plan: JudgePlan) -> None:
        self._template = RowTemplate(f"{plan.key}.prompt", plan.rubric.prompt, {})

    def __call__(self, values: Row, output: str, prompt: str, answer: str) -> str:
        """Fill the template. The last request and the gold answer stand in where `values` lack those names."""
        return str(self._template({"prompt": prompt, "answer": answer, **values, "output": output}))
