"""Finds each assistant turn in one marked render: from the end of its header through its terminator."""

import os
import re
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from tokenkiln.rows.formats.samples import Message
from tokenkiln.tokenization.chat import marks
from tokenkiln.tokenization.chat.habits import Habits
from tokenkiln.tokenization.chat.marks import CALL, CLOSE, OPEN, REASONING, Event, Style
from tokenkiln.util.errors import DroppedRow

UNMASKABLE = "its turns cannot be told apart in the template's output"
LOST_CALL = "the template leaves out its tool calls or results"
LOST_MESSAGE = "the template leaves out one of its messages"


@dataclass(frozen=True)
class Render:
    text: str
    events: list[Event]
    literals: frozenset[int]
    owners: list[int]
    style: Style


class TurnFinder:
    def __init__(
        self,
        messages: list[Message],
        render: Render,
        habits: Habits,
        controls: re.Pattern[str],
        lead: Callable[[int], str],
    ) -> None:
        """`lead(i)` is the text that follows the last message before i when the model is asked for message i."""
        self._messages, self._render, self._habits = messages, render, habits
        self._controls, self._lead = controls, lead
        self._leads: dict[tuple[str, str], str] = {}
        self.notes: set[str] = set()
        self._marks: defaultdict[tuple[int, int], list[int]] = defaultdict(list)
        for event in render.events:
            self._marks[event.kind, event.owner].append(event.position)
        texts = [event for event in render.events if event.kind in (OPEN, CLOSE)]
        others = [event for event in texts if messages[event.owner]["role"] != "assistant"]
        self._other_opens = [event.position for event in others if event.kind == OPEN]
        self._other_closes = [event.position for event in others if event.kind == CLOSE]
        self._opens = [event.position for event in texts if event.kind == OPEN]

    def spans(self) -> dict[int, tuple[int, int]]:
        self._check_other_roles()
        spans, cursor = {}, 0
        for i, message in enumerate(self._messages):
            if message["role"] == "assistant" and (shown := self._shown(i, cursor)):
                start, end = self._start(i, min(shown), cursor), self._end(i, max(shown))
                following = bisect_left(self._other_opens, start)
                if not cursor <= start < end or any(at < end for at in self._other_opens[following : following + 1]):
                    raise DroppedRow(UNMASKABLE, f"message {i + 1} overlaps another")
                if self._render.text[start:end].strip() in self._habits.terminators:
                    raise DroppedRow("empty answer", f"the template shows nothing of message {i + 1}")
                spans[i], cursor = (start, end), end
        return spans

    def _check_other_roles(self) -> None:
        for owner, copies in Counter(self._render.owners).items():
            role, text = self._messages[owner]["role"], self._messages[owner]["content"]
            if role == "assistant" or len(self._marks[CLOSE, owner]) >= copies or not text.strip():
                continue
            if role not in ("system", "developer"):
                raise DroppedRow(LOST_CALL if role == "tool" else LOST_MESSAGE, f"message {owner + 1} ({role})")
            if self._render.style.mark_system:
                self.notes.add("the template leaves out the system prompt")

    def _shown(self, i: int, cursor: int) -> list[int]:
        """Positions that are known to lie in message i."""
        message, style = self._messages[i], self._render.style
        text, reasoning = self._marks[OPEN, i][:1] + self._marks[CLOSE, i][:1], self._marks[REASONING, i][:1]
        calls: list[int] = []
        for number, call in enumerate(message.get("tool_calls", ())):
            if style.mark_call_names:
                found = self._marks[CALL, i * 1000 + number][:1]
            else:
                name = call["function"]["name"]
                at = self._render.text.find(name, max([cursor, *calls, *self._closes_before_turn(i)]))
                found = [at + len(name)] if at >= 0 else []
            if not found:
                raise DroppedRow(LOST_CALL, f"message {i + 1} (assistant)")
            calls += found
        if message["content"].strip() and not self._marks[CLOSE, i]:
            if not calls:
                raise DroppedRow(LOST_MESSAGE, f"message {i + 1} (assistant)")
            if style.mark_text_beside_calls or message["content"].strip() not in self._render.text:
                self.notes.add("the template rewrites or leaves out text beside a tool call")
        elif style.mark_answer_starts and len(text) == 1:
            self.notes.add("the template rewrites or leaves out the start of an answer")
        if not reasoning and any(str(message.get(key, "")).strip() for key in marks.REASONING_KEYS):
            self.notes.add("the template leaves out reasoning")
        return text + reasoning + calls

    def _closes_before_turn(self, i: int) -> list[int]:
        owners = self._render.owners
        copy = owners[:i].count(owners[i - 1]) - 1
        return self._marks[CLOSE, owners[i - 1]][copy : copy + 1] if i else []

    def _start(self, i: int, first: int, cursor: int) -> int:
        text = self._render.text
        closes = bisect_left(self._other_closes, first + 1)
        anchor = max(cursor, self._other_closes[closes - 1] if closes else 0)
        before = self._messages[i - 1] if i else {"role": "", "content": ""}
        # A header depends on what stands before it, not on how far into the conversation it is.
        key = (before["role"], before["content"][len(before["content"].rstrip()) :])
        if key not in self._leads or (key[0] != "user" and not text.startswith(self._leads[key], anchor)):
            self._leads[key] = self._lead(i) + self._habits.unasked_header
        lead = self._leads[key]
        matched = os.path.commonprefix([lead, text[anchor : min(anchor + len(lead), first)]])
        if matched != lead and anchor + len(matched) < first:
            # The prompt goes on where this turn does not, as with an empty think block. Keep its whole words only.
            ends = [found.end() for found in self._controls.finditer(matched)]
            matched = matched[: max([len(re.sub(r"\S*$", "", matched)), *ends])]
            if not matched.strip():
                raise DroppedRow(UNMASKABLE, f"message {i + 1} does not follow the prompt that asks for it")
        return anchor + len(matched)

    def _end(self, i: int, last: int) -> int:
        text = self._render.text
        following = bisect_left(self._opens, last + 1 if last in self._marks[OPEN, i] else last)
        limit = self._opens[following] if following < len(self._opens) else len(text)
        found = []
        for terminator in self._habits.terminators:
            at = text.find(terminator, last, limit)
            while at in self._render.literals:
                at = text.find(terminator, at + 1, limit)
            if at >= 0:
                found.append((terminator.isspace(), at, at + len(terminator)))
        if found:
            return min(found)[2]
        message = self._messages[i]
        if message.get("tool_calls"):
            raise DroppedRow(UNMASKABLE, f"message {i + 1} has no terminator")
        self.notes.add("the template writes no terminator after an answer")
        trailing = message["content"][len(message["content"].rstrip()) :]
        return last + len(trailing) if text.startswith(trailing, last) else last
