"""Writes a tokenizer in the form that transformers loads."""

import shutil
from pathlib import Path

from tokenkiln.config.schema import Template
from tokenkiln.tokenization.tokenizer import Tokenizer
from tokenkiln.util.files import to_json


def _standalone_templates(template: Template, tokenizer: Tokenizer) -> dict[str, str]:
    """Those that a student was trained on, in a form that needs none of our settings."""
    names = [name for name in template.args if name.isidentifier()]
    start = "".join(f"{{% set {name} = {name} if {name} is defined else {template.args[name]!r} %}}" for name in names)
    if template.add_bos and tokenizer.bos_id is not None:
        start += "{{ bos_token }}"
    elif start:
        start += "{{ '' }}"  # Jinja would drop a newline that follows a block
    sources = {"default": template.jinja} if template.jinja else tokenizer.spec.chat_templates
    return {name: start + source for name, source in sources.items()}


def save_for_transformers(tokenizer: Tokenizer, folder: Path, template: Template) -> None:
    """Does nothing for the tiktoken encodings that have no tokenizer.json."""
    if "tokenizer.json" not in tokenizer.manifest.files:
        return
    shutil.copyfile(tokenizer.file("tokenizer.json"), folder / "tokenizer.json")
    templates = _standalone_templates(template, tokenizer)
    named = [{"name": name, "template": source} for name, source in templates.items()]
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **tokenizer.named_tokens,
        "chat_template": named if templates.keys() - {"default"} else templates.get("default"),
    }
    (folder / "tokenizer_config.json").write_bytes(to_json(config))
