"""Loads a tokenizer and its chat templates from a folder, in the forms in which models are published."""

import importlib.util
import json
from pathlib import Path
from typing import Any

from tokenkiln.util.errors import KilnError

_SAMPLE = "Hello, world! It costs 12.50 euros in Zürich.\nIs that right?"


def load_tokenizer(key: str, folder: Path, trust_remote_code: bool) -> Any:
    """transformers' wrapper of a `tokenizers` object."""
    from transformers import AutoTokenizer

    # With mistral-common installed, transformers would prefer it, and it has no `tokenizers` object and no template.
    options: dict[str, Any] = {"trust_remote_code": trust_remote_code, "mistral_format": False}
    sentencepiece = None
    if not any((folder / name).exists() for name in ("tokenizer.json", "vocab.json", "vocab.txt")):
        if (folder / "tekken.json").exists():
            _require(key, "tekken.json", {"mistral_common": "mistral-common"})
            options |= {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}  # which that file leaves unsaid
        elif sentencepiece := next(filter(_is_sentencepiece, sorted(folder.glob("*.model"))), None):
            _require(key, sentencepiece.name, {"sentencepiece": "sentencepiece", "google.protobuf": "protobuf"})
        elif not trust_remote_code and not [*folder.glob("*.model"), *folder.glob("*.tiktoken"), *folder.glob("*.py")]:
            raise KilnError(
                f"{key}: it has no tokenizer.json, and no vocabulary that one can be made from. "
                "Name a copy of the model in transformers' format."
            )
    try:
        wrapper = AutoTokenizer.from_pretrained(folder, **options)
    except Exception as error:  # `tokenizers` raises nothing more specific
        raise KilnError(f"{key}: no fast tokenizer could be loaded from it: {error}") from None
    if not hasattr(wrapper, "backend_tokenizer"):
        raise KilnError(
            f"{key}: its tokenizer, {type(wrapper).__name__}, has no form for the `tokenizers` library. "
            "Name a copy that has a tokenizer.json."
        )
    if sentencepiece:
        _require_same_ids(key, wrapper, sentencepiece)
    return wrapper


def _is_sentencepiece(file: Path) -> bool:
    """tiktoken's ranks, which are text, are published under the same ending."""
    with file.open("rb") as content:
        return content.read(1) == b"\n"  # protobuf's tag for the first piece


def _require(key: str, file: str, packages: dict[str, str]) -> None:
    for module in packages:
        if not (importlib.util.find_spec(module.partition(".")[0]) and importlib.util.find_spec(module)):
            raise KilnError(
                f"{key}: it has {file} but no tokenizer.json. To convert it, run "
                f"`pip install {' '.join(packages.values())}`."
            )


def _require_same_ids(key: str, wrapper: Any, model_file: Path) -> None:
    """Without the name of the tokenizer's class, the conversion can lose the space that starts a text."""
    from sentencepiece import SentencePieceProcessor

    expected = SentencePieceProcessor(str(model_file)).encode(_SAMPLE, out_type=str)
    found = wrapper.tokenize(_SAMPLE)
    if found[:1] != expected[:1] and not (model_file.parent / "tokenizer_config.json").exists():
        raise KilnError(
            f"{key}: converted, its {model_file.name} starts a text with {found[0]!r} in place of {expected[0]!r}. "
            'Add the model\'s tokenizer_config.json, or one such as {"tokenizer_class": "LlamaTokenizer"}.'
        )


def chat_templates(key: str, wrapper: Any) -> dict[str, str]:
    """By name. Multimodal checkpoints may keep theirs in chat_template.json, which only their processor reads."""
    own = wrapper.chat_template or {}
    templates = {"default": own} if isinstance(own, str) else dict(own)
    file = Path(wrapper.name_or_path) / "chat_template.json"
    if "default" not in templates and file.exists():
        try:
            listed = json.loads(file.read_bytes())["chat_template"]
            named = {"default": listed} if isinstance(listed, str) else {t["name"]: t["template"] for t in listed}
        except (ValueError, KeyError, TypeError):
            raise KilnError(f'{key}: its chat_template.json is not of the form {{"chat_template": "..."}}.') from None
        templates = named | templates
    return templates
