"""An item as the text that one model is given."""

from tokenkiln.artifacts.tasks import TaskItem
from tokenkiln.config.plans import PretokenizePlan
from tokenkiln.tokenization.chat.renderer import Renderer
from tokenkiln.tokenization.masking import Marked, plain
from tokenkiln.tokenization.prompting import PLAIN_SUFFIX, pick_mode
from tokenkiln.tokenization.tokenizer import Tokenizer
from tokenkiln.util.errors import DroppedRow, KilnError
from tokenkiln.util.text import quoted


class PromptRenderer:
    def __init__(self, plan: PretokenizePlan, tokenizer: Tokenizer, templates: dict[str, str]) -> None:
        self._plan, self._tokenizer = plan, tokenizer
        self.mode = pick_mode(f"tasks.{plan.task}.mode", plan.mode, plan.model, bool(templates))
        self._chat = Renderer(tokenizer, plan.template, templates) if self.mode in ("chat", "train") else None

    @property
    def terminators(self) -> list[str]:
        return sorted({self._tokenizer.named_tokens["eos_token"], *(self._chat.habits().stops if self._chat else ())})

    def answer(self, prompt: str, answer: str) -> str:
        """The answer as it follows the prompt: in raw mode after a space, unless one of them brings its own."""
        if self._plan.answer_prefix is not None:
            return self._plan.answer_prefix + answer
        if self.mode == "raw" and not prompt[-1:].isspace() and not answer[:1].isspace():
            return " " + answer
        return answer

    def prompt(self, item: TaskItem) -> Marked:
        shots = item.shots
        if not self._chat:
            suffix = PLAIN_SUFFIX if self.mode == "plain" else ""
            solved = "".join(f"{asked}{suffix}{self.answer(asked, answer)}\n\n" for asked, answer in shots)
            return plain(self._tokenizer, item.description + solved + item.prompt + suffix, add_bos=True)
        messages = []
        for asked, answer in shots:
            messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]
        messages.append({"role": "user", "content": item.prompt})
        messages[0]["content"] = item.description + messages[0]["content"]
        try:
            return self._chat.prompt(messages)
        except DroppedRow as error:
            problem = f"{error.reason}: {quoted(error.detail)}"
            raise KilnError(f"tasks.{self._plan.task}: item {quoted(item.id)}: {problem}") from None
