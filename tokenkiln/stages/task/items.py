"""One row → one item: its id, prompt, gold answers, choices and groups."""

import re
import string
from pathlib import PurePosixPath

from tokenkiln.artifacts.tasks import TaskItem
from tokenkiln.config.plans import TaskPlan
from tokenkiln.rows.reader import ReadRow
from tokenkiln.rows.templates import row_templates
from tokenkiln.rows.values import EXACT, as_text, cell
from tokenkiln.util.errors import KilnError
from tokenkiln.util.terminal import warn

_USUAL_GROUPS = ("template", "depth")
_LIST_OF_TEXTS = re.compile(r"""\s*\[\s*["'].*["']\s*\]\s*""", re.DOTALL)
_PLAIN_COLUMN = re.compile(r"\{\{\s*(\w+)\s*\}\}")


class ItemMaker:
    def __init__(self, plan: TaskPlan) -> None:
        self._plan, self._key = plan, f"tasks.{plan.task}"
        self._templates = row_templates(self._key, plan.items, plan.request == "choices")
        self._warned = False

    def __call__(self, read: ReadRow, number: int) -> TaskItem:
        try:
            return self._make(read, number)
        except KilnError as error:
            raise KilnError(f"{self._key}: {read.file} {read.place}: {error}") from None

    def question_texts(self, read: ReadRow) -> list[str]:
        """The row's own texts that its prompt is made from, without the template's wording."""
        values = (cell(read.row, column) for column in self._templates["prompt"].columns.values())
        return [value for value in values if isinstance(value, str)]

    def _make(self, read: ReadRow, number: int) -> TaskItem:
        settings = self._plan.items
        subtask = self._plan.rows.reading.name or PurePosixPath(read.file).name.partition(".")[0]
        filled = {name: template(read.row, subtask) for name, template in self._templates.items()}

        def column(name: str) -> str:
            return _text(cell(read.row, settings.fields.get(name, name)), name)

        prompt = _text(filled["prompt"], "the prompt")
        values = [cell(read.row, name) for name in self._templates["prompt"].columns.values()]
        if not prompt.strip() or (values and all(value is None or not str(value).strip() for value in values)):
            raise KilnError("the prompt is empty.")
        groups = {"family": _text(filled["family"], "family") if "family" in filled else column("family")}
        groups |= {name: column(name) for name in (*_USUAL_GROUPS, *settings.group_by) if name != "family"}
        self._look_for_a_list(filled["answer"])
        gold = filled["answer"] if isinstance(filled["answer"], list) else [filled["answer"]]
        item = TaskItem(
            id=column("id") or column("uid") or str(number),
            description=_text(filled["description"], "the description"),
            prompt=prompt,
            groups={name: value for name, value in groups.items() if value},
            answers=[text for answer in gold if (text := _text(answer, "the answer")).strip()],
        )
        if not item.answers:
            raise KilnError("the answer is empty.")
        if "choices" in filled:
            item.choices = _choices(filled["choices"])
            item.answers = [self._chosen(answer, item.choices) for answer in item.answers]
        return item

    def _look_for_a_list(self, answer: object) -> None:
        """A CSV cell such as ["UK", "England"] may be two answers, or one that is a list. Only the user knows."""
        if self._warned or not (isinstance(answer, str) and _LIST_OF_TEXTS.fullmatch(answer)):
            return
        if plain := _PLAIN_COLUMN.fullmatch(self._plan.items.answer):
            self._warned = True
            warn(
                f"{self._key}: an answer looks like a list, and is taken as one text. For several gold answers, set "
                f'{self._key}.answer to "{{{{ {plain[1]} | from_json }}}}". For one, "{{{{ {plain[1]} | string }}}}".'
            )

    def _chosen(self, answer: str, choices: list[str]) -> str:
        label = answer.strip().strip("()").upper()
        readings = {
            "text": answer if answer in choices else None,
            "index": {str(i): choice for i, choice in enumerate(choices)}.get(label),
            "letter": dict(zip(string.ascii_uppercase, choices, strict=False)).get(label),
        }
        allowed = self._plan.items.answer_is
        found = {how: choice for how, choice in readings.items() if choice is not None and allowed in ("auto", how)}
        if len(set(found.values())) > 1:
            raise KilnError(f"the answer could be a choice's {' or its '.join(found)}. Set {self._key}.answer_is.")
        if not found:
            raise KilnError(
                f"the answer is not the text, index (from 0) or letter of one of the {len(choices)} choices."
            )
        return next(iter(found.values()))


def _text(value: object, name: str) -> str:
    if (text := as_text(value)) is None:
        raise KilnError(f"{name} is a list or an object, not text.")
    return text


def _choices(value: object) -> list[str]:
    try:
        value = EXACT.decode(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, list) or len(value) < 2:
        raise KilnError(
            'choices must give a list of two or more, such as "{{ [a, b] }}" or "{{ options.split(\';\') }}".'
        )
    return [_text(choice, "a choice") for choice in value]
