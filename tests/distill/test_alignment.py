"""Which targets are linked to which of a teacher's tokens, for pairs of real chat templates."""

import re

import numpy as np
import pytest
from support import templates
from support.kiln import chat
from support.templates import call, tool

from tokenkiln.chat.codec import ChatCodec
from tokenkiln.chat.config import TemplateConfig
from tokenkiln.core.artifact import write_artifact
from tokenkiln.core.context import RunContext
from tokenkiln.core.json_values import serialize
from tokenkiln.data.formats.base import FormattingConfig
from tokenkiln.distill.rendering import ViewRenderer
from tokenkiln.distill.view import Kind, has_row
from tokenkiln.distill.vocabularies import Spelling, VocabularyPair
from tokenkiln.preparation.config import FormatConfig, FormatPlan
from tokenkiln.preparation.formatter import Formatter
from tokenkiln.preparation.records import Example, RawManifest

REASONING = [*chat("Add."), {"role": "assistant", "content": "D", "reasoning_content": "Two and two."}]
CALLING = [
    *chat("Is it wet?"),
    {"role": "assistant", "content": "", "tool_calls": [call("rain", town="Cork")]},
    {"role": "tool", "content": "9 mm"},
    {"role": "assistant", "content": "Yes"},
]


class Stored(list):
    """Examples as `format` would have stored them."""

    def __init__(self, candidates):
        super().__init__(Example(each.tokens, each.mask, each.row) for each in candidates)
        self.rows = self.groups = self.hashes = np.ones(len(self), int)


def linked(tokenizer, tmp_path, ours, theirs, messages, by_bytes=False, **columns):
    """The student's targets that have a row, those that have none by their reason, and the teacher's sequences."""
    ours, theirs = (
        TemplateConfig(jinja=templates.sources()[name], args={"bos_token": "<s>"}) for name in (ours, theirs)
    )
    plan, line = (
        FormatPlan("s", FormattingConfig(format="messages"), ours, FormatConfig()),
        serialize({"messages": messages, **columns}),
    )
    ctx = RunContext(tmp_path)
    with write_artifact(ctx, "raw", "s") as draft:
        (draft.path / "rows.jsonl").write_bytes(line)
        draft.manifest = RawManifest(rows=1, rows_by_file={})
    examples = Stored(Formatter(plan, tokenizer).candidates([line], 1))
    pair = VocabularyPair(*(Spelling(tokenizer, ChatCodec(tokenizer, template)) for template in (ours, theirs)))
    pair.shares_ids = not by_bytes
    taught, others, read = [], {}, []
    for part in ViewRenderer(pair, plan, theirs).render(examples, len(examples), ctx):
        read += [tokenizer.decode(sequence.tokens) for sequence in part.sequences]
        for example, links in zip(examples, part.links, strict=True):
            for label, link, is_taught in zip(example.tokens[example.mask == 1], links, has_row(links), strict=True):
                if not is_taught:
                    others[Kind(link["kind"])] = others.get(Kind(link["kind"]), "") + tokenizer.decode([label])
                    continue
                sequence = part.sequences[link["sequence"]]
                real = sequence.tokens[sequence.mask == 1][link["row"]]
                assert real == label or link["kind"] == Kind.END or by_bytes
                taught.append("∎" if link["kind"] == Kind.END else tokenizer.decode([real]))
    return "".join(taught), others, read


@pytest.mark.parametrize("by_bytes", [False, True])
@pytest.mark.parametrize("name", sorted(set(templates.sources()) - {"chatml"}))
def test_every_template_teaches_and_learns_the_text_of_a_plain_chat(any_tokenizer, tmp_path, name, by_bytes):
    messages = chat("Hi", "D", "And?", "final\n\n  e", system="Be brief.")
    for ours, theirs in ((name, "chatml"), ("chatml", name)):
        taught, others, _ = linked(any_tokenizer, tmp_path, ours, theirs, messages, by_bytes)
        if not (taught or others):  # the student's template refuses this chat
            continue
        if Kind.UNWRITABLE in others:  # it needs tools
            assert "tool_use" in theirs or "firefunction" in theirs
            continue
        assert re.fullmatch("D(∎|<.im_end.>)?final\n\n  e(∎|<.im_end.>)?", taught), (ours, others)
        assert others.keys() <= {Kind.MARKUP}


@pytest.mark.parametrize("by_bytes", [False, True])
class TestPartsOfAMessage:
    def test_think_tags_that_only_the_student_writes_get_no_row(self, any_tokenizer, tmp_path, by_bytes):
        taught, others, read = linked(any_tokenizer, tmp_path, "qwen3", "chatml", chat("Hi", "Yo"), by_bytes)
        assert (taught, others) == ("Yo∎", {Kind.MARKUP: "<think>\n\n</think>\n\n"})
        assert read == ["<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nYo<|im_end|>\n"]

    def test_a_teacher_that_reasons_closes_its_thought_before_the_answer(self, any_tokenizer, tmp_path, by_bytes):
        taught, _, read = linked(any_tokenizer, tmp_path, "llama3", "qwen3", REASONING, by_bytes)
        assert taught == "D∎"
        assert read[0].endswith("assistant\n<think>\n\n</think>\n\nD<|im_end|>\n")

    def test_reasoning_has_rows_in_any_notation_that_the_teacher_has(self, any_tokenizer, tmp_path, by_bytes):
        assert linked(any_tokenizer, tmp_path, "qwen3", "gptoss", REASONING, by_bytes)[0] == "Two and two.D∎"
        taught, others, _ = linked(any_tokenizer, tmp_path, "qwen3", "llama3", REASONING, by_bytes)
        assert (taught, others[Kind.REASONING]) == ("D∎", "Two and two.")

    def test_a_call_has_rows_only_in_the_same_notation(self, any_tokenizer, tmp_path, by_bytes):
        tools = {"tools": [tool("rain", town="string")]}
        taught, others, _ = linked(any_tokenizer, tmp_path, "qwen2_5", "qwen3", CALLING, by_bytes, **tools)
        assert (taught, others) == (
            '<tool_call>\n{"name": "rain", "arguments": {"town": "Cork"}}\n</tool_call>∎Yes∎',
            {},
        )
        taught, others, _ = linked(any_tokenizer, tmp_path, "qwen2_5", "gptoss", CALLING, by_bytes, **tools)
        assert (taught, others[Kind.CALL][:11], others[Kind.CALL][-10:]) == ("Yes∎", "<tool_call>", "<|im_end|>")

    def test_a_teacher_that_would_not_see_the_tools_gives_no_rows(self, any_tokenizer, tmp_path, by_bytes):
        tools = {"tools": [tool("rain", town="string")]}
        taught, others, read = linked(
            any_tokenizer, tmp_path, "qwen2_5", "llama3", chat("Wet?", "No"), by_bytes, **tools
        )
        assert (taught, list(others), read) == ("", [Kind.UNWRITABLE], [])
