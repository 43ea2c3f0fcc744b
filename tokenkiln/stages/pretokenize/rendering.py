"""An item as the text that one model is given."""

from dataclasses import dataclass, replace

from tokenkiln.artifacts.tasks import Objects, TaskItem
from tokenkiln.config.plans import PretokenizePlan
from tokenkiln.evaluation.harness.prompts import render_chat
from tokenkiln.tokenization.chat.renderer import Renderer
from tokenkiln.tokenization.masking import Marked, plain
from tokenkiln.tokenization.prompting import PLAIN_SUFFIX, pick_mode
from tokenkiln.tokenization.tokenizer import Tokenizer
from tokenkiln.util.errors import DroppedRow, KilnError
from tokenkiln.util.text import quoted


@dataclass(frozen=True)
class Rendered:
    item: TaskItem
    prompt: Marked  # its notes say what is left out of it
    continuations: list[str]


def messages_of(item: TaskItem) -> Objects:
    messages = []
    for asked, answer in item.shots:
        messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
    messages += [dict(message) for message in item.messages] or [{"role": "user", "content": item.prompt}]
    first = next(message for message in messages if message["role"] == "user")
    first["content"] = item.description + first["content"]
    return [{"role": "system", "content": item.system}, *messages] if item.system else messages


class PromptRenderer:
    def __init__(self, plan: PretokenizePlan, tokenizer: Tokenizer, templates: dict[str, str]) -> None:
        self._plan, self._tokenizer = plan, tokenizer
        self.mode = pick_mode(f"tasks.{plan.task}.mode", plan.mode, plan.model, bool(templates))
        self._chat = Renderer(tokenizer, plan.template, templates) if self.mode in ("chat", "train") else None

    def terminators(self, with_tools: bool) -> list[str]:
        stops = {self._tokenizer.named_tokens["eos_token"]}
        # lm-eval stops only where the model's own settings say.
        if self._chat and not (self._plan.request == "lm_eval" and self.mode == "chat"):
            stops |= self._chat.stop_strings(with_tools)
        return sorted(stops)

    def render(self, item: TaskItem) -> list[Rendered]:
        try:
            return self._for_lm_eval(item) if self._plan.request == "lm_eval" else [self._own(item)]
        except DroppedRow as error:
            problem = f"{error.reason}: {quoted(error.detail)}"
            raise KilnError(f"tasks.{self._plan.task}: item {quoted(item.id)}: {problem}") from None

    def _for_lm_eval(self, item: TaskItem) -> list[Rendered]:
        rendered = []
        for ask in item.chat_asks if self._chat else item.asks:
            text, notes = render_chat(self._chat.template, ask.messages) if self._chat and ask.messages else ("", [])
            rendered.append(Rendered(item, Marked(text + ask.context, notes=notes), ask.continuations))
        return rendered

    def _own(self, item: TaskItem) -> Rendered:
        request = self._plan.request
        if request == "documents":
            return Rendered(item, plain(self._tokenizer, item.prompt, add_bos=True), [])
        if self._chat:
            prompt = self._chat.prompt(messages_of(item), item.tools or None, item.variables)
        else:
            prompt = self._without_template(item)
        if request == "generate":
            return Rendered(item, prompt, [])
        endings = [self._answer(item.prompt, text) for text in (item.choices if request == "choices" else item.answers)]
        if self.mode != "raw":
            return Rendered(item, prompt, endings)
        # As lm-eval does: a space at the end of a prompt belongs to the next word's token.
        asked = prompt.text.rstrip()
        return Rendered(item, replace(prompt, text=asked), [prompt.text[len(asked) :] + ending for ending in endings])

    def _answer(self, prompt: str, answer: str) -> str:
        """The answer as it follows the prompt: in raw mode after a space, unless one of them brings its own."""
        if self._plan.answer_prefix is not None:
            return self._plan.answer_prefix + answer
        if self.mode == "raw" and not prompt[-1:].isspace() and not answer[:1].isspace():
            return " " + answer
        return answer

    def _without_template(self, item: TaskItem) -> Marked:
        suffix = PLAIN_SUFFIX if self.mode == "plain" else ""
        system = f"{item.system}\n\n" if item.system else ""
        solved = "".join(f"{asked}{suffix}{self._answer(asked, answer)}\n\n" for asked, answer in item.shots)
        turns = "\n\n".join(message["content"] for message in item.messages) or item.prompt
        parts = {
            "the tools": item.tools,
            "tool calls": any("tool_calls" in message for message in item.messages),
            "the documents": item.variables.get("documents"),
        }
        notes = [f"mode {self.mode} has no template, and leaves out {name}" for name, held in parts.items() if held]
        marked = plain(self._tokenizer, system + item.description + solved + turns + suffix, add_bos=True)
        return replace(marked, notes=notes)
