"""The libraries that turn text into ids. Each is the reference for fastokens' version of it."""

import base64
import json
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import fastokens

if TYPE_CHECKING:
    import tiktoken
    import tokenizers


# Parsing takes up to seconds, and the stages of a run read the same few files in one process.
@lru_cache(maxsize=6)
def _parse(text: str, controls_as_text: bool) -> "tokenizers.Tokenizer":
    import tokenizers

    loaded = tokenizers.Tokenizer.from_str(text)
    loaded.encode_special_tokens = controls_as_text
    return loaded


@lru_cache(maxsize=3)
def _parse_fast(text: str) -> fastokens.Tokenizer:
    return fastokens.Tokenizer.from_json_str(text)


class HuggingFace:
    def __init__(self, path: Path) -> None:
        self._path = path

    @cached_property
    def _whole(self) -> "tokenizers.Tokenizer":
        return _parse(self._path.read_text(encoding="utf-8"), False)

    @cached_property
    def _opening(self) -> "tokenizers.Tokenizer":
        return _parse(self._path.read_text(encoding="utf-8"), True)

    @cached_property
    def _inner(self) -> "tokenizers.Tokenizer":
        """For text in the middle of other text, where a SentencePiece prefix space would be a stray one."""
        graph = json.loads(self._path.read_bytes())
        steps = {name: _without_prefix(graph[name]) for name in ("normalizer", "pre_tokenizer")}
        same = all(graph[name] == step for name, step in steps.items())
        return self._opening if same else _parse(json.dumps(graph | steps), True)

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return [encoding.ids for encoding in self._whole.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_text(self, text: str, opening: bool) -> list[int]:
        return (self._opening if opening else self._inner).encode(text, add_special_tokens=False).ids

    def normalize(self, text: str) -> str:
        return self._inner.normalizer.normalize_str(text) if self._inner.normalizer else text

    def decode(self, ids: list[int]) -> str:
        return self._whole.decode(ids, skip_special_tokens=False)

    def fast(self) -> fastokens.Tokenizer:
        return _parse_fast(self._path.read_text(encoding="utf-8"))


def _without_prefix(step: Any) -> Any:
    """A part of tokenizer.json, less each of the three ways in which it can put a space before a text."""
    if isinstance(step, list):
        return [_without_prefix(item) for item in step if not _prepends(item)]
    if not isinstance(step, dict):
        return step
    if _prepends(step):
        return None
    off = {"prepend_scheme": "never", "add_prefix_space": False}
    return {key: off[key] if key in off else _without_prefix(value) for key, value in step.items()}


def _prepends(step: object) -> bool:
    return isinstance(step, dict) and step.get("type") == "Prepend"


class Tiktoken:
    def __init__(self, path: Path, pattern: str, controls: dict[str, int]) -> None:
        self._path, self._pattern, self._controls = path, pattern, controls

    @cached_property
    def _encoding(self) -> "tiktoken.Encoding":
        import tiktoken

        words = self._path.read_bytes().split()
        ranks = dict(zip(map(base64.b64decode, words[::2]), map(int, words[1::2]), strict=True))
        return tiktoken.Encoding("saved", pat_str=self._pattern, mergeable_ranks=ranks, special_tokens=self._controls)

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        return [self._encoding.encode(text, allowed_special="all") for text in texts]

    def encode_text(self, text: str, opening: bool) -> list[int]:
        return self._encoding.encode_ordinary(text)

    def normalize(self, text: str) -> str:
        return text

    def decode(self, ids: list[int]) -> str:
        return self._encoding.decode(ids)

    def fast(self) -> fastokens.Tokenizer:
        # fastokens recognises gpt2's pattern, and scans it without a regex, in its tokenizer.json form.
        if (twin := self._path.with_name("tokenizer.json")).exists():
            return _parse_fast(twin.read_text(encoding="utf-8"))
        return fastokens.Tokenizer.from_tiktoken(str(self._path), self._pattern, self._controls)
