"""Reads a model's output back into a message: its reasoning, its text and its calls."""

from tokenkiln.rows.formats.samples import Message, Tools
from tokenkiln.tokenization.chat.calls import find_calls
from tokenkiln.tokenization.chat.habits import Habits


def read_answer(output: str, tools: Tools, habits: Habits | None = None) -> Message:
    """`habits` are those of the template that asked for it."""
    reasoning, text = _split_reasoning(output, habits)
    message: Message = {"role": "assistant", "content": text}
    if reasoning.strip():
        message["reasoning_content"] = reasoning.strip()
    if tools:
        message["content"], calls = find_calls(text, tools)
        if calls:
            message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    return message


def _split_reasoning(output: str, habits: Habits | None) -> tuple[str, str]:
    """The opening mark may be missing, since some prompts end with it."""
    own = [mark.strip() for mark in habits.around_reasoning] if habits else ["", ""]
    # gpt-oss goes on to a call with another header than to an answer, so the first token of the mark counts too.
    first_token = own[1][: own[1].find(">") + 1]
    for opening, closing in (own, (own[0], first_token), ("<think>", "</think>")):
        reasoning, found, text = output.partition(closing) if closing else ("", "", "")
        if found:
            return reasoning.lstrip().removeprefix(opening).removeprefix("<think>"), text.lstrip("\n")
    return "", output.removeprefix(habits.before_answer) if habits else output
