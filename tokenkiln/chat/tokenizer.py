"""Read the tokenizer that the `tokenizer` stage saved, and encode and decode with it.

Batches are encoded by fastokens where it supports the tokenizer. `tokenizers` or tiktoken is the reference: it checks a
sample of every batch, and does everything else. A "control" is a special token, and a "piece" is an id's bytes.
"""

import base64
import codecs
import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import chain, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import fastokens
import msgspec
import numpy as np

from tokenkiln.core.artifact import Artifact, Manifest
from tokenkiln.core.errors import KilnError
from tokenkiln.core.ownership import is_placeholder

_CROSS_CHECKED_CHARS = 1000  # characters compared in each of three texts of every batch

BYTE_PIECE = re.compile(r"<0x[0-9A-F]{2}>")
PIECE_FILES = ("pieces.bin", "piece_offsets.bin")

if TYPE_CHECKING:
    import tiktoken
    import tokenizers


class TokenizerManifest(Manifest, kw_only=True):
    """The manifest of a saved tokenizer."""

    fingerprint: str  # a hash of all that decides token ids, which leaves out the chat template
    vocab_size: int
    turn_tokens: list[str] | msgspec.UnsetType = msgspec.UNSET  # its last ids, if it gained any for a student's sake


class SpecialToken(NamedTuple):
    """A special token, and whether it swallows the whitespace on either side."""

    id: int
    lstrip: bool
    rstrip: bool


class TokenizerTraits(msgspec.Struct, kw_only=True):
    """What is known of a tokenizer beside its vocabulary, as spec.json stores it."""

    tiktoken_pattern: str | None
    named_tokens: dict[str, str]  # such as eos_token → </s>
    controls: dict[str, SpecialToken]
    bos_id: int | None  # None unless the tokenizer starts every text with it
    type_id: int | None  # None unless the tokenizer gives token_type_ids
    pieces_are_exact: bool  # joining the ids' bytes gives the text back, as it does not for WordPiece
    prefix_after_control: bool  # text after a special token is encoded as the start of a text is
    eos_id: int
    pad_id: int
    chat_templates: dict[str, str]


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
    """The reference encoder for a tokenizer.json, built on the `tokenizers` library."""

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
        """Return a tokenizer for the middle of a text, which adds no SentencePiece prefix space."""
        graph = json.loads(self._path.read_bytes())
        steps = {name: _without_prefix(graph[name]) for name in ("normalizer", "pre_tokenizer")}
        same = all(graph[name] == step for name, step in steps.items())
        return self._opening if same else _parse(json.dumps(graph | steps), True)

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """Encode texts, with the special tokens in them parsed and none added."""
        return [encoding.ids for encoding in self._whole.encode_batch_fast(texts, add_special_tokens=False)]

    def encode_text(self, text: str, opening: bool) -> list[int]:
        """Encode text in which special tokens stay ordinary text. `opening` says that it starts a text."""
        return (self._opening if opening else self._inner).encode(text, add_special_tokens=False).ids

    def normalize(self, text: str) -> str:
        """Apply the tokenizer's normaliser, such as NFC, to a text."""
        return self._inner.normalizer.normalize_str(text) if self._inner.normalizer else text

    def decode(self, ids: list[int]) -> str:
        """Decode ids, special tokens included."""
        return self._whole.decode(ids, skip_special_tokens=False)

    def fast(self) -> fastokens.Tokenizer:
        """Load the same tokenizer with fastokens."""
        return _parse_fast(self._path.read_text(encoding="utf-8"))


def _without_prefix(step: Any) -> Any:
    """Copy a part of tokenizer.json, without the settings that put a space before a text."""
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
    """The reference encoder for a tiktoken encoding, with the same methods as `HuggingFace`."""

    def __init__(self, path: Path, pattern: str, controls: dict[str, int]) -> None:
        self._path, self._pattern, self._controls = path, pattern, controls

    @cached_property
    def _encoding(self) -> "tiktoken.Encoding":
        import tiktoken

        words = self._path.read_bytes().split()
        ranks = dict(zip(map(base64.b64decode, words[::2]), map(int, words[1::2]), strict=True))
        return tiktoken.Encoding("saved", pat_str=self._pattern, mergeable_ranks=ranks, special_tokens=self._controls)

    def encode_batch(self, texts: list[str]) -> list[list[int]]:
        """Encode texts, with the special tokens in them parsed and none added."""
        return [self._encoding.encode(text, allowed_special="all") for text in texts]

    def encode_text(self, text: str, opening: bool) -> list[int]:
        """Encode text in which special tokens stay ordinary text."""
        return self._encoding.encode_ordinary(text)

    def normalize(self, text: str) -> str:
        """Return the text unchanged, since tiktoken has no normaliser."""
        return text

    def decode(self, ids: list[int]) -> str:
        """Decode ids, special tokens included."""
        return self._encoding.decode(ids)

    def fast(self) -> fastokens.Tokenizer:
        """Load the same encoding with fastokens."""
        # fastokens recognises gpt2's pattern, and scans it without a regex, in its tokenizer.json form.
        if (twin := self._path.with_name("tokenizer.json")).exists() and not is_placeholder(twin):
            return _parse_fast(twin.read_text(encoding="utf-8"))
        return fastokens.Tokenizer.from_tiktoken(str(self._path), self._pattern, self._controls)


class FastTokenizerDiffers(Exception):
    """fastokens and the reference disagree on a sample, so none of its output can be trusted."""


class Tokenizer(Artifact[TokenizerManifest]):
    """A saved tokenizer. With `fast`, it encodes batches with fastokens."""

    manifest_type = TokenizerManifest

    def __init__(self, path: Path, verify: bool = True, fast: bool = True, cross_check: bool = True) -> None:
        super().__init__(path, verify)
        self._use_fast, self._cross_checks = fast, cross_check
        self.spec = msgspec.convert(json.loads(self.file("spec.json").read_bytes()), TokenizerTraits)
        self.fingerprint, self.vocab_size = self.manifest.fingerprint, self.manifest.vocab_size
        self.named_tokens, self.controls = self.spec.named_tokens, self.spec.controls
        self.eos_id, self.pad_id, self.bos_id = self.spec.eos_id, self.spec.pad_id, self.spec.bos_id
        self.control_ids = {control.id for control in self.controls.values()}
        self.control_pattern = re.compile("|".join(map(re.escape, sorted(self.controls, key=len, reverse=True))))
        self.control_starts = {text[0] for text in self.controls}

    @cached_property
    def backend(self) -> HuggingFace | Tiktoken:
        """Return the reference encoder."""
        if pattern := self.spec.tiktoken_pattern:
            controls = {text: control.id for text, control in self.controls.items()}
            return Tiktoken(self.file("ranks.tiktoken"), pattern, controls)
        return HuggingFace(self.file("tokenizer.json"))

    @cached_property
    def _fast(self) -> fastokens.Tokenizer | None:
        try:
            return self.backend.fast() if self._use_fast else None
        except ValueError:
            return None

    @cached_property
    def pieces(self) -> list[bytes]:
        """Return the bytes that each id stands for."""
        return read_pieces(self)

    @property
    def byte_tokens(self) -> list[int]:
        """Return SentencePiece's ids for single bytes, such as <0x41>, which spell what no other piece does."""
        if self.spec.tiktoken_pattern:
            return []
        model = json.loads(self.file("tokenizer.json").read_bytes())["model"]
        if not model.get("byte_fallback"):
            return []
        vocab = model["vocab"]  # Unigram's is a list of pieces with their scores
        listed = vocab.items() if isinstance(vocab, dict) else ((text, token) for token, (text, _) in enumerate(vocab))
        return [token for text, token in listed if BYTE_PIECE.fullmatch(text)]

    @cached_property
    def markup(self) -> dict[int, str]:
        """Return the text of each special token by its id, and that of other added tokens, such as Qwen's <think>."""
        added = {control.id: text for text, control in self.controls.items()}
        if not self.spec.tiktoken_pattern:
            listed = json.loads(self.file("tokenizer.json").read_bytes())["added_tokens"]
            added |= {token["id"]: token["content"] for token in listed if token["content"].strip(" \t\n\u2581")}
        return added

    def vocab_size_for(self, tokens: np.ndarray) -> int:
        """Return how many ids a teacher of these tokens chooses from.

        Tokens that were added for a student count only if the data holds one. So adding a student changes no result
        of a teacher on other data, such as plain text.
        """
        before = self.vocab_size - len(self.manifest.turn_tokens or ())
        return before if before == self.vocab_size or tokens.max(initial=0) < before else self.vocab_size

    def holds_control(self, text: str) -> bool:
        """Say whether a text spells any special token."""
        # Looking for a single character is many times faster than the regular expression.
        for start in self.control_starts:
            if (at := text.find(start)) >= 0 and self.control_pattern.search(text, at):
                return True
        return False

    def decode(self, ids: Iterable[int]) -> str:
        """Decode ids, special tokens included."""
        if not self.spec.pieces_are_exact:
            return self.backend.decode([int(token) for token in ids])
        return b"".join(self.pieces[token] for token in ids).decode(errors="replace")

    def token_texts(self, ids: Iterable[int]) -> list[str]:
        """Return each token's text."""
        return token_texts(self.pieces, ids)

    def decode_flat(self, ids: np.ndarray) -> tuple[memoryview, np.ndarray]:
        """Decode an array of ids. Return the bytes, and the offset at which each id's bytes start."""
        import pyarrow as pa

        offsets, blob = self.array("piece_offsets.bin", "<i8"), self.array("pieces.bin", "u1")
        table = pa.Array.from_buffers(pa.large_binary(), self.vocab_size, [None, *map(pa.py_buffer, (offsets, blob))])
        ids = np.ascontiguousarray(ids, np.uint32)
        _, starts, joined = table.take(
            pa.Array.from_buffers(pa.uint32(), len(ids), [None, pa.py_buffer(ids)])
        ).buffers()
        starts = np.frombuffer(starts, np.int64, len(ids) + 1)
        return memoryview(joined).cast("B")[: starts[-1]], starts

    def encode_flat(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Encode texts into one array of ids, with len(texts) + 1 offsets. Special tokens are parsed, never added."""
        if self._fast and texts:
            try:
                ids, offsets = self._fast.encode_batch_flat(texts)
            except ValueError:
                pass  # it refuses some bytes that the vocabulary lacks
            else:
                if self._cross_checks:
                    self._cross_check(self._fast, texts)
                return np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8")
        lists = self.backend.encode_batch(texts)
        return np.fromiter(chain.from_iterable(lists), "<u4"), np.cumsum([0, *map(len, lists)])

    def _cross_check(self, fast: fastokens.Tokenizer, texts: Sequence[str]) -> None:
        unusual = next((text for text in texts if not text.isascii()), texts[len(texts) // 2])
        sample = [text[:_CROSS_CHECKED_CHARS] for text in (texts[0], unusual, texts[-1])]
        expected = list(chain.from_iterable(self.backend.encode_batch(sample)))
        if np.frombuffer(fast.encode_batch_flat(sample)[0], "<u4").tolist() != expected:
            raise FastTokenizerDiffers

    def has_same_ids(self, other: "Tokenizer") -> bool:
        """Say whether every id that both tokenizers know has the same bytes in both."""
        return all(ours == theirs for ours, theirs in zip(self.pieces, other.pieces, strict=False))

    def require_same_ids(self, other: "Tokenizer", key: str, remedy: str = "") -> None:
        """Refuse a model whose tokenizer gives another meaning to any id that both know."""
        for token, (ours, theirs) in enumerate(zip(self.pieces, other.pieces, strict=False)):
            if ours != theirs:
                raise KilnError(
                    f"{key}: its tokenizer is not the data's. Id {token} is {ours.decode(errors='replace')!r} in "
                    f"the data and {theirs.decode(errors='replace')!r} to the model. Set tokenizer to the model's"
                    f"{remedy}."
                )


def read_pieces(artifact: Artifact[Any]) -> list[bytes]:
    """Return the bytes that each id stands for, from an artifact that has the `PIECE_FILES`."""
    blob, offsets = artifact.file(PIECE_FILES[0]).read_bytes(), artifact.array(PIECE_FILES[1], "<i8")
    return [blob[start:end] for start, end in pairwise(offsets.tolist())]


def token_texts(pieces: Sequence[bytes], ids: Iterable[int]) -> list[str]:
    """Return each token's text. A character that spans several tokens goes with the last of them."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    return [decoder.decode(pieces[token]) for token in ids]
