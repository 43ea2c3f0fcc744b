"""Learns how a template opens and closes an assistant's turn, by rendering a few made-up conversations."""

import os
import re
from dataclasses import dataclass

from tokenkiln.rows.formats.samples import Message
from tokenkiln.tokenization.chat.template import ChatTemplate
from tokenkiln.tokenization.tokenizer import Tokenizer
from tokenkiln.util.errors import DroppedRow

_Q1, _A1, _Q2, _A2, _NAME = (f"8152937460{i}" for i in range(5))


@dataclass(frozen=True)
class Habits:
    stops: frozenset[str]  # what ends the last turn, and so ends generation
    terminators: frozenset[str]  # the same, and what ends an earlier turn
    unasked_header: str  # the assistant's header, if the template ignores add_generation_prompt
    parseable: frozenset[str]  # special tokens that it looks for inside an answer, such as reasoning tags


def _between(template: ChatTemplate, messages: list[Message], after: str, before: str = "", ask: bool = False) -> str:
    try:
        rest = template.render(messages, ask=ask).partition(after)[2]
    except DroppedRow:
        return ""
    return rest.partition(before)[0] if before else rest


def learn(template: ChatTemplate, tokenizer: Tokenizer) -> Habits:
    roles = ("user", "assistant", "user", "assistant")
    chat = [{"role": role, "content": text} for role, text in zip(roles, (_Q1, _A1, _Q2, _A2), strict=True)]
    call = {"id": "call00000", "type": "function", "function": {"name": _NAME, "arguments": {}}}
    controls = tokenizer.control_pattern.findall

    last, earlier = _between(template, chat[:2], _A1), _between(template, chat, _A1, _Q2)
    opening = _between(template, chat, _Q1, _A1)
    stops, others = _closers(last, earlier, controls(opening), tokenizer.control_pattern)
    after_call = _between(template, [chat[0], {"role": "assistant", "content": "", "tool_calls": [call]}], _NAME)
    if not any(closer in after_call for closer in stops | others):
        stops |= set(controls(after_call)[-1:])

    unasked = _between(template, chat[:1], _Q1)
    ignores_ask = unasked == _between(template, chat[:1], _Q1, ask=True) and opening.startswith(unasked)
    structure = {*controls(opening + earlier + last), *stops}
    return Habits(
        stops=frozenset(stops),
        terminators=frozenset(stops | others),
        unasked_header=opening[len(unasked) :].rstrip(" ") if ignores_ask else "",
        parseable=frozenset(controls(template.source)) - structure,
    )


def _closers(last: str, earlier: str, opening: list[str], pattern: re.Pattern[str]) -> tuple[set[str], set[str]]:
    """From the text after the last answer and after an earlier one: what ends the last, and what else ends a turn."""
    in_last, in_earlier = pattern.findall(last), pattern.findall(earlier)
    shared: list[str] = []
    for ours, theirs in zip(in_last, in_earlier, strict=False):
        if ours != theirs or (shared and ours in opening[1:]):  # that one already opens the next turn
            break
        shared.append(ours)
    if shared:
        return {shared[-1]}, set()
    if in_last and len(in_earlier) > 1 and in_earlier[:1] == opening[:1]:  # earlier turns end as a user's does
        return {in_last[0]}, {in_earlier[0]}
    common = os.path.commonprefix([last, earlier])
    if common != last:
        common = re.sub(r"\S*$", "", common)
    written = {common.rstrip() or common} - {""}  # a terminator made of ordinary text
    if common.strip():
        return written, set()
    return set(in_last[:1]) or written or {last} - {""}, written
