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

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from tokenkiln.config.schema import Options, Template
from tokenkiln.rows.formats import spellings
from tokenkiln.rows.formats.samples import Message, Tools
from tokenkiln.tokenization.chat import marks
from tokenkiln.tokenization.chat.answers import read_answer
from tokenkiln.tokenization.chat.habits import Habits, learn
from tokenkiln.tokenization.chat.marks import Marker, Style
from tokenkiln.tokenization.chat.skeletons import PLAIN_KEYS, Skeletons
from tokenkiln.tokenization.chat.template import REFUSED, ChatTemplate, Context
from tokenkiln.tokenization.chat.turns import LOST_CALL, UNMASKABLE, Notes, Render, Spans, TurnFinder, notes_on
from tokenkiln.tokenization.chat.unread import lost_from_prompt, renders_the_same, unread_keys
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
_NO_CONTEXT = Context()


@dataclass(slots=True)
class MarkedChat(Marked):
    """With the conversation in the spelling that the template took."""

    messages: list[Message] = field(default_factory=list)
    context: Context = _NO_CONTEXT
    unread: Sequence[str] = ()


class Renderer:
    def __init__(self, tokenizer: Tokenizer, settings: Template, own_templates: dict[str, str] | None = None) -> None:
        own = tokenizer.spec.chat_templates if own_templates is None else own_templates
        self._tokenizer, self._add_bos = tokenizer, settings.add_bos
        self.template = ChatTemplate(settings, own, tokenizer.named_tokens)
        self._habits: dict[bool, Habits] = {}
        self._skeletons = Skeletons(tokenizer, self._locate_plain)

    def habits(self, with_tools: bool = False) -> Habits:
        if with_tools not in self._habits:
            habits = learn(self.template, self._tokenizer, with_tools)
            self._habits[with_tools] = self.habits() if with_tools and not habits.terminators else habits
        return self._habits[with_tools]

    def stop_strings(self, with_tools: bool = True) -> frozenset[str]:
        """Return the texts with which the model ends its turn, and so at which generation stops."""
        return self.habits().stops | self.habits(with_tools).stops

    def read(self, output: str, tools: Tools) -> Message:
        """Read what a model wrote after `prompt` back into a message."""
        return read_answer(output, tools, self.habits(bool(tools)))

    def prompt(self, messages: list[Message], tools: Tools = None, variables: Options | None = None) -> Marked:
        """The text that asks for the next answer. Its notes say what the template leaves out of it."""
        given = variables or {}
        context = Context(tools, {name: given[name] for name in given if self.template.takes_variable(name)})
        refusals = []
        for spelt, spelt_context in self._spellings(messages, context):
            try:
                text = self.template.render(spelt, spelt_context, ask=True)
            except DroppedRow as refusal:
                refusals.append(refusal)
                continue
            notes = lost_from_prompt(self.template, spelt, spelt_context, text)
            marked = Marked(text, add_bos=self._add_bos, notes=notes)
            if any(map(self._tokenizer.holds_control, marks.strings([messages, tools, given]))):
                marked.literals = self._marked_render(spelt, spelt_context, text, ask=True)[0].literals
            return marked
        raise refusals[0]

    def conversation(
        self, messages: list[Message], tools: Tools, trained: Sequence[int], variables: Options | None = None
    ) -> MarkedChat:
        """The whole conversation, with the assistant messages `trained` as targets."""
        if not (tools or variables) and all(map(PLAIN_KEYS.issuperset, messages)):
            text = self.template.render(messages, _NO_CONTEXT)
            if filled := self._skeletons.fill(messages, text):
                return self._result(text, *filled, frozenset(), trained, messages, _NO_CONTEXT)
        given = variables or {}
        context = Context(tools, {name: given[name] for name in given if self.template.takes_variable(name)})
        refusals = []
        for spelt, spelt_context in self._spellings(messages, context):
            try:
                text = self.template.render(spelt, spelt_context)
                spans, notes, literals = self._locate(spelt, spelt_context, text)
            except DroppedRow as refusal:
                if refusal.reason not in (REFUSED, LOST_CALL):
                    raise
                refusals.append(refusal)
                continue
            result = self._result(text, spans, notes, literals, trained, spelt, spelt_context)
            result.unread = unread_keys(self.template, spelt, spelt_context, given, text)
            return result
        raise refusals[0]

    def _spellings(self, messages: list[Message], context: Context) -> Iterator[tuple[list[Message], Context]]:
        """Templates differ in how they want the same reasoning and calls. The usual way comes first."""
        habits = self.habits(bool(context.tools))
        messages = [_with_reasoning_under(habits.reasoning_keys, message) for message in messages]
        yield messages, context
        if habits.writes_calls and any("tool_calls" in message for message in messages):
            yield from ((messages, other) for other in context.other_spellings())
            named = with_call_ids(messages)
            yield from ((named, other) for other in (context, *context.other_spellings()))

    def _result(
        self,
        text: str,
        spans: Spans,
        notes: Notes,
        literals: frozenset[int],
        trained: Sequence[int],
        messages: list[Message],
        context: Context,
    ) -> MarkedChat:
        edges: list[int] = []
        for i in trained:
            for start, end in spans[i]:
                if edges and edges[-1] == start:  # no token has to end between two turns that touch
                    edges[-1] = end
                else:
                    edges += (start, end)
        told = notes_on(notes, trained) if notes else ()
        return MarkedChat(text, edges, literals, self._add_bos, told, messages, context)

    def _marked_render(
        self, messages: list[Message], context: Context, text: str, ask: bool = False
    ) -> tuple[Render, Marker, list[Message], Context]:
        for style in _STYLES:
            marker = Marker(self._tokenizer, style, self.habits(bool(context.tools)).parseable)
            marked, marked_context = marker.thread(messages, context)
            try:
                unmarked, events, literals = marker.read(self.template.render(marked, marked_context, ask))
            except DroppedRow:
                continue
            if unmarked == text:
                return Render(text, events, literals, marker.owners, style), marker, marked, marked_context
        raise DroppedRow(UNMASKABLE, "the template acts on the text of its messages")

    def _locate_plain(self, messages: list[Message]) -> tuple[str, Spans, Notes]:
        text = self.template.render(messages, _NO_CONTEXT)
        spans, notes, _ = self._locate(messages, _NO_CONTEXT, text)
        return text, spans, notes

    def _locate(self, messages: list[Message], context: Context, text: str) -> tuple[Spans, Notes, frozenset[int]]:
        render, marker, marked, marked_context = self._marked_render(messages, context, text)

        def lead(i: int) -> str | None:
            try:
                asked, events, _ = marker.read(self.template.render(marked[:i], marked_context, ask=True))
            except DroppedRow:
                return None
            return asked[events[-1].position :] if events else asked

        finder = TurnFinder(messages, render, self.habits(bool(context.tools)), self._tokenizer.control_pattern, lead)
        spans = finder.spans()
        if context.tools and renders_the_same(self.template, messages, replace(context, tools=None), text):
            finder.notes.add((None, "the template leaves out the tool definitions"))
        return spans, finder.notes, render.literals


def _with_reasoning_under(keys: tuple[str, ...], message: Message) -> Message:
    """Data sets and templates each name it in one of three ways."""
    held = [key for key in spellings.REASONING if message.get(key)]
    if not (keys and held) or any(key in keys for key in held):
        return message
    return {key: value for key, value in message.items() if key != held[0]} | {keys[0]: message[held[0]]}


def with_call_ids(messages: list[Message]) -> list[Message]:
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
