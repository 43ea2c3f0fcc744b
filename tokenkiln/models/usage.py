"""Count and word what a model's answers cost and what its server refused, alike for samples and predictions."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Protocol

from tokenkiln.core.terminal import counted


class HasUsage(Protocol):
    """A manifest of samples or of predictions."""

    prompt_tokens: int
    tokens: int
    extra_tokens: int
    causes: dict[str, int]
    left_out: list[str]


class _Result(Protocol):
    prompt_tokens: int
    extra_tokens: int
    cause: str
    left_out: tuple[str, ...]


def add_usage(manifest: HasUsage, results: Iterable[_Result]) -> None:
    """Record what samples or predictions cost beside their own tokens, and what their server refused."""
    causes, left_out = Counter[str](), set[str]()
    for result in results:
        manifest.prompt_tokens += result.prompt_tokens
        manifest.extra_tokens += result.extra_tokens
        causes.update([result.cause] if result.cause else [])
        left_out.update(result.left_out)
    manifest.causes, manifest.left_out = dict(sorted(causes.items())), sorted(left_out)


def describe_usage(made: HasUsage) -> str:
    """Write the tokens that were read and written, such as "1,200 prompt tokens, 300 tokens written"."""
    parts = [counted(made.prompt_tokens, "prompt token")] if made.prompt_tokens else []
    parts.append(f"{counted(made.tokens, 'token')} written")
    if made.extra_tokens:
        parts.append(f"{made.extra_tokens:,} more discarded or estimated")
    return ", ".join(parts)


def describe_left_out(fields: Sequence[str]) -> str:
    """Say which fields of the requests a server refused."""
    here = ", and the stop strings are applied here" if "stop" in fields else ""
    return f"the server refuses {', '.join(fields)}, so its own defaults hold{here}"
