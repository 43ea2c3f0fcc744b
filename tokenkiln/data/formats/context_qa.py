"""`context_qa`: questions on a context, each one an example. The context comes first, so that they share a prefix."""

from collections.abc import Iterator
from contextlib import suppress

from tokenkiln.chat.messages import Chat, TeacherOnly
from tokenkiln.core.errors import DroppedRow
from tokenkiln.core.json_values import text_of, unwrap_json
from tokenkiln.data.formats.base import Fields, RowFormat, Sample, exchange


def _listed(value: object) -> list[object]:
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(DroppedRow):
            return unwrap_json(value, "")
    return value if isinstance(value, list) else [value]


def _first_answer(answers: object, unread: set[str]) -> object:
    """Return the first answer in {"text": [...]} as on the Hub, in [{"text": ...}] as in SQuAD, or in plain text.

    Adds the name of anything that it skips to `unread`, which the stage reports.
    """
    if isinstance(answers, str) and answers.lstrip().startswith("{"):
        answers = unwrap_json(answers, "answers")
    texts = []
    for answer in _listed(answers):
        if isinstance(answer, dict):
            unread.update(f"answers.{key}" for key in answer if key != "text")
            texts += _listed(answer.get("text"))
        else:
            texts.append(answer)
    if any(text != texts[0] for text in texts):
        unread.add("answers after the first")
    return texts[0] if texts else None


def _convert(row: Fields) -> Iterator[Sample]:
    context = row.text("context")
    if row.get("prompts") is None and row.get("question") is not None:  # SQuAD's columns
        prompts, responses = [row.get("question")], [_first_answer(row.get("answers"), row.unread)]
    else:
        prompts, responses = _listed(row.get("prompts")), _listed(row.get("responses"))
    if row.answer_optional and responses in ([None], [""], []):
        responses = [None] * len(prompts)
    if len(prompts) != len(responses):
        raise DroppedRow("unequal numbers of prompts and responses", f"{len(prompts)} and {len(responses)}")
    if not prompts:
        raise DroppedRow("empty prompt")
    for prompt, response in zip(prompts, responses, strict=True):
        try:
            question = text_of(prompt, "prompt")
            answer = text_of(response, "response", needed=not row.answer_optional)
            # A group stays in one split. A student that is to learn a passage may be tested on any of its questions.
            if row.options.teacher_only.context:
                yield Chat(exchange(question, "", answer), group=question, teacher_only=TeacherOnly(context=context))
            else:
                yield Chat(exchange(f"{context}\n\n{question}", "", answer), group=context)
        except DroppedRow as dropped:
            yield dropped


FORMAT = RowFormat(
    fields=("context", "prompts", "responses", "question", "answers"),
    required=(("context", "prompts", "responses"), ("context", "question", "answers")),
    convert=_convert,
    answer_fields=("responses", "answers"),
)
