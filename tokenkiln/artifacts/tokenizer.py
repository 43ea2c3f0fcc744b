"""tokenizer/: what is stored about a tokenizer. `tokenization.tokenizer.Tokenizer` reads it."""

from typing import NamedTuple

import msgspec

from tokenkiln.artifacts.manifest import Manifest


class TokenizerManifest(Manifest, kw_only=True):
    fingerprint: str  # of all that decides ids; the chat template does not
    vocab_size: int


class Control(NamedTuple):
    """A special token, and whether it swallows the whitespace on either side."""

    id: int
    lstrip: bool
    rstrip: bool


class TokenizerTraits(msgspec.Struct, kw_only=True):
    """spec.json"""

    tiktoken_pattern: str | None
    named_tokens: dict[str, str]  # such as eos_token → </s>
    controls: dict[str, Control]
    bos_id: int | None  # None unless the tokenizer starts every text with it
    type_id: int | None  # None unless the tokenizer gives token_type_ids
    pieces_are_exact: bool  # joining the ids' bytes gives the text back, as it does not for WordPiece
    prefix_after_control: bool  # text after a special token is encoded as the start of a text is
    eos_id: int
    pad_id: int
    chat_templates: dict[str, str]
