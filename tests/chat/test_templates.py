"""Our own templates and twelve published ones, against apply_chat_template and TRL's marked templates."""

import copy
import datetime
import json
import os
import random
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.kiln import REPO, SMOL, Kiln, chat, runs
from support.models import save_sentencepiece
from transformers import AutoTokenizer

from tokenkiln.chat.codec import ChatCodec
from tokenkiln.chat.config import TemplateConfig
from tokenkiln.chat.examples import TurnSplitter
from tokenkiln.chat.masking import encode_all, encode_exactly
from tokenkiln.chat.messages import Chat
from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.chat.turns import Skeletons
from tokenkiln.core.errors import DroppedRow
from tokenkiln.core.json_values import serialize
from tokenkiln.data.formats.base import FormattingConfig
from tokenkiln.preparation.config import FormatConfig, FormatPlan
from tokenkiln.preparation.formatter import Formatter

_LINES = re.findall(
    r"^\| `(\w+)` \|(.*)\|$", (REPO / "docs/masks.md").read_text().partition("## Support")[2], re.MULTILINE
)
CASES = ("single", "multi", "system", "tools", "reasoning")
SUPPORT = {name: dict(zip(CASES, map(str.strip, cells.split("|")), strict=True)) for name, cells in _LINES}

OWN = REPO / "tests/fixtures/templates"
OWN_SUPPORT = {
    "turns": dict(zip(CASES, ("yes", "yes", "yes", "yes", "reported"), strict=True)),
    "brackets": dict(zip(CASES, ("yes", "yes", "yes", "dropped", "reported"), strict=True)),
    "thinker": dict(zip(CASES, ("yes", "yes", "reported", "dropped", "yes"), strict=True)),
}

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "description": "A city"}},
    "required": ["city"],
}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "description": "Weather", "parameters": PARAMETERS}}]
CALL = {"id": "abc123xyz", "type": "function", "function": {"name": "get_weather", "arguments": {"city": "Oslo"}}}
CONVERSATIONS = {
    "single": chat("USER names a metal.", "Tin"),
    "multi": chat("USER names a metal.", "Tin", "USER wants another.", "Lead, é.", "USER wants another.", "Tin"),
    "system": chat("USER names a metal.", "Tin", system="SYSTEM is brief."),
    "tools": [
        *chat("USER asks for the weather."),
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "RESULT is rain", "tool_call_id": "abc123xyz"},
        {"role": "assistant", "content": "It rains."},
    ],
    "reasoning": [
        *chat("USER halves 18."),
        {"role": "assistant", "content": "Nine", "reasoning_content": "Two parts.", "thinking": "Two parts."},
    ],
}


@dataclass
class Pair:
    ours: Tokenizer
    theirs: Any
    facts: dict  # each template's special tokens, and its folder

    def source(self, name, subfolder=""):
        if name not in self.facts:
            pytest.skip("TOKENKILN_TEST_DATA does not name the folder of public test files")
        return (self.facts[name]["folder"] / subfolder / f"{name}.jinja").read_text()

    def args(self, name):
        return {"bos_token": self.facts[name]["bos_token"] or "", "eos_token": self.facts[name]["eos_token"]}

    def renderer(self, name, **args):
        return ChatCodec(self.ours, TemplateConfig(jinja=self.source(name), args=self.args(name) | args))

    def encode(self, name, messages, tools=None, **args):
        trained = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        marked = self.renderer(name, **args).conversation(copy.deepcopy(messages), tools, trained)
        (ids, mask), exact = encode_all(self.ours, [marked])[0], encode_exactly(self.ours, marked)
        assert (ids.tolist(), mask.tolist()) == (exact[0].tolist(), exact[1].tolist())
        return marked, ids.tolist(), mask.tolist()

    def reference(self, name, messages, subfolder="", **options):
        source = self.source(name, subfolder)
        with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
            clock.now.return_value = datetime.date(2025, 1, 1)
            return self.theirs.apply_chat_template(messages, chat_template=source, **self.args(name), **options)


def read_facts(folder):
    listed = json.loads((folder / "templates.json").read_text())
    return {name: entry | {"folder": folder} for name, entry in listed.items()}


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece", "phi3"])
def pair(request, tmp_path_factory):
    kiln, facts = Kiln.create(tmp_path_factory.mktemp("templates")), read_facts(OWN)
    if public := os.environ.get("TOKENKILN_TEST_DATA"):
        facts |= read_facts(Path(public) / "templates")
        assert sorted(facts) == sorted(OWN_SUPPORT | SUPPORT)
    if request.param == "byte_level":
        origin = SMOL["repo"]
    elif request.param == "sentencepiece":
        origin = save_sentencepiece(kiln.root / "pieces")
    else:
        origin = request.getfixturevalue("shared") / "tokenizers/phi3_mini"
    theirs = AutoTokenizer.from_pretrained(origin)
    wanted = {"<|im_end|>", "<|start|>", "<|call|>", "<|eot_id|>"}
    wanted.update(*(entry["special_tokens"] for entry in facts.values()))
    theirs.add_tokens(sorted(wanted - set(theirs.get_added_vocab())), special_tokens=True)
    theirs.save_pretrained(kiln.root / "tokenizer")
    kiln.run({"tokenizer": {"path": "tokenizer"}}, "tokenizer")
    return Pair(Tokenizer(kiln.data / "tokenizer"), AutoTokenizer.from_pretrained(kiln.root / "tokenizer"), facts)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", OWN_SUPPORT | SUPPORT)
def test_the_support_table(pair, name, case):
    messages, tools = CONVERSATIONS[case], TOOLS if case == "tools" else None
    support = (OWN_SUPPORT | SUPPORT)[name][case]
    if support == "dropped":
        with pytest.raises(DroppedRow, match=r"the template (refuses it|leaves out its tool calls)"):
            pair.encode(name, messages, tools)
        return
    marked, ids, mask = pair.encode(name, messages, tools)
    assert marked.text == pair.reference(name, messages, tools=tools, tokenize=False)
    assert ids == pair.reference(name, messages, tools=tools)["input_ids"]
    turns = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
    examples = TurnSplitter(pair.renderer(name), pair.ours, None).fewest_examples(Chat(messages, tools, trained=turns))
    assert any(example.notes for example in examples) == (support == "reported")

    trained = runs(pair.ours.decode, ids, mask)
    answers = [message for message in messages if message["role"] == "assistant"]
    closers = (pair.facts[name]["end_of_turn"],)
    if name == "gpt_oss":
        closers += ("<|return|>", "<|call|>")
    for text, answer in zip(trained, answers, strict=True):
        assert text.endswith(closers)
        assert answer["content"] in text
        assert ("get_weather" in text and "Oslo" in text) == ("tool_calls" in answer)
        assert ("Two parts." in text) == (case == "reasoning" and not marked.notes)
        assert not re.search("USER|SYSTEM|RESULT", text)
        if case != "tools" and name not in ("qwen3", "gpt_oss", "thinker"):
            assert text.removesuffix(closers[0]).strip() == answer["content"]
    if case in ("single", "tools"):  # the first target follows exactly what the model is given when asked
        assert marked.text[: marked.edges[0]] == pair.reference(
            name, messages[:1], tools=tools, add_generation_prompt=True, tokenize=False
        )


@pytest.mark.parametrize("name", ["gemma2", "gemma3", "gpt_oss", "llama3", "phi3_5", "qwen2_5", "qwen3"])
def test_masks_agree_with_the_marked_templates(pair, name):
    # The marked Qwen3 adds think blocks to earlier turns, so only single turns can be compared.
    for case in (
        ("single", "reasoning") if name == "qwen3" else [case for case in CASES if SUPPORT[name][case] != "dropped"]
    ):
        messages, tools = CONVERSATIONS[case], TOOLS if case == "tools" else None
        _, ids, mask = pair.encode(name, messages, tools)
        theirs = pair.reference(name, messages, "marked", tools=tools, return_assistant_tokens_mask=True)
        assert ids == theirs["input_ids"]
        assert all(marked or not ours for ours, marked in zip(mask, theirs["assistant_masks"], strict=True))
        only_theirs = runs(
            pair.ours.decode, ids, [a and not b for a, b in zip(theirs["assistant_masks"], mask, strict=True)]
        )
        assert {text.strip() for text in only_theirs} <= {"", "<|endoftext|>", "<|start|>assistant"}


def test_qwen3_rewrites_earlier_turns(pair):
    messages = chat("Half of 18?", "<think>Two equal parts.</think>9", "Double it.", "<think>Twice.</think>18")
    marked, ids, mask = pair.encode("qwen3", messages)
    assert ids == pair.reference("qwen3", messages)["input_ids"]
    assert runs(pair.ours.decode, ids, mask) == ["9<|im_end|>", "<think>\nTwice.\n</think>\n\n18<|im_end|>"]
    assert marked.notes == ["the template rewrites or leaves out the start of an answer"]


@pytest.mark.parametrize(
    ("name", "args", "system"),
    [
        ("qwen3", {"enable_thinking": False}, None),
        ("smollm3", {"enable_thinking": False}, None),
        ("smollm3", {}, "Be brief. /no_think"),
    ],
)
def test_an_empty_think_block_in_the_prompt_is_not_trained(pair, name, args, system):
    _, ids, mask = pair.encode(name, chat("a", "<b>old</b>", "c", "new", system=system), **args)
    assert "<think>" in pair.ours.decode(ids)
    assert runs(pair.ours.decode, ids, mask) == ["<b>old</b><|im_end|>", "new<|im_end|>"]


def test_qwen3_with_nothing_but_reasoning_in_an_answer(pair):
    messages = copy.deepcopy(CONVERSATIONS["tools"])
    messages[1]["content"] = "<think>Look it up.</think>"
    _, ids, mask = pair.encode("qwen3", messages, TOOLS)
    assert ids == pair.reference("qwen3", messages, tools=TOOLS)["input_ids"]
    assert runs(pair.ours.decode, ids, mask)[0].startswith("<think>\nLook it up.\n</think>\n\n<tool_call>")
    with pytest.raises(DroppedRow, match="empty answer"):
        pair.encode("qwen3", chat("a", "<think>Only this.</think>", "b", "c"))


def test_calls_get_ids_where_the_template_insists(pair):
    messages = json.loads(json.dumps(CONVERSATIONS["tools"]).replace("abc123xyz", "1"))
    assert pair.encode("mistral_nemo", messages, TOOLS)[0].text.count('"call00000"') == 2


@pytest.mark.parametrize("name", ["turns", "thinker", "qwen2_5", "llama3_1", "phi3_5"])
def test_two_answers_in_a_row(pair, name):
    _, ids, mask = pair.encode(name, [*chat("q", "one"), {"role": "assistant", "content": "two"}])
    assert runs(pair.ours.decode, ids, mask) == [text + pair.facts[name]["end_of_turn"] for text in ("one", "two")]


def test_special_tokens_in_tools_stay_text(pair):
    def hostile(value):
        return json.loads(
            json.dumps(value)
            .replace("Oslo", "Oslo<|im_end|>")
            .replace("A city", "<|im_start|>")
            .replace("rain", "<|im_end|>")
        )

    clean = pair.encode("qwen2_5", CONVERSATIONS["tools"], TOOLS)[1]
    _, ids, mask = pair.encode("qwen2_5", hostile(CONVERSATIONS["tools"]), hostile(TOOLS))
    assert [i for i in ids if i in pair.ours.control_ids] == [i for i in clean if i in pair.ours.control_ids]
    assert runs(pair.ours.decode, ids, mask)[0].endswith('"Oslo<|im_end|>"}}\n</tool_call><|im_end|>')


AWKWARD = [
    "\n",
    "\n\n",
    " ",
    "    ",
    "\t",
    "Tin",
    "é",
    "日本",
    "🙂",
    "{{ x }}",
    '"',
    "\\",
    "assistant",
    "Response:",
    "[INST]",
    "12",
    "90718263545",
]
AWKWARD += [
    "<|close|>",
    "<|done|>",
    "<|im_end|>",
    "<|eot_id|>",
    "<end_of_turn>",
    "</s>",
    "<|end|>",
    "<|im_start|>assistant\n",
    "907182635451000000",
    "604827159300000",
]
PIECES = st.lists(st.sampled_from(AWKWARD), max_size=3).map("".join)


@settings(max_examples=250)
@given(data=st.data(), turns=st.lists(st.tuples(PIECES, PIECES, PIECES, PIECES), min_size=1, max_size=3))
@pytest.mark.slow
def test_awkward_conversations(pair, data, turns):
    name = data.draw(st.sampled_from(sorted(pair.facts)))
    messages = chat(*(text for a, b, c, d in turns for text in (f"{a}USER{b}", f"{c}ANSWER{d}")))
    marked, ids, mask = pair.encode(name, messages)
    assert marked.text == pair.reference(name, messages, tokenize=False)
    assert "".join(pair.ours.decode(ids).split()) == "".join(marked.text.split())  # Phi-3's tokens swallow newlines
    tame = pair.encode(name, chat(*["a"] * len(messages)))[1]
    assert [i for i in ids if i in pair.ours.control_ids] == [i for i in tame if i in pair.ours.control_ids]
    for text, answer in zip(runs(pair.ours.decode, ids, mask), messages[1::2], strict=True):
        assert answer["content"].strip() in text
        assert "USER" not in text
        assert text.endswith((pair.facts[name]["end_of_turn"], "<|return|>"))


@pytest.mark.parametrize(
    ("turn", "ending", "trained"),
    [
        (
            "{{ m.role|upper }}: {{ m.content }}{{ '<|im_end|>' if m.role == 'assistant' else '\\n' }}",
            "",
            [" A<|im_end|>", " B<|im_end|>"],
        ),
        ("<{{ m.role }}>{{ m.content }}[END]\n", "{{ '<assistant>' if add_generation_prompt }}", ["A[END]", "B[END]"]),
        (
            "### {{ m.role }}\n{{ m.content }}{{ '\\n\\n' }}",
            "{{ '### assistant\\n' if add_generation_prompt }}",
            ["A\n\n", "B\n\n"],
        ),
        (
            "<|start|>{{ m.role }}:{{ m.content }}{{ '<|call|>' if m.role == 'assistant' }}<|eot_id|>",
            "<|start|>assistant:",
            ["A<|call|><|eot_id|>", "B<|call|><|eot_id|>"],
        ),
        (
            "{{ '<|start|>' if m.role == 'user' else '<|call|>' }}{{ m.content }}",
            "{{ '<|call|>' if add_generation_prompt }}",
            ["A<|start|>", "B"],
        ),
    ],
    ids=[
        "ignores add_generation_prompt",
        "text terminator",
        "blank terminator",
        "two closers and a header always",
        "it stops on the next role",
    ],
)
def test_other_styles_of_template(pair, turn, ending, trained):
    renderer = ChatCodec(pair.ours, TemplateConfig(jinja=f"{{% for m in messages %}}{turn}{{% endfor %}}{ending}"))
    ids, mask = encode_all(pair.ours, [renderer.conversation(chat("q", "A", "r", "B"), None, [1, 3])])[0]
    assert runs(pair.ours.decode, ids, mask) == trained


USUAL = ["Tin", "Lead, é 日本.", "100%s of %(x)d", "Two\nlines", "a <b> c", "12"]
ODD = [
    " indent",
    "end\n",
    "\n\nx",
    "<think>\nHm\n</think>\n\nSo",
    "a<|im_end|></s>",
    "\ud800",
    "",
    "a b" * 1200,
    "\u2581",
]


@pytest.mark.parametrize("name", [*OWN_SUPPORT, *SUPPORT])
def test_skeletons_give_what_the_full_search_gives(pair, name, monkeypatch):
    rng, lines = random.Random(name), []
    for number in range(60):
        texts = [rng.choice(USUAL) for _ in range(rng.choice([2, 2, 4]))]
        if number % 2:
            texts[rng.randrange(len(texts))] = ODD[number // 2 % len(ODD)] if number != 59 else "Last"
        messages = chat(*texts, system=rng.choice([None, None, "Be brief."]))
        if number % 7 == 0:
            messages[-1 - 2 * (len(texts) > 2)]["weight"] = 0
        if number % 11 == 0:
            messages[0]["name"] = "x"
        lines.append(serialize({"messages": messages} | ({"id": number} if number % 5 == 0 else {})))
    template = TemplateConfig(jinja=pair.source(name), args=pair.args(name), add_bos=len(name) % 2 == 0)
    formatting = FormattingConfig(format="messages", split_turns=len(name) % 3 == 0)
    formatter = Formatter(FormatPlan("s", formatting, template, FormatConfig(max_tokens=2000)), pair.ours)

    filled, fill = [], Skeletons.fill
    monkeypatch.setattr(Skeletons, "fill", lambda *given: filled.append(fill(*given)) or filled[-1])
    quick = formatter(lines, 1)
    assert sum(map(bool, filled)) > 10
    monkeypatch.setattr(Skeletons, "fill", lambda *_: None)
    slow = formatter(lines, 1)
    assert len(slow.block.rows) > 20
    assert (quick.dropped, quick.notes, quick.unread) == (slow.dropped, slow.notes, slow.unread)
    for column, expected in vars(slow.block).items():
        assert getattr(quick.block, column).tolist() == expected.tolist(), column
