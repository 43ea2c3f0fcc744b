"""A resolved tokenizer, as the `tokenizer` stage saves it."""

import codecs
import json
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path

import fastokens
import msgspec
import numpy as np

from tokenkiln.artifacts.folder import Artifact
from tokenkiln.artifacts.tokenizer import TokenizerManifest, TokenizerTraits
from tokenkiln.tokenization.backends import HuggingFace, Tiktoken
from tokenkiln.util.errors import KilnError

_CROSS_CHECKED_CHARS = 1000  # of each of three texts in every batch


class FastTokenizerDiffers(Exception):
    """fastokens and the reference disagree on a sample, so none of its output can be trusted."""


class Tokenizer(Artifact[TokenizerManifest]):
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
        """The bytes that each id stands for."""
        blob = self.file("pieces.bin").read_bytes()
        return [blob[start:end] for start, end in pairwise(self.array("piece_offsets.bin", "<i8").tolist())]

    def holds_control(self, text: str) -> bool:
        # Looking for a single character is many times faster than the regular expression.
        for start in self.control_starts:
            if (at := text.find(start)) >= 0 and self.control_pattern.search(text, at):
                return True
        return False

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens are shown, never skipped."""
        if not self.spec.pieces_are_exact:
            return self.backend.decode([int(token) for token in ids])
        return b"".join(self.pieces[token] for token in ids).decode(errors="replace")

    def token_texts(self, ids: Iterable[int]) -> list[str]:
        """Each token's text. A character that is spread over several tokens stands with the last of them."""
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        return [decoder.decode(self.pieces[token]) for token in ids]

    def decode_flat(self, ids: np.ndarray) -> tuple[memoryview, np.ndarray]:
        """The bytes of all ids, and where each id's bytes start, with no Python object for a token."""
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
        """All ids in one array, and len(texts) + 1 offsets. Special tokens are parsed, and none is added."""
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

    def require_same_ids(self, other: "Tokenizer", key: str) -> None:
        """Refuse a model whose tokenizer gives another meaning to any id that both know."""
        for token, (ours, theirs) in enumerate(zip(self.pieces, other.pieces, strict=False)):
            if ours != theirs:
                raise KilnError(
                    f"{key}: its tokenizer is not the data's. Id {token} is {ours.decode(errors='replace')!r} in "
                    f"the data and {theirs.decode(errors='replace')!r} to the model. Set tokenizer to the model's."
                )
