"""Writes a tokenizer in the form that transformers loads."""

import shutil
from pathlib import Path

from tokenkiln.tokenization.tokenizer import Tokenizer
from tokenkiln.util.files import to_json


def save_for_transformers(tokenizer: Tokenizer, folder: Path, chat_template: str | None) -> None:
    """Does nothing for the tiktoken encodings that have no tokenizer.json."""
    if "tokenizer.json" in tokenizer.manifest.files:
        shutil.copyfile(tokenizer.file("tokenizer.json"), folder / "tokenizer.json")
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **tokenizer.named_tokens,
            "chat_template": chat_template,
        }
        (folder / "tokenizer_config.json").write_bytes(to_json(config))
