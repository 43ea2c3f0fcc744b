"""Write conversations and prompts with a chat template, and read a model's output back into a message.

A template does not say which part of its output came from which message. Take this render of "Hi" and "Hello":

    <user>Hi</s><bot>Hello</s>

1. The conversation is rendered again with a mark around each message's text (`marks.py`). [1 and 1] stand for marks:

       <user>[0Hi0]</s><bot>[1Hello1]</s>

   That render is trusted only if, with the marks taken out, it equals the first.
2. The messages before the answer are rendered as a prompt, which gives `<user>[0Hi0]</s><bot>`. The answer's turn
   starts where that prompt ends (`turns.py`).
3. The turn runs through the first terminator after its text. A few made-up conversations have shown that this
   template's terminator is `</s>` (`template_profile.py`).

So the targets are `Hello</s>`. `masking.py` then turns those characters into tokens, and `examples.py` splits a
conversation whose template rewrites earlier turns. `reading.py` goes the other way, from an output to a message.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from tokenkiln.chat import marks
from tokenkiln.chat.config import TemplateConfig
from tokenkiln.chat.marks import Marker, Style
from tokenkiln.chat.masking import MarkedText
from tokenkiln.chat.messages import Message, with_call_ids
from tokenkiln.chat.notation_probe import learn_notation
from tokenkiln.chat.omissions import lost_from_prompt, renders_the_same, unread_keys
from tokenkiln.chat.reading import Reader
from tokenkiln.chat.reasoning import with_own_marks, with_reasoning_under, with_thought_apart
from tokenkiln.chat.template import REFUSED, ChatTemplate, RenderContext
from tokenkiln.chat.template_profile import TemplateProfile, profile_template
from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.chat.tools import Tools
from tokenkiln.chat.turns import (
    LOST_CALL,
    PLAIN_KEYS,
    UNMASKABLE,
    Notes,
    Render,
    Skeletons,
    Spans,
    TurnFinder,
    notes_on,
)
from tokenkiln.core.errors import DroppedRow, KilnError
from tokenkiln.core.settings import Options

_STYLES = (
    Style(),
    Style(parse_reasoning_tags=True),
    Style(mark_system=False),
    Style(mark_system=False, mark_answer_starts=False),
    Style(parse_reasoning_tags=True, mark_system=False, mark_answer_starts=False),
    Style(mark_call_names=False),
    Style(parse_reasoning_tags=True, mark_text_beside_calls=False),
)
_NO_CONTEXT = RenderContext()

PLAIN_SUFFIX = "\n\nAnswer:\n"
LOST_TOOLS = "the template leaves out the tool definitions"


@dataclass(slots=True)
class MarkedChat(MarkedText):
    """A rendered conversation with its targets, and the messages in the form that the template accepted."""

    messages: list[Message] = field(default_factory=list)
    context: RenderContext = _NO_CONTEXT
    spans: Spans = field(default_factory=dict)  # of every answer, whether or not it is trained
    turn_notes: Notes = field(default_factory=set)
    trained: Sequence[int] = ()
    unread: Sequence[str] = ()
    is_from_skeleton: bool = field(default=False, compare=False)  # the template has not looked into any text
    is_shortened: bool = False  # it is past the limit on tokens, so its later turns were not rendered
    rendered_share: float = 1  # of its tokens, if it is shortened and no other drop counts the later turns
    has_added_thought: bool = False  # the last turn has reasoning that the template would not write

    def train(self, trained: Sequence[int]) -> None:
        """Make the messages with these indices the targets."""
        edges: list[int] = []
        for i in trained:
            for start, end in self.spans[i]:
                if edges and edges[-1] == start:  # no token has to end between two turns that touch
                    edges[-1] = end
                else:
                    edges += (start, end)
        self.trained, self.edges = trained, edges
        self.notes = notes_on(self.turn_notes, trained) if self.turn_notes else ()


class ChatCodec:
    """A chat template with its tokenizer. It writes prompts and training text, and reads answers."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        settings: TemplateConfig,
        own_templates: dict[str, str] | None = None,
        reasoning_as: str | None = None,
    ) -> None:
        """Compile the template. `reasoning_as` is the key under which it expects reasoning, if that is unusual."""
        self._reasoning_as = reasoning_as
        own = tokenizer.spec.chat_templates if own_templates is None else own_templates
        self._tokenizer, self._add_bos = tokenizer, settings.add_bos
        self.template = ChatTemplate(settings, own, tokenizer.named_tokens)
        self._profiles: dict[bool, TemplateProfile] = {}
        self._skeletons = Skeletons(tokenizer, self._locate_plain)

    def profile(self, with_tools: bool = False) -> TemplateProfile:
        """Return how the template opens and closes turns, which may differ when it is given tools."""
        if with_tools not in self._profiles:
            profile = profile_template(self.template, self._tokenizer, with_tools, self._reasoning_as)
            self._profiles[with_tools] = self.profile() if with_tools and not profile.terminators else profile
        return self._profiles[with_tools]

    def stop_strings(self, with_tools: bool = True) -> frozenset[str]:
        """Return the texts with which the model ends its turn, and so at which generation stops."""
        return self.profile().stops | self.profile(with_tools).stops

    @cached_property
    def reader(self) -> Reader:
        """Return the reader of what a model writes after `prompt`."""
        return Reader(learn_notation(self.template, self._tokenizer, self.profile(), self.profile(with_tools=True)))

    def with_own_thoughts(self, messages: list[Message]) -> list[Message]:
        """Respell reasoning in the messages' text as the template expects it: under a key, or in its own marks."""
        takes_key = self.profile().reasoning_keys or self.profile(with_tools=True).reasoning_keys
        respell = with_thought_apart if takes_key else with_own_marks
        return [respell(message, self.reader) for message in messages]

    def prompt(self, messages: list[Message], tools: Tools = None, variables: Options | None = None) -> MarkedText:
        """Render the prompt for the assistant's next turn. The result's notes say what the template left out."""
        given = variables or {}
        context = RenderContext(tools, {name: given[name] for name in given if self.template.takes_variable(name)})
        refusals = []
        for spelt, spelt_context in self._spellings(self.with_own_thoughts(messages), context):
            try:
                text = self.template.render(spelt, spelt_context, ask=True)
            except DroppedRow as refusal:
                refusals.append(refusal)
                continue
            notes = lost_from_prompt(self.template, spelt, spelt_context, text)
            marked = MarkedText(text, add_bos=self._add_bos, notes=notes)
            if any(map(self._tokenizer.holds_control, marks.strings([messages, tools, given]))):
                marked.literals = self.marked_prompt(spelt, spelt_context, text)[0].literals
            return marked
        raise refusals[0]

    def marked_prompt(self, messages: list[Message], context: RenderContext, prompt: str) -> tuple[MarkedText, int]:
        """Return a rendered prompt with the special tokens that its data spells, and the end of its last message."""
        render = self._marked_render(messages, context, prompt, ask=True)[0]
        return MarkedText(prompt, literals=render.literals), render.events[-1].position if render.events else 0

    def history_end(self, chat: MarkedChat, i: int) -> int:
        """Return where the last message before the turn i ends in a rendered conversation."""
        events, start = self._marked_render(chat.messages, chat.context, chat.text)[0].events, chat.spans[i][0][0]
        return max((event.position for event in events if event.message != i and event.position <= start), default=0)

    def conversation(
        self, messages: list[Message], tools: Tools, trained: Sequence[int], variables: Options | None = None
    ) -> MarkedChat:
        """Render a whole conversation, with the assistant messages whose indices are in `trained` as targets."""
        if not (tools or variables) and all(map(PLAIN_KEYS.issuperset, messages)):
            text = self.template.render(messages, _NO_CONTEXT)
            if filled := self._skeletons.fill(messages, text):
                result = MarkedChat(text, add_bos=self._add_bos, messages=messages, is_from_skeleton=True)
                result.spans, result.turn_notes = filled
                result.train(trained)
                return result
        given = variables or {}
        context = RenderContext(tools, {name: given[name] for name in given if self.template.takes_variable(name)})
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
            result = MarkedChat(text, literals=literals, add_bos=self._add_bos, messages=spelt, context=spelt_context)
            result.spans, result.turn_notes = spans, notes
            result.train(trained)
            result.unread = unread_keys(self.template, spelt, spelt_context, given, text)
            return result
        raise refusals[0]

    def _spellings(
        self, messages: list[Message], context: RenderContext
    ) -> Iterator[tuple[list[Message], RenderContext]]:
        """Yield the forms in which templates may expect reasoning and calls, the usual form first."""
        profile = self.profile(bool(context.tools))
        messages = [with_reasoning_under(profile.reasoning_keys, message) for message in messages]
        yield messages, context
        if profile.writes_calls and any("tool_calls" in message for message in messages):
            yield from ((messages, other) for other in context.other_spellings())
            named = with_call_ids(messages)
            yield from ((named, other) for other in (context, *context.other_spellings()))

    def _marked_render(
        self, messages: list[Message], context: RenderContext, text: str, ask: bool = False
    ) -> tuple[Render, Marker, list[Message], RenderContext]:
        for style in _STYLES:
            marker = Marker(self._tokenizer, style, self.profile(bool(context.tools)).parseable)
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

    def _locate(
        self, messages: list[Message], context: RenderContext, text: str
    ) -> tuple[Spans, Notes, frozenset[int]]:
        render, marker, marked, marked_context = self._marked_render(messages, context, text)

        def lead(i: int) -> str | None:
            try:
                asked, events, _ = marker.read(self.template.render(marked[:i], marked_context, ask=True))
            except DroppedRow:
                return None
            return asked[events[-1].position :] if events else asked

        finder = TurnFinder(messages, render, self.profile(bool(context.tools)), self._tokenizer.control_pattern, lead)
        spans = finder.spans()
        if context.tools and renders_the_same(self.template, messages, replace(context, tools=None), text):
            finder.notes.add((None, LOST_TOOLS))
        return spans, finder.notes, render.literals


def pick_mode(key: str, mode: str, model: str, has_template: bool) -> str:
    """Resolve a model's `mode`: `auto` becomes `chat` if the model has a chat template, and `plain` otherwise."""
    if mode == "chat" and not has_template:
        raise KilnError(
            f"{key}: chat needs a chat template, and the tokenizer of {model} has none. Set mode to auto, plain or raw."
        )
    if mode == "auto":
        return "chat" if has_template else "plain"
    return mode
