"""Tokenized prompts by content, shared by all of a user's workspaces and models."""

import hashlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

from tokenkiln.config.schema import Runtime
from tokenkiln.stages.pretokenize.encoding import Tokenized
from tokenkiln.tokenization.masking import Marked
from tokenkiln.util.files import digest, private_folder, user_cache, write_atomic


def cache_key(code: str, fingerprint: str, prompts: list[Marked], continuations: list[list[str]]) -> str:
    """Rendered text, tokenizer content and code, and nothing else: not ids, paths, names or the answers to generate."""
    return digest([code, fingerprint, [[p.text, sorted(p.literals), p.add_bos] for p in prompts], continuations])


def cached(key: str, runtime: Runtime, private: bool, build: Callable[[], Tokenized]) -> tuple[Tokenized, str]:
    """The entry, and whether it was a "hit", "built", "rebuilt" or "off"."""
    if runtime.prompt_cache == "off":
        return build(), "off"
    moved = None if private else runtime.prompt_cache_dir  # others may be able to read that folder
    path = (private_folder(Path(moved).expanduser()) if moved else user_cache("prompts")) / f"{key}.bin"
    existed = path.exists()
    if existed and runtime.prompt_cache == "use":
        content = path.read_bytes()
        if content[:32] == _checksum(key, content[32:]):
            words = np.frombuffer(content, "<u4", offset=32)
            lengths, ids = np.split(words[2:], [words[0]])
            return Tokenized(np.split(ids, np.cumsum(lengths[:-1], dtype=np.int64)), int(words[1])), "hit"
    made = build()
    header = [len(made.sequences), made.lossy, *map(len, made.sequences)]
    content = np.concatenate([header, *made.sequences]).astype("<u4").tobytes()
    write_atomic(path, _checksum(key, content) + content, mode=0o600)
    return made, "rebuilt" if existed else "built"


def _checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()
