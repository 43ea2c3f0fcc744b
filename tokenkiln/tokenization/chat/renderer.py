"""The mask finder: where the assistant's turns lie in the text that any chat template makes of a conversation.

A template does not say which part of its output came from which message. Take this render of "Hi" and "Hello":

    <user>Hi</s><bot>Hello</s>

1. The conversation is rendered again with a mark around each message's text (`marks`). Here [1 and 1] stand for marks:

       <user>[0Hi0]</s><bot>[1Hello1]</s>

   That render is trusted only if, with the marks taken out, it equals the first.
2. The messages before the answer are rendered as a prompt, which gives `<user>[0Hi0]</s><bot>`. The answer's turn
   starts where that prompt ends (`turns`).
3. The turn runs through the first terminator after its text. A few made-up conversations have shown that this
   template's terminator is `</s>` (`habits`).

So the targets are `Hello</s>`. `tokenization.masking` then turns those characters into tokens.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

from tokenkiln.config.schema import Template
from tokenkiln.rows.formats.samples import Message, Tools
from tokenkiln.tokenization.chat import marks
from tokenkiln.tokenization.chat.habits import learn
from tokenkiln.tokenization.chat.marks import Marker, Style
from tokenkiln.tokenization.chat.template import ChatTemplate
from tokenkiln.tokenization.chat.turns import UNMASKABLE, Render, TurnFinder
from tokenkiln.tokenization.masking import Marked
from tokenkiln.tokenization.tokenizer import Tokenizer
from tokenkiln.util.errors import DroppedRow

_STYLES = (
    Style(),
    Style(parse_reasoning_tags=True),
    Style(mark_system=False),
    Style(mark_system=False, mark_answer_starts=False),
    Style(parse_reasoning_tags=True, mark_system=False, mark_answer_starts=False),
    Style(mark_call_names=False),
    Style(parse_reasoning_tags=True, mark_text_beside_calls=False),
)
_PLAIN_KEYS = {"role", *marks.TEXT_KEYS}
_SLOT = re.compile(r"(6048271593\d{5})")
_MAX_SKELETONS = 1000

Spans = dict[int, tuple[int, int]]  # an assistant message's index → its characters


@dataclass(frozen=True)
class _Skeleton:
    """The render of a conversation of some shape, with a slot for each text: <user>SLOT</s><bot>SLOT</s>.

    Finding turns takes several renders, and most rows share a few shapes. So it is done once for each shape.
    """

    parts: list[str]  # the template's own text, with a slot at every odd index
    slots: list[tuple[int, str]]  # message and key
    spans: dict[int, list[tuple[int, int]]]  # each edge as (part, offset in it)
    notes: list[str]


class Renderer:
    def __init__(self, tokenizer: Tokenizer, settings: Template, own_templates: dict[str, str] | None = None) -> None:
        own = tokenizer.spec.chat_templates if own_templates is None else own_templates
        self._tokenizer, self._add_bos = tokenizer, settings.add_bos
        self.template = ChatTemplate(settings, own, tokenizer.named_tokens)
        self.habits = learn(self.template, tokenizer)
        self._skeletons: dict[tuple[tuple[str, ...], ...], _Skeleton | None] = {}

    def prompt(self, messages: list[Message]) -> Marked:
        """The text that asks for the next answer."""
        text = self.template.render(messages, ask=True)
        if not any(map(self._tokenizer.holds_control, marks.strings(messages))):
            return Marked(text, add_bos=self._add_bos)
        render, *_ = next(self._renders(messages, None, text, ask=True))
        return Marked(text, literals=render.literals, add_bos=self._add_bos)

    def conversation(self, messages: list[Message], tools: Tools, trained: list[int]) -> Marked:
        """The whole conversation, with the assistant messages `trained` as targets."""
        try:
            text = self.template.render(messages, tools)
        except DroppedRow:
            if (named := _with_call_ids(messages)) == messages:
                raise
            messages, text = named, self.template.render(named, tools)
        if not tools and (filled := self._fill_skeleton(messages, text)):
            spans, literals, notes = filled[0], frozenset[int](), filled[1]
        else:
            spans, literals, notes = self._locate(messages, tools, text)
        return Marked(text, [edge for i in trained for edge in spans[i]], literals, self._add_bos, notes)

    def _renders(
        self, messages: list[Message], tools: Tools, text: str, ask: bool = False
    ) -> Iterator[tuple[Render, Marker, list[Message], Tools]]:
        for style in _STYLES:
            marker = Marker(self._tokenizer, style, self.habits.parseable)
            marked, marked_tools = marker.thread(messages, tools)
            try:
                unmarked, events, literals = marker.read(self.template.render(marked, marked_tools, ask))
            except DroppedRow:
                continue
            if unmarked == text:
                yield Render(text, events, literals, marker.owners, style), marker, marked, marked_tools
        raise DroppedRow(UNMASKABLE, "the template acts on the text of its messages")

    def _locate(self, messages: list[Message], tools: Tools, text: str) -> tuple[Spans, frozenset[int], list[str]]:
        render, marker, marked, marked_tools = next(self._renders(messages, tools, text))

        def lead(i: int) -> str:
            """What the template writes after the earlier messages' text when it asks for message i."""
            asked, events, _ = marker.read(self.template.render(marked[:i], marked_tools, ask=True))
            rest = asked[max((event.position for event in events), default=0) :]
            if i and messages[i - 1]["role"] == "assistant":  # that turn's span already holds its terminator
                ends = [rest.find(closer) + len(closer) for closer in self.habits.terminators if closer in rest]
                return rest[min(ends, default=0) :]
            closes = [event.position for event in events if event.kind == marks.CLOSE]
            return asked[max(closes, default=0) :]

        finder = TurnFinder(messages, render, self.habits, self._tokenizer.control_pattern, lead)
        spans = finder.spans()
        if tools and text == self.template.render(messages):
            finder.notes.add("the template leaves out the tool definitions")
        return spans, render.literals, sorted(finder.notes)

    def _fill_skeleton(self, messages: list[Message], text: str) -> tuple[Spans, list[str]] | None:
        """If the skeleton of this conversation's shape, filled in, is the real render, then its turns are known."""
        shape = tuple((message["role"], *message) for message in messages)
        if shape not in self._skeletons and len(self._skeletons) < _MAX_SKELETONS:
            self._skeletons[shape] = self._skeleton(messages)
        if not (skeleton := self._skeletons.get(shape)):
            return None
        parts = list(skeleton.parts)
        parts[1::2] = values = [messages[i][key] for i, key in skeleton.slots]
        for value in values:
            if not isinstance(value, str) or not value or value.isspace() or self._tokenizer.holds_control(value):
                return None
        if "".join(parts) != text:
            return None
        starts = [0, *accumulate(map(len, parts))]
        spans = {
            i: (starts[a] + into_a, starts[b] + into_b) for i, ((a, into_a), (b, into_b)) in skeleton.spans.items()
        }
        return spans, skeleton.notes

    def _skeleton(self, messages: list[Message]) -> _Skeleton | None:
        if any(message.keys() - _PLAIN_KEYS for message in messages):
            return None
        keys = [(i, key) for i, message in enumerate(messages) for key in message if key != "role"]
        slots = {f"6048271593{number:05d}": key for number, key in enumerate(keys)}
        dummy = [{"role": message["role"]} for message in messages]
        for name, (i, key) in slots.items():
            dummy[i][key] = name
        try:
            text = self.template.render(dummy)
            spans, _, notes = self._locate(dummy, None, text)
        except DroppedRow:
            return None
        parts = _SLOT.split(text)
        starts = [0, *accumulate(map(len, parts))]

        def place(edge: int) -> tuple[int, int]:
            part = next(part for part in range(0, len(parts), 2) if edge <= starts[part + 1])
            return part, edge - starts[part]

        edges = {i: [place(edge) for edge in span] for i, span in spans.items()}
        return _Skeleton(parts, [slots[name] for name in parts[1::2]], edges, notes)


def _with_call_ids(messages: list[Message]) -> list[Message]:
    """Some templates insist on nine-character ids for calls and results, which most data sets do not have."""
    named: list[Message] = []
    waiting: list[tuple[str | None, str]] = []
    count = 0
    for message in messages:
        message = dict(message)
        if calls := message.get("tool_calls"):
            waiting = [(call.get("id"), f"call{count + i:05d}") for i, call in enumerate(calls)]
            message["tool_calls"] = [call | {"id": new} for call, (_, new) in zip(calls, waiting, strict=True)]
            count += len(calls)
        elif message["role"] == "tool" and waiting:
            answered = next((pair for pair in waiting if pair[0] == message.get("tool_call_id")), waiting[0])
            waiting.remove(answered)
            message["tool_call_id"] = answered[1]
        named.append(message)
    return named
