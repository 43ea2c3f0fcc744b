"""What every engine is given for one generation, and what it gives back."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from tokenkiln.chat.messages import Chat
    from tokenkiln.chat.reading import Reply
    from tokenkiln.chat.tools import Tools

# Only stored results are "malformed". Today a reply's `fault` says why it cannot be read.
# "unfinished" is a model's refusal, or an ending that only its server knows. A request that "failed" got no answer.
Ended = Literal[
    "end_token",
    "stop",
    "max_new_tokens",
    "context",
    "too_long",
    "generator",
    "filtered",
    "unfinished",
    "failed",
    "malformed",
]
NEVER_ANSWERED = ("too_long", "failed")  # no answer was bought, so a later run asks again
UNANSWERED = (*NEVER_ANSWERED, "filtered", "unfinished")  # any text of these is neither trained nor scored


@dataclass(frozen=True)
class GenerationPrompt:
    """A prompt to complete, and the seed of its random numbers."""

    ids: np.ndarray | None  # None for a hosted model, which takes the chat
    chat: "Chat | None"
    seed: int
    tools: "Tools" = None  # those that the prompt offers, by which calls are read

    @property
    def most_tokens(self) -> int:
        """Return the prompt's length or, for a chat, its size in bytes, which its tokens hardly exceed."""
        if self.ids is not None or not self.chat:
            return 0 if self.ids is None else len(self.ids)
        return len(repr([self.chat.messages, self.chat.tools]).encode())


class WrittenToken(NamedTuple):
    """A token of a hosted model's output, and the log-probabilities of the likeliest tokens in its place."""

    text: str
    alternatives: list[tuple[str, float]]


@dataclass(frozen=True)
class Completion:
    """What a model wrote after one prompt, and why it stopped."""

    reply: "Reply"
    ended: Ended
    tokens: int = 0
    reasoning_tokens: int = 0  # how many of them are its reasoning
    prompt_tokens: int = 0  # over all requests that it took
    extra_tokens: int = 0  # paid for beside those: discarded attempts, or an estimate where a server counts nothing
    cause: str = ""  # the server's own word, if it ended as "filtered", "unfinished" or "failed"
    error: str = ""  # what the server said, if it "failed"
    left_out: tuple[str, ...] = ()  # fields of the request that the server refused
    written: tuple[WrittenToken, ...] = ()  # if alternatives were asked for, and the server gives them

    @classmethod
    def failed(cls, cause: str, error: str) -> "Completion":
        """Return the completion of a prompt that a server refuses or keeps failing on."""
        from tokenkiln.chat.reading import Reply  # the GPU check imports this module without chat/

        return cls(Reply(), "failed", cause=cause, error=error)
