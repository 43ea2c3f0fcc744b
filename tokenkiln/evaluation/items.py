"""Turn a task's rows into items, each with an id, a prompt, gold answers, choices and groups.

An item's texts come from the task's Jinja templates over its row, or from a conversation in the row, which is read as a
source's is, or from a row of BFCL's.
"""

import re
from dataclasses import replace
from pathlib import PurePosixPath

from tokenkiln.chat.messages import Chat, Message, as_question
from tokenkiln.chat.reasoning import split_inline_thought
from tokenkiln.chat.tools import calls_of, read_call, split_calls
from tokenkiln.core.errors import DroppedRow, KilnError
from tokenkiln.core.json_values import EXACT_DECODER, Row, as_text, cell, find_column, is_empty, objects, to_json_text
from tokenkiln.core.terminal import quoted
from tokenkiln.data.formats.base import FormattingConfig
from tokenkiln.data.formats.converter import Converter
from tokenkiln.data.reader import ReadRow
from tokenkiln.data.row_template import RowTemplate
from tokenkiln.evaluation import bfcl
from tokenkiln.evaluation.config import ItemsConfig, TaskPlan
from tokenkiln.evaluation.judges.prompt import output_of, values_in
from tokenkiln.evaluation.records import RequestKind, TaskItem

# The fields that make a task's row a conversation.
CHAT_FIELDS = ("messages", "system", "tools", "chat_template_kwargs", "documents")

_USUAL_GROUPS = ("template", "depth")
_LIST_OF_TEXTS = re.compile(r"""\s*\[\s*["'].*["']\s*\]\s*""", re.DOTALL)
_LIST_OF_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|content|from)"\s*:.*"(role|content|value)"\s*:.*\]\s*', re.DOTALL)
_OBJECTS_IN_TEXT = re.compile(r'[\s\["]*\{')
_PLAIN_COLUMN = re.compile(r"\{\{\s*(\w+)\s*\}\}")


def row_templates(key: str, items: ItemsConfig, request: RequestKind) -> dict[str, RowTemplate]:
    """Compile the templates that a task needs for this kind of request, by the names of their keys."""
    names = ["text"] if request == "documents" else ["prompt", "answer", "description"]
    if request == "choices":
        names.append("choices")
    if items.family:
        names.append("family")
    if items.system and request != "documents":
        names.append("system")
    return {name: RowTemplate(f"{key}.{name}", getattr(items, name), items.fields) for name in names}


def conversation_columns(items: ItemsConfig) -> list[str]:
    """List the columns that may hold a row's prompt as messages. A task with its own `prompt` has none."""
    if items.prompt != ItemsConfig.prompt:
        return []
    return [items.fields["messages"]] if "messages" in items.fields else ["messages", "conversations"]


def _may_be_bfcl(items: ItemsConfig) -> bool:
    """Say whether a task leaves open where its prompts and answers are, so that BFCL's layout may apply."""
    has_templates = (items.prompt, items.answer) != (ItemsConfig.prompt, ItemsConfig.answer)
    return not (has_templates or items.fields.keys() & {"prompt", "answer", "messages", "tools"})


def required_columns(
    key: str, items: ItemsConfig, request: RequestKind, calls: bool, for_judge: dict[str, str] | None = None
) -> list[list[str]]:
    """Return each set of columns that is enough for a task's row, the usual set first. `calls` is for `tool_call`."""
    templates = row_templates(key, items, request)
    used = {name: column for template in templates.values() for name, column in template.columns.items()}
    for name in items.fields:
        if name not in {*used, "id", "family", *items.group_by, *CHAT_FIELDS, *(for_judge or ())}:
            raise KilnError(f"{key}.fields.{name}: no template uses it. They use: {', '.join(used)}.")

    def columns(*unneeded: str) -> list[str]:
        named = (each for name in templates if name not in unneeded for each in templates[name].columns.values())
        return list(dict.fromkeys([*named, *(items.fields.get(name, name) for name in items.group_by)]))

    # A conversation may end with its own answer.
    others = columns("prompt", "answer") if items.answer == ItemsConfig.answer else columns("prompt")
    chats = [] if request == "documents" else [[column, *others] for column in conversation_columns(items)]
    published = [[*own, *others] for own in bfcl.BFCL_COLUMNS] if calls and _may_be_bfcl(items) else []
    usual = columns() if _needs_answers(items, for_judge) else columns("answer")
    return [usual, *chats, *published]


def _needs_answers(items: ItemsConfig, for_judge: dict[str, str] | None) -> bool:
    """Say whether each item must have a gold answer. A judge can do without."""
    return for_judge is None or items.answer != ItemsConfig.answer or bool(items.fewshot)


class ItemMaker:
    """A function from a task's rows to its items."""

    def __init__(self, plan: TaskPlan) -> None:
        self._plan, self._settings, self._key = plan, plan.items, f"tasks.{plan.task}"
        self._templates = row_templates(self._key, plan.items, plan.request)
        self._read_chat = ChatReader()
        # A column that a template or group_by names has its use already.
        taken = {*plan.items.group_by, *(name for template in self._templates.values() for name in template.columns)}
        self._chat_fields = [name for name in CHAT_FIELDS if name not in {*taken, "messages"}]

    def __call__(self, read: ReadRow, number: int) -> list[TaskItem]:
        """Return a row's items: usually one, none for an empty document, or one for each turn with calls."""
        try:
            return self._make(read, number)
        except DroppedRow as error:
            problem = f"{error.reason}{f': {quoted(error.detail)}' if error.detail else ''}."
            raise KilnError(f"{self._key}: {read.file} {read.place}: {problem}") from None
        except KilnError as error:
            raise KilnError(f"{self._key}: {read.file} {read.place}: {error}") from None

    def question_texts(self, read: ReadRow, item: TaskItem) -> list[str]:
        """Return the row's own texts in an item's prompt, without the template's wording, for decontamination."""
        if item.messages:
            return [message["content"] for message in item.messages if message["role"] == "user"]
        template = self._templates.get("prompt") or self._templates["text"]
        values = (cell(read.row, column) for column in template.columns.values())
        return [value for value in values if isinstance(value, str)]

    def _column(self, row: Row, name: str) -> object:
        return cell(row, self._settings.fields.get(name, name))

    def _fill(self, name: str, read: ReadRow) -> object:
        subset = self._plan.rows and self._plan.rows.reading.name
        return self._templates[name](read.row, subset or PurePosixPath(read.file).name.partition(".")[0])

    def _make(self, read: ReadRow, number: int) -> list[TaskItem]:
        def column(name: str) -> str:
            return _text(self._column(read.row, name), name)

        family = _text(self._fill("family", read), "family") if "family" in self._templates else column("family")
        named = {name: column(name) for name in (*_USUAL_GROUPS, *self._settings.group_by) if name != "family"}
        groups = {name: value for name, value in ({"family": family} | named).items() if value}
        name = column("id") or column("uid") or str(number)
        if self._plan.request == "documents":
            text = _text(self._fill("text", read), "the text")
            return [TaskItem(id=name, description="", prompt=text, groups=groups, answers=[""])] if text else []

        description, items = _text(self._fill("description", read), "the description"), []
        is_bfcl = self._is_bfcl(read.row)
        questions = self._bfcl_questions(read.row) if is_bfcl else self._questions(read)
        for turn, (chat, gold, is_conversation) in enumerate(questions, 1):
            item = TaskItem(
                id=f"{name}.{turn}" if len(questions) > 1 else name,
                description=description,
                prompt=next(message["content"] for message in reversed(chat.messages) if message["role"] == "user"),
                groups=groups,
                answers=[],
                tools=chat.tools or [],
                variables=chat.variables,
                columns=values_in(read.row, self._plan.for_judge or {}),
            )
            if chat.messages[0]["role"] == "system":
                item.system = chat.messages.pop(0)["content"]
            elif "system" in self._templates:
                item.system = _text(self._fill("system", read), "the system prompt")
            item.messages = chat.messages if is_conversation else []
            if is_bfcl:
                bfcl.add_ground_truth(item, read.row, self._key)
            else:
                self._add_answers(item, read, gold)
            items.append(item)
        return items

    def _is_bfcl(self, row: Row) -> bool:
        if self._plan.calls and _may_be_bfcl(self._settings) and bfcl.has_bfcl_columns(row):
            has_own_prompt = any(cell(row, name) for name in ("prompt", *conversation_columns(self._settings)))
            if self._plan.answers or not has_own_prompt:
                return True
        if self._plan.answers:
            raise KilnError(
                "answers_from applies only to BFCL's rows, which have question and function, and need no prompt, "
                "answer or fields."
            )
        return False

    def _bfcl_questions(self, row: Row) -> list[tuple[Chat, Message | None, bool]]:
        chat = self._read_chat(bfcl.read_question(row), {"tools": bfcl.read_functions(row)})
        return [(as_question(chat, None)[0], None, True)]

    def _questions(self, read: ReadRow) -> list[tuple[Chat, Message | None, bool]]:
        """Return each prompt of a row, its answer in the conversation, and whether the row holds messages."""
        row, prompt = read.row, self._fill("prompt", read)
        beside = {name: value for name in self._chat_fields if not is_empty(value := self._column(row, name))}
        if "tools" not in beside and self._plan.calls and not is_empty(cell(row, "functions")):
            beside["functions"] = cell(row, "functions")
        messages = next(filter(None, (cell(row, name) for name in conversation_columns(self._settings))), None)
        stands_alone = not (is_empty(prompt) or is_empty(self._column(row, "answer")))
        if messages and (not stands_alone or "messages" in self._settings.fields):
            prompt = messages
        elif not (isinstance(prompt, list) or (isinstance(prompt, str) and _LIST_OF_MESSAGES.fullmatch(prompt))):
            return [(self._single_turn(row, _text(prompt, "the prompt"), beside), None, False)]
        at_each_call = self._plan.calls and not self._gives_answer(row)
        return [(chat, gold, True) for chat, gold in questions_in(self._read_chat(prompt, beside), at_each_call)]

    def _single_turn(self, row: Row, prompt: str, beside: Row) -> Chat:
        values = [cell(row, name) for name in self._templates["prompt"].columns.values()]
        if not prompt.strip() or (values and all(value is None or not str(value).strip() for value in values)):
            raise KilnError("the prompt is empty.")
        messages = [{"role": "user", "content": prompt}]
        if not self._plan.calls:  # elsewhere these may be ordinary columns
            is_plain = self._settings.prompt == ItemsConfig.prompt
            meant = {"system"} if is_plain else set()
            if is_plain and _may_define_tools(beside.get("tools")):
                meant.add("tools")
            beside = {name: value for name, value in beside.items() if name in meant or name in self._settings.fields}
        return self._read_chat(messages, beside) if beside else Chat(messages)

    def _gives_answer(self, row: Row) -> bool:
        return self._settings.answer != ItemsConfig.answer or not is_empty(self._column(row, "answer"))

    def _add_answers(self, item: TaskItem, read: ReadRow, gold: Message | None) -> None:
        is_own = gold is not None and not self._gives_answer(read.row)
        answer = gold if is_own else self._fill("answer", read)
        if self._plan.calls:
            if answer is None or answer == "":
                raise KilnError("it has no right call. End messages with it, or give an answer, which is [] for none.")
            item.calls = calls_in(answer)
            item.answers = [to_json_text(item.calls)]
            return
        is_judged = self._plan.for_judge is not None
        if gold and is_own:
            if "tool_calls" in gold and not is_judged:
                raise KilnError(f"its answer is a tool call. Set {self._key}.score: tool_call.")
            answer = output_of(gold["content"], calls_of(gold)) if is_judged else gold["content"]
        elif "choices" not in self._templates and not is_judged:  # there the choices show what is meant
            self._refuse_list_in_text(answer)
        listed = answer if isinstance(answer, list) else [answer]
        texts = [each.get("content") if isinstance(each, dict) and "role" in each else each for each in listed]
        answers = (split_inline_thought(_text(each, "the answer"))[1] for each in texts)
        item.answers = list(filter(str.strip, answers))
        if not (item.answers or _needs_answers(self._settings, self._plan.for_judge)):
            item.answers = [""]
        if not item.answers:
            has_column = find_column(read.row, self._settings.fields.get("answer", "answer")) or not item.messages
            raise KilnError(
                "the answer is empty." if has_column else "it has no answer, in a column or as a last turn."
            )
        if "choices" in self._templates:
            item.choices = read_choices(self._fill("choices", read))

    def _refuse_list_in_text(self, answer: object) -> None:
        """Refuse a cell such as ["UK", "England"], which may be two answers or one that is a list."""
        plain = _PLAIN_COLUMN.fullmatch(self._settings.answer)
        if plain and isinstance(answer, str) and _LIST_OF_TEXTS.fullmatch(answer):
            raise KilnError(
                "the answer is text that looks like a list. For several gold answers, set "
                f'{self._key}.answer to "{{{{ {plain[1]} | from_json }}}}". For one, "{{{{ {plain[1]} | string }}}}".'
            )


def _may_define_tools(value: object) -> bool:
    """Tell tools' definitions from an ordinary column called tools, such as "a hammer" or ["hammer", "saw"]."""
    if isinstance(value, list):
        return any(map(_may_define_tools, value))
    return isinstance(value, dict) or (isinstance(value, str) and bool(_OBJECTS_IN_TEXT.match(value)))


def _text(value: object, name: str) -> str:
    if (text := as_text(value)) is None:
        raise KilnError(f"{name} is a list or an object, not text.")
    return text


class ChatReader:
    """A function that reads a task's conversation with the formats that sources use."""

    def __init__(self) -> None:
        self._converters = {name: Converter(FormattingConfig(format=name)) for name in ("messages", "sharegpt")}

    def __call__(self, messages: object, beside: Row) -> Chat:
        """Read messages into a chat. `beside` has the row's system prompt, tools and variables."""
        is_sharegpt = any("from" in message for message in objects(messages, "messages"))
        name, column = ("sharegpt", "conversations") if is_sharegpt else ("messages", "messages")
        (sample,), _ = self._converters[name]({column: messages, **beside})
        if isinstance(sample, DroppedRow):
            raise sample
        assert isinstance(sample, Chat)
        return sample


def questions_in(chat: Chat, at_each_call: bool) -> list[tuple[Chat, Message | None]]:
    """Split a conversation into prompts with gold answers: at its last turn, or at each turn with calls."""
    ends = [end for end, message in enumerate(chat.messages, 1) if at_each_call and "tool_calls" in message]
    if not ends or chat.messages[-1]["role"] == "user":
        ends = [len(chat.messages)]
    return [as_question(replace(chat, messages=chat.messages[:end]), None) for end in ends]


def calls_in(answer: object) -> list[Row]:
    """Read the gold calls from a call, a list of calls, an assistant's message, or the JSON text of any of these."""
    if is_empty(answer):
        return []
    given = split_calls(answer)[1]
    if given and all("role" in each or "tool_calls" in each for each in given):
        given = [call for message in given for call in objects(message.get("tool_calls"), "tool_calls")]
    return [read_call(call, set())["function"] for call in given]


def read_choices(value: object) -> list[str]:
    """Read an item's choices from a list, or from a list in JSON text."""
    try:
        value = EXACT_DECODER.decode(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, list) or len(value) < 2:
        raise KilnError(
            'choices must give a list of two or more, such as "{{ [a, b] }}" or "{{ options.split(\';\') }}".'
        )
    texts = [as_text(choice) for choice in value]
    if None in texts:
        raise KilnError("a choice is a list or an object, not text.")
    return [text or "" for text in texts]
