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

So the targets are `Hello</s>`. `masking.py` then turns those characters into tokens.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from tokenkiln.chat import marks, spellings
from tokenkiln.chat.config import TemplateConfig
from tokenkiln.chat.marks import TEXT_KEYS, Marker, Style
from tokenkiln.chat.masking import MarkedText
from tokenkiln.chat.messages import Message, with_call_ids
from tokenkiln.chat.template import REFUSED, ChatTemplate, RenderContext
from tokenkiln.chat.template_profile import TemplateProfile, profile_template
from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.chat.tools import Tools, find_calls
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
from tokenkiln.core.json_values import is_empty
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

_ACCOUNTED_FOR = PLAIN_KEYS | {"tool_calls"}
_PARTS = {"system": "the system prompt", "developer": "the system prompt", "tool": "tools' results"}
_PAIRING = ("tool_call_id", "name")  # on a result, these only say which call it answers

PLAIN_SUFFIX = "\n\nAnswer:\n"


@dataclass(slots=True)
class MarkedChat(MarkedText):
    """A rendered conversation with its targets, and the messages in the form that the template accepted."""

    messages: list[Message] = field(default_factory=list)
    context: RenderContext = _NO_CONTEXT
    unread: Sequence[str] = ()


class ChatCodec:
    """A chat template with its tokenizer. It writes prompts and training text, and reads answers."""

    def __init__(
        self, tokenizer: Tokenizer, settings: TemplateConfig, own_templates: dict[str, str] | None = None
    ) -> None:
        own = tokenizer.spec.chat_templates if own_templates is None else own_templates
        self._tokenizer, self._add_bos = tokenizer, settings.add_bos
        self.template = ChatTemplate(settings, own, tokenizer.named_tokens)
        self._profiles: dict[bool, TemplateProfile] = {}
        self._skeletons = Skeletons(tokenizer, self._locate_plain)

    def profile(self, with_tools: bool = False) -> TemplateProfile:
        """Return how the template opens and closes turns, which may differ when it is given tools."""
        if with_tools not in self._profiles:
            profile = profile_template(self.template, self._tokenizer, with_tools)
            self._profiles[with_tools] = self.profile() if with_tools and not profile.terminators else profile
        return self._profiles[with_tools]

    def stop_strings(self, with_tools: bool = True) -> frozenset[str]:
        """Return the texts with which the model ends its turn, and so at which generation stops."""
        return self.profile().stops | self.profile(with_tools).stops

    def read(self, output: str, tools: Tools) -> Message:
        """Read what a model wrote after `prompt` back into a message."""
        return read_answer(output, tools, self.profile(bool(tools)))

    def prompt(self, messages: list[Message], tools: Tools = None, variables: Options | None = None) -> MarkedText:
        """Render the prompt for the assistant's next turn. The result's notes say what the template left out."""
        given = variables or {}
        context = RenderContext(tools, {name: given[name] for name in given if self.template.takes_variable(name)})
        refusals = []
        for spelt, spelt_context in self._spellings(messages, context):
            try:
                text = self.template.render(spelt, spelt_context, ask=True)
            except DroppedRow as refusal:
                refusals.append(refusal)
                continue
            notes = lost_from_prompt(self.template, spelt, spelt_context, text)
            marked = MarkedText(text, add_bos=self._add_bos, notes=notes)
            if any(map(self._tokenizer.holds_control, marks.strings([messages, tools, given]))):
                marked.literals = self._marked_render(spelt, spelt_context, text, ask=True)[0].literals
            return marked
        raise refusals[0]

    def conversation(
        self, messages: list[Message], tools: Tools, trained: Sequence[int], variables: Options | None = None
    ) -> MarkedChat:
        """Render a whole conversation, with the assistant messages whose indices are in `trained` as targets."""
        if not (tools or variables) and all(map(PLAIN_KEYS.issuperset, messages)):
            text = self.template.render(messages, _NO_CONTEXT)
            if filled := self._skeletons.fill(messages, text):
                return self._result(text, *filled, frozenset(), trained, messages, _NO_CONTEXT)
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
            result = self._result(text, spans, notes, literals, trained, spelt, spelt_context)
            result.unread = _unread_keys(self.template, spelt, spelt_context, given, text)
            return result
        raise refusals[0]

    def _spellings(
        self, messages: list[Message], context: RenderContext
    ) -> Iterator[tuple[list[Message], RenderContext]]:
        """Yield the forms in which templates may expect reasoning and calls, the usual form first."""
        profile = self.profile(bool(context.tools))
        messages = [_with_reasoning_under(profile.reasoning_keys, message) for message in messages]
        yield messages, context
        if profile.writes_calls and any("tool_calls" in message for message in messages):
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
        context: RenderContext,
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
        if context.tools and _renders_the_same(self.template, messages, replace(context, tools=None), text):
            finder.notes.add((None, "the template leaves out the tool definitions"))
        return spans, finder.notes, render.literals


def _with_reasoning_under(keys: tuple[str, ...], message: Message) -> Message:
    """Move a message's reasoning to one of `keys`, which are the keys that the template reads."""
    held = [key for key in spellings.REASONING if message.get(key)]
    if not (keys and held) or any(key in keys for key in held):
        return message
    return {key: value for key, value in message.items() if key != held[0]} | {keys[0]: message[held[0]]}


def read_answer(output: str, tools: Tools, profile: TemplateProfile | None = None) -> Message:
    """Split a model's output into reasoning, text and calls. `profile` describes the prompt's template."""
    reasoning, text = _split_reasoning(output, profile)
    message: Message = {"role": "assistant", "content": text}
    if reasoning.strip():
        message["reasoning_content"] = reasoning.strip()
    if tools:
        message["content"], calls = find_calls(text, tools)
        if calls:
            message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
    return message


def _split_reasoning(output: str, profile: TemplateProfile | None) -> tuple[str, str]:
    """Return an output's reasoning and the rest. The opening tag may be missing, since some prompts end with it."""
    own = [mark.strip() for mark in profile.around_reasoning] if profile else ["", ""]
    # gpt-oss goes on to a call with another header than to an answer, so the first token of the mark counts too.
    first_token = own[1][: own[1].find(">") + 1]
    for opening, closing in (own, (own[0], first_token), ("<think>", "</think>")):
        reasoning, found, text = output.partition(closing) if closing else ("", "", "")
        if found:
            return reasoning.lstrip().removeprefix(opening).removeprefix("<think>"), text.lstrip("\n")
    return "", output.removeprefix(profile.before_answer) if profile else output


def _renders_the_same(
    template: ChatTemplate, messages: list[Message], context: RenderContext, text: str, ask: bool = False
) -> bool:
    try:
        return template.render(messages, context, ask) == text
    except DroppedRow:
        return False


def lost_from_prompt(template: ChatTemplate, messages: list[Message], context: RenderContext, text: str) -> list[str]:
    """List the parts of a conversation that the template ignores: changing them leaves the prompt unchanged."""
    lost = set()
    if context.tools and _renders_the_same(template, messages, replace(context, tools=None), text, ask=True):
        lost.add("the tools")
    for i, message in enumerate(messages):
        changes: dict[str, Message] = {}
        if message["content"].strip() not in text:
            longer = {key: f"{message[key]}." for key in TEXT_KEYS if key in message}
            changes[_PARTS.get(message["role"], "a message")] = message | longer
        if "tool_calls" in message:
            changes["tool calls"] = {key: value for key, value in message.items() if key != "tool_calls"}
        for part, changed in changes.items():
            if _renders_the_same(template, [*messages[:i], changed, *messages[i + 1 :]], context, text, ask=True):
                lost.add(part)
    return [f"the template leaves out {part}" for part in sorted(lost)]


def _unread_keys(
    template: ChatTemplate, messages: list[Message], context: RenderContext, given: Options, text: str
) -> list[str]:
    """List the keys of the messages, and the row's variables in `given`, that change nothing in the render."""
    unread = []
    for key in sorted({key for message in messages for key in _other_keys(message)}):
        without = [{name: value for name, value in message.items() if name != key} for message in messages]
        if not template.mentions(key) or _renders_the_same(template, without, context, text):
            unread.append(f"messages.{key}")
    if not template.mentions("tool_call_id") and _results_out_of_order(messages):
        unread.append("messages.tool_call_id of results that are not in the order of their calls")
    if "documents" in given:
        others = {name: value for name, value in context.variables.items() if name != "documents"}
        if _renders_the_same(template, messages, replace(context, variables=others), text):
            unread.append("documents")
    # A switch that the template names counts as read, though it may be at its default.
    ignored = [name for name in given if name not in context.variables and not is_empty(given[name])]
    return unread + [f"chat_template_kwargs.{name}" for name in ignored if name != "documents"]


def _results_out_of_order(messages: list[Message]) -> bool:
    """Say whether tools' results stand in another order than their calls, which a template without ids cannot show."""
    waiting: list[object] = []
    for message in messages:
        if "tool_calls" in message:
            waiting = [call.get("id") for call in message["tool_calls"]]
        elif message["role"] == "tool" and waiting:
            expected, answered = waiting.pop(0), message.get("tool_call_id")
            if answered != expected and answered in waiting:
                return True
    return False


def _other_keys(message: Message) -> list[str]:
    """List a message's keys beyond its role, text, calls and reasoning, whose loss is reported elsewhere."""
    keys = [key for key in message if key not in _ACCOUNTED_FOR and not is_empty(message[key])]
    if message["role"] == "tool":
        keys = [key for key in keys if key not in _PAIRING]
    kinds = {str(message[key]) for key in keys if key in spellings.REASONING}
    if message["role"] == "assistant" and len(kinds) == 1:
        keys = [key for key in keys if key not in spellings.REASONING]
    return keys


def pick_mode(key: str, mode: str, model: str, has_template: bool) -> str:
    """Resolve a model's `mode`: `auto` becomes `chat` if the model has a chat template, and `plain` otherwise."""
    if mode == "chat" and not has_template:
        raise KilnError(
            f"{key}: chat needs a chat template, and the tokenizer of {model} has none. Set mode to auto, plain or raw."
        )
    if mode == "auto":
        return "chat" if has_template else "plain"
    return mode
