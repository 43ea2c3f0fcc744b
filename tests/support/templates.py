"""Many chat templates, and one byte-level tokenizer that has the special tokens of them all."""

import importlib.util
import os
import re
from functools import cache
from pathlib import Path

from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

from support.kiln import REPO, Kiln
from tokenkiln.chat.config import TemplateConfig
from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.core.json_values import serialize
from tokenkiln.data.formats.base import FormattingConfig
from tokenkiln.preparation.config import FormatConfig, FormatPlan
from tokenkiln.preparation.formatter import Formatter

_TRL = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
_NOT_FOR_TEXT = re.compile("_training|idefics|llava|smolvlm")
_SPECIAL = re.compile(
    r"<[|\uff5c][^\s<>{}'\"]{1,40}>|<[a-z_]+\|>|<(?:start|end)_of_turn>|</?s>"
    r"|\[/?(?:INST|TOOL_CALLS|TOOL_RESULTS|AVAILABLE_TOOLS|ARGS|CALL_ID|THINK)\]"
)
EOS = "</s>"


@cache
def sources():
    """By name: this project's templates, those that TRL ships and any stock ones in the test data."""
    files = [REPO / "conf/template/chatml.jinja", *sorted((REPO / "tests/fixtures/templates").glob("*.jinja"))]
    files += [file for file in sorted(_TRL.glob("*.jinja")) if not _NOT_FOR_TEXT.search(file.name)]
    if public := os.environ.get("TOKENKILN_TEST_DATA"):
        files += sorted(Path(public, "templates_stock").glob("*.jinja"))
    return {file.stem: file.read_text() for file in files}


def byte_tokenizer(*templates):
    """A tokenizer with a token for each byte, for each special token of these templates, and for the usual tags."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Backend(models.BPE({character: i for i, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted({EOS, "<s>", *_SPECIAL.findall(" ".join(templates))}))
    backend.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    return backend


def shared_tokenizer(root):
    kiln = Kiln.create(root)
    byte_tokenizer(*sources().values()).save(str(root / "tokenizer.json"))
    kiln.run({"tokenizer": {"path": "tokenizer.json", "eos_token": EOS}}, "tokenizer")
    return Tokenizer(kiln.data / "tokenizer")


def formatter(tokenizer, name, args=None, max_tokens=None, **options):
    template = TemplateConfig(jinja=sources().get(name, name), args={"bos_token": "<s>", **(args or {})})
    formatting = FormattingConfig(format="messages", **options)
    return Formatter(FormatPlan("s", formatting, template, FormatConfig(max_tokens=max_tokens)), tokenizer)


def format_row(made, messages, **columns):
    return made([serialize({"messages": messages, **columns})], 1)


def tool(name, **types):
    properties = {key: {"type": kind, "description": "A value."} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": []}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}
