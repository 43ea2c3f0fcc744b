"""What the audit knows of a template: its assistant header, and the tokens on which a model stops."""

import os
import re
from dataclasses import dataclass

from tokenkiln.tokenization.chat.template import ChatTemplate, sample_context
from tokenkiln.tokenization.tokenizer import Tokenizer
from tokenkiln.util.errors import DroppedRow

# Published models stop on special tokens with these names, whatever else their templates do.
_STOP_NAMES = re.compile(
    r"<\|(im_end|eo[tm](_id)?|end|return|call|observation|tools_suffix|endoftext)\|>|<\|tool_response>|<turn\|>"
    r"|.*end.of.(turn|text|sentence|utterance).*",
    re.IGNORECASE,
)
_TEXTS = ("Zebu?", "Yak.", "Xerus?", "Wren.")


@dataclass(frozen=True)
class Signs:
    """In UTF-8, like the text that the audit searches."""

    header: bytes
    header_pattern: re.Pattern[bytes] | None  # the same with any number in the place of a turn's
    stops: tuple[bytes, ...]
    controls: re.Pattern[bytes]


def read_signs(template: ChatTemplate, tokenizer: Tokenizer, with_tools: bool) -> Signs:
    def render(count: int, ask: bool) -> str:
        messages = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(_TEXTS[:count])]
        try:
            return template.render(messages, sample_context(with_tools), ask)
        except DroppedRow:
            return ""

    gaps = re.split("|".join(map(re.escape, _TEXTS)), render(4, ask=False))
    _, before_answer, before_request, _, ending = gaps if len(gaps) == 5 else [""] * 5
    asked, unasked = (render(1, ask).partition(_TEXTS[0])[2] for ask in (True, False))
    header = asked[len(os.path.commonprefix([asked, unasked])) :] if asked.startswith(unasked) else ""
    if not header.strip():  # asking changes nothing, so the header is always there or never
        header = before_answer.rstrip(" ")
        if not before_answer.startswith(asked):
            header = re.sub(r"<[^>]*\Z", "", os.path.commonprefix([asked, before_answer]))
    header = re.split(r"<[^<>]*think", header, flags=re.IGNORECASE)[0]
    header = header if header.strip() else ""

    controls = tokenizer.control_pattern.findall
    stops = {tokenizer.named_tokens["eos_token"], *filter(_STOP_NAMES.fullmatch, tokenizer.controls)}
    closing = [token for token in controls(before_request) if token in ending and token not in header]
    stops.update(closing[-1:] or [token for token in controls(before_request)[:1] if token not in before_answer])
    pattern = re.sub(r"\d+", r"\\d+", re.escape(header))
    return Signs(
        header.encode(),
        re.compile(pattern.encode()) if header else None,
        tuple(stop.encode() for stop in stops),
        re.compile(tokenizer.control_pattern.pattern.encode()),
    )
