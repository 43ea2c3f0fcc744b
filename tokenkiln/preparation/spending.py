"""Count the tokens that a source's samples have cost, across runs, and estimate those that the rest will cost."""

from collections import Counter
from collections.abc import Iterable

from tokenkiln.models.journal import Journal
from tokenkiln.preparation.sample_prompts import PromptRecord
from tokenkiln.preparation.samples import Answer

_CHARACTERS_A_TOKEN, _TOKENS_A_MESSAGE = 4, 4


def spent_on(keys: Iterable[str], journal: Journal[Answer], failed: Counter[str]) -> int:
    """Return the tokens that these samples have cost. `failed` has the cost of those that the journal lacks."""
    return sum(journal[key].cost if key in journal else failed[key] for key in keys)


def prompt_tokens_for(records: Iterable[PromptRecord], keys: set[str]) -> int:
    """Return the prompt tokens that the samples with these keys will cost. For a hosted model it is an estimate."""
    lengths = {key: _length(record) for record in records for key in record.keys if key in keys}
    return sum(lengths.values())


def _length(record: PromptRecord) -> int:
    if record.ids is not None:
        return len(record.ids)
    messages = record.chat.messages
    characters = sum(len(str(each.get(part) or "")) for each in messages for part in ("content", "tool_calls"))
    return (characters + len(str(record.chat.tools or ""))) // _CHARACTERS_A_TOKEN + _TOKENS_A_MESSAGE * len(messages)
