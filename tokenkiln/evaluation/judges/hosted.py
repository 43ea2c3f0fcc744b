"""Ask a judge behind an OpenAI-compatible server, and read its verdict from probabilities, or else from its reply."""

import math
import re
from collections.abc import Collection, Iterator, Sequence

from tokenkiln.chat.known_notations import THINK
from tokenkiln.chat.messages import Chat
from tokenkiln.evaluation.judges.config import JudgePlan, RubricConfig
from tokenkiln.evaluation.judges.local import TOO_LONG
from tokenkiln.evaluation.judges.records import Judgement
from tokenkiln.models.completions import NEVER_ANSWERED, UNANSWERED, Completion, GenerationPrompt, WrittenToken
from tokenkiln.models.config import SamplingConfig, TokenLimit
from tokenkiln.models.engine import Engine, GenerationSettings
from tokenkiln.models.generation import complete_all
from tokenkiln.models.ledger import Ledger

_ALTERNATIVES = 20  # OpenAI gives no more
_SAID = 200  # characters of a reply that are kept

# The first character of what models' tokenizers take for a control token. We do not know this server's.
_CONTROL = re.compile(
    r"<(?=[|｜][^<>]{0,64}>|[^<>\s]{1,64}[|｜]>|</?SYS>>|"  # noqa: RUF001 - DeepSeek's bar
    r"/?(?:s|bos|eos|pad|think|tool_\w+|(?:start|end)_of_\w+|extra_id_\d+|SPECIAL_\d+|seed:\w+)>)|"
    r"\[(?=/?(?:INST|SYSTEM_PROMPT|TOOL_[A-Z]+|AVAILABLE_TOOLS|THINK|gMASK)\])"
)

_MARKUP = r"""[ \t*_`"'\[(#]*"""
_LABEL = rf"(?:\b(?:score|rating|grade|verdict|answer)\b{_MARKUP}(?::|=|\bis\b)[\s:]*|\[\[){_MARKUP}"
_LEAD = rf"(?:^|:|\b(?:say|give|rate)\b(?: it| this(?: answer| reply| response| one)?)?(?: an?| as)?){_MARKUP}"
# What follows a verdict, and neither a decimal, a range, a question nor a word of a sentence such as "No doubt".
_END = r"""(?=[*_`"'\])}]*(?:\s*$|[.,;:!](?!\d)|\s*/\s*\d|\s+(?:out of|because|since|stars?|points?|[-(]\s*\D)))"""
_SCALE = re.compile(r"\d\s*(?:/|out of)\s*(\d+)")
_LIST = re.compile(r"^\W*1[.)][ \t]+\S", re.MULTILINE)


def limit_of(rubric: RubricConfig) -> TokenLimit:
    """Return the limit on the tokens of a hosted judge's reply."""
    return TokenLimit.from_setting(rubric.max_new_tokens, default=64)


def as_text_only(question: str) -> str:
    """Break up whatever looks like a control token, since a server may tokenize it as one."""
    return _CONTROL.sub(r"\g<0> ", question)


def read_verdict(reply: str, options: Collection[str]) -> str | None:
    """Return the option that a reply gives as its verdict, or None if it gives none or leaves a doubt."""
    spelt = {option.casefold(): option for option in options}
    one = "(" + "|".join(map(re.escape, sorted(options, key=len, reverse=True))) + ")"
    top = max(filter(str.isdecimal, options), key=int, default=None)
    if top and set(_SCALE.findall(reply)) - {top}:
        return None  # 4/10 is not the 4 of five options
    patterns = [f"{_LABEL}{one}{_END}", rf"\A{_MARKUP}{one}\W*$"]
    for pattern in patterns if _LIST.search(reply) and "1" in options else [*patterns, f"{_LEAD}{one}{_END}"]:
        found = re.findall(pattern, reply.strip(), re.IGNORECASE | re.MULTILINE)
        if verdicts := {word if word in options else spelt.get(word.casefold()) for word in found}:
            return verdicts.pop() if len(verdicts) == 1 else None
    return None


def _place_of(verdict: str | None, written: Sequence[WrittenToken], options: Collection[str]) -> WrittenToken | None:
    """Return the token that is the verdict or, without one, the first of the reply. Reasoning is passed over."""
    text, start = "", 0
    for number, token in enumerate(written, 1):
        text = text[-len(THINK.closing) :] + token.text
        if text.rstrip().endswith(THINK.closing.strip()):
            start = number
    tokens = [token for token in written[start:] if token.text.strip()]
    if verdict is None:
        return tokens[0] if tokens else None
    places = [token for token in tokens if token.text.strip() == verdict]
    if not places or (len(places) > 1 and places[0] is not tokens[0]):
        return None
    offered = {text.strip() for text, _ in places[0].alternatives}
    # If 10 is two tokens, its probability would count for 1.
    is_a_start = any(other != own and other.startswith(own) for other in set(options) - offered for own in options)
    return None if is_a_start else places[0]


def judgement_of(key: str, completion: Completion, rubric: RubricConfig) -> Judgement:
    """Read what a hosted judge has answered."""
    reply, ended = completion.reply, completion.ended
    judgement = Judgement(
        key=key,
        said=reply.text.strip()[:_SAID],
        is_final=ended not in NEVER_ANSWERED,
        prompt_tokens=completion.prompt_tokens,
        tokens=completion.tokens,
        extra_tokens=completion.extra_tokens,
        cause=TOO_LONG if ended == "too_long" else completion.cause,
        left_out=completion.left_out,
    )
    if ended in UNANSWERED:
        return judgement
    # A reply that was cut off may have gone on, as from 1 to 1.5.
    verdict = read_verdict(reply.text if ended == "end_token" else f"{reply.text} …", rubric.options)
    place = None if reply.fault else _place_of(verdict, completion.written, rubric.options)
    for text, logprob in place.alternatives if place else ():
        if (option := text.strip()) in rubric.options:
            judgement.probs = judgement.probs | {option: judgement.probs.get(option, 0) + math.exp(logprob)}
    if verdict is not None and not judgement.probs:
        judgement.probs, judgement.is_from_reply = {verdict: 1.0}, True
    if ended != "end_token" and judgement.score(rubric) is None:
        judgement.limit, judgement.cause = limit_of(rubric).plain, "cut off at the judge's max_new_tokens"
    return judgement


class HostedJudge:
    """A judge that takes messages. `total` is the number of all its questions, stored ones too."""

    def __init__(self, plan: JudgePlan, total: int) -> None:
        self._rubric = plan.rubric
        self._settings = GenerationSettings(
            SamplingConfig(), limit_of(plan.rubric), (), None, {}, Ledger(plan.key, total), _ALTERNATIVES
        )

    def __call__(self, engine: Engine, questions: dict[str, str]) -> Iterator[Judgement]:
        """Yield the judgement of each question, which is given by its key, as it arrives."""
        chats = (
            (key, Chat([{"role": "user", "content": as_text_only(question)}], variables=self._rubric.template_args))
            for key, question in questions.items()
        )
        prompts = ((key, GenerationPrompt(None, chat, seed=0)) for key, chat in chats)
        for key, completion in complete_all(engine, prompts, self._settings):
            yield judgement_of(key, completion, self._rubric)
