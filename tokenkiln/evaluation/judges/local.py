"""Ask a judge that takes token ids: end its prompt where the verdict starts, and read the options' probabilities."""

import math
from collections.abc import Iterator
from dataclasses import replace

from tokenkiln.chat.codec import PLAIN_SUFFIX, ChatCodec, pick_mode
from tokenkiln.chat.config import TemplateConfig
from tokenkiln.chat.masking import MarkedText, encode_all, plain_text
from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.core.errors import DroppedRow, KilnError
from tokenkiln.evaluation.judges.config import JudgePlan
from tokenkiln.evaluation.judges.records import Judgement
from tokenkiln.models.engine import Engine
from tokenkiln.models.inference.requests import NOT_FINITE

TOO_LONG = "longer than the judge's context"


class TokenJudge:
    """A judge behind transformers or vLLM. It refuses options that are not single tokens before any model is loaded."""

    def __init__(self, plan: JudgePlan, tokenizer: Tokenizer) -> None:
        rubric, self._key, self._tokenizer = plan.rubric, plan.key, tokenizer
        self._mode = pick_mode(f"{plan.key}.mode", rubric.mode, "the judge", bool(tokenizer.spec.chat_templates))
        self._codec = ChatCodec(tokenizer, TemplateConfig(args=rubric.template_args)) if self._mode == "chat" else None
        bare, spaced = (self._single_tokens(rubric.options, space) for space in ("", " "))
        # After "Score:" a model writes " 4". Where that is two tokens, the space is written for it.
        self._prefix, in_place = rubric.answer_prefix.rstrip(" "), bare
        if rubric.answer_prefix and not self._prefix[-1:].isspace():
            has_spaced = len(spaced) == len(rubric.options)
            self._prefix, in_place = (self._prefix, spaced) if has_spaced else (f"{self._prefix} ", bare)
        for option in rubric.options:
            if option not in in_place.values():
                raise KilnError(
                    f'{plan.key}.options: "{option}" is several of the judge\'s tokens, and a verdict must be one. '
                    "Use single digits, letters or short words, and say in the prompt what they mean."
                )
        self._options = bare | spaced

    def _single_tokens(self, options: dict[str, float], space: str) -> dict[int, str]:
        """Return the id of each option that is one token when it is spelt after `space`."""
        spellings = {option: self._tokenizer.backend.encode_text(space + option, False) for option in options}
        return {ids[0]: option for option, ids in spellings.items() if len(ids) == 1}

    def _prompt(self, question: str) -> MarkedText:
        """Render a question. A model that reasons gets an empty thought, so that its verdict comes next."""
        if not self._codec:
            suffix = PLAIN_SUFFIX if self._mode == "plain" else ""
            return plain_text(self._tokenizer, question + suffix + self._prefix, add_bos=True)
        try:
            marked = self._codec.prompt([{"role": "user", "content": question}])
        except DroppedRow as dropped:
            raise KilnError(f"{self._key}: its chat template cannot write the prompt ({dropped.reason}).") from None
        return replace(marked, text=marked.text + self._codec.reader.before_answer(marked.text) + self._prefix)

    def __call__(self, engine: Engine, questions: dict[str, str]) -> Iterator[Judgement]:
        """Yield the judgement of each question, which is given by its key."""
        prompts, batch = {}, list(map(self._prompt, questions.values()))
        for key, encoded in zip(questions, encode_all(self._tokenizer, batch), strict=True):
            if isinstance(encoded, DroppedRow):
                yield Judgement(key=key, cause=encoded.reason)
            elif engine.positions_for(len(encoded[0]) + 1) > engine.context:
                yield Judgement(key=key, cause=TOO_LONG, is_final=not engine.max_length)
            else:
                prompts[key] = encoded[0]
        if not prompts:
            return
        engine.require_known_ids(max(*self._options, *(int(ids.max()) for ids in prompts.values())))
        found = engine.next_tokens(list(prompts.values()), list(self._options))
        for (key, ids), logprobs in zip(prompts.items(), found, strict=True):
            yield self._judgement(key, len(ids), logprobs)

    def _judgement(self, key: str, prompt_tokens: int, logprobs: dict[int, float]) -> Judgement:
        if any(map(math.isnan, logprobs.values())):
            raise KilnError(f"{self._key}: {NOT_FINITE}")
        probs = dict.fromkeys(self._options.values(), 0.0)
        for token, option in self._options.items():
            probs[option] += math.exp(logprobs[token])
        best = max(logprobs, key=logprobs.__getitem__)
        said = self._tokenizer.decode([best]) if best < self._tokenizer.vocab_size else ""
        return Judgement(key=key, probs=probs, said=said, prompt_tokens=prompt_tokens)
