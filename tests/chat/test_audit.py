"""The audit against planted faults, and the finder on drawn conversations and templates whose right mask is known."""

import re
from itertools import groupby

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.kiln import REPO, SMOL, Kiln, chat, runs, tree

from tokenkiln import KilnError
from tokenkiln.chat.config import TemplateConfig
from tokenkiln.chat.tokenizer import Tokenizer
from tokenkiln.chat.turns import TurnFinder
from tokenkiln.cli.verify import verify_workspace
from tokenkiln.core.artifact import draft_artifact
from tokenkiln.core.json_values import serialize
from tokenkiln.data.formats.base import FormattingConfig
from tokenkiln.preparation.config import FormatConfig, FormatPlan
from tokenkiln.preparation.formatter import Formatter

CHATML = (REPO / "conf/template/chatml.jinja").read_text()
CALL = {"function": {"name": "rain", "arguments": {"town": "Cork"}}}
CONVERSATION = [
    *chat("Is it wet?", system="Be brief."),
    {"role": "assistant", "content": "Looking.", "reasoning_content": "Ask first.", "tool_calls": [CALL]},
    {"role": "tool", "content": "Nine mm"},
    {"role": "assistant", "content": "Yes"},
    *chat("Yes or no?", "Yes"),
]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    kiln = Kiln.create(tmp_path_factory.mktemp("audit"))
    kiln.run({"tokenizer": SMOL}, "tokenizer")
    return Tokenizer(kiln.data / "tokenizer")


def formatter(tokenizer, jinja, **options):
    formatting = FormattingConfig(format="messages", **options)
    return Formatter(FormatPlan("s", formatting, TemplateConfig(jinja=jinja), FormatConfig()), tokenizer)


@pytest.mark.parametrize(
    ("pattern", "bit", "fault"),
    [
        ("(Looking)", 0, r"message 3 \(assistant\) is not wholly trained"),
        ("(first)", 0, "message 3 .* not wholly trained"),
        ("(rain)", 0, "message 3 .* not wholly trained"),
        ("(Cork)", 0, "message 3 .* not wholly trained"),
        (r"no\?.*(Yes<\|im_end\|>)", 0, "message 7 .* not wholly trained"),
        ("(brief)", 1, r"message 1 \(system\) is trained"),
        (r"(Is it wet\?)", 1, r"message 2 \(user\) is trained"),
        ("(Nine mm)", 1, r"message 4 \(tool\) is trained"),
        (r"wet\?.*?(<\|im_start\|>assistant\n)", 1, "a role header is trained"),
        (r"mm.*?assistant(\n)", 1, "a role header is trained"),
        ("(system)", 1, "text outside the assistant's turns is trained"),
        (r"Yes(<\|im_end\|>)", 0, r"the <\|im_end\|> that ends a turn is not trained"),
        (r"</tool_call>(<\|im_end\|>)", 0, "that ends a turn is not trained"),
        (r"Yes<\|im_end\|>(\n)", 1, r"text after <\|im_end\|> is trained"),
        (r"Yes<\|im_end\|>(\n<\|im_start\|>user)", 1, r"text after <\|im_end\|> is trained"),
    ],
)
def test_each_kind_of_wrong_mask_is_caught(tokenizer, pattern, bit, fault):
    made = formatter(tokenizer, CHATML)
    (example,) = made.candidates([serialize({"messages": CONVERSATION})], 1)

    def faults(mask):
        twice = [np.tile(example.tokens, 2), np.append(example.mask, mask), np.array([len(mask)] * 2)]
        return dict(made.audit.faults([example.claim] * 2, *twice))

    assert faults(example.mask) == {}
    texts, wrong = tokenizer.token_texts(example.tokens), example.mask.copy()
    ends = np.cumsum([len(text) for text in texts])
    start, end = re.search(pattern, "".join(texts), re.DOTALL).span(1)
    wrong[np.searchsorted(ends, start, "right") : np.searchsorted(ends, end) + 1] = bit
    assert list(faults(wrong)) == [1]
    assert re.search(fault, faults(wrong)[1])


@pytest.mark.parametrize(
    ("earlier", "later", "fault"),
    [
        (1, 0, "a role header is trained"),
        (10, 0, "a role header is trained"),
        (0, -10, "the <|im_end|> that ends a turn is not trained"),
        (0, 1, "text after <|im_end|> is trained"),
    ],
)
def test_a_fault_of_the_finder_is_caught_in_every_row_of_that_shape(tokenizer, monkeypatch, earlier, later, fault):
    lines = [serialize({"messages": chat(f"Name metal {i}.", "I say tin", "More?", "I say lead")}) for i in range(3)]
    assert len(formatter(tokenizer, CHATML)(lines, 1).block.rows) == 3
    spans = TurnFinder.spans

    def shifted(self):
        found = spans(self)
        return found | {1: [(start - earlier, end + later) for start, end in found[1]]}

    monkeypatch.setattr(TurnFinder, "spans", shifted)
    dropped = formatter(tokenizer, CHATML)(lines, 1).dropped
    assert [(drop.reason, drop.detail) for drop in dropped] == [("its mask fails the audit", fault)] * 3


def test_a_row_that_fails_is_dropped_with_its_reason_and_verify_finds_a_stored_one(kiln, monkeypatch, capsys):
    source = kiln.source([{"messages": chat("Name a metal.", "Tin")}, {"messages": CONVERSATION}], "messages")
    params = {"tokenizer": SMOL, "template": "chatml", "format": {"max_unmaskable": 0.5}}
    with monkeypatch.context() as patch:
        start = TurnFinder._start
        patch.setattr(TurnFinder, "_start", lambda self, i, *rest: start(self, i, *rest) - (10 if i == 4 else 0))
        (drop,) = kiln.format(source, **params).drops()
        assert (drop.row, drop.reason, drop.detail) == (2, "its mask fails the audit", "a role header is trained")
        with pytest.raises(KilnError, match="1 of 2 rows cannot be masked"):
            kiln.format(source, **params | {"format": {}})

    examples = kiln.format(source, **params)
    assert verify_workspace(kiln.root, 0)
    files, mask = tree(examples.path), examples.mask.copy()
    mask[1:8] = 1
    with draft_artifact(examples.path, kiln.root / "draft", "formatted") as draft:
        for name in examples.manifest.files:
            (draft.path / name).write_bytes(mask.tobytes() if name == "mask.bin" else files[name])
        draft.manifest = examples.manifest
    assert not verify_workspace(kiln.root, 0)
    assert "the mask of row 1 is wrong: message 1 (user) is trained" in capsys.readouterr().out


# A template is put together from these. [[ and ]] show what should be trained, and are left out for the product.
OPENINGS = [
    "",
    "{% if messages[0].role != 'system' %}<|im_start|>system\nYou are the assistant.<|im_end|>\n{% endif %}",
]
HEADERS = [
    "<|im_start|>ROLE\n",
    "<|im_start|>ROLE NUMBER:\n",
    "<repo_name>ROLE<reponame>\n\n",
    "### ROLE (turn NUMBER)\n",
]
TEXTS = [
    "{{ m.content }}",
    "{{ m.content | trim }}",
    "{{ m.content if loop.last or m.role != 'assistant' else m.content.split('</think>')[-1] | trim }}",
]
CLOSERS = [("<|im_end|>", "\n"), ("<|endoftext|>", ""), ("<file_sep><|im_end|>", "\n\n")]


def template(opening, header, text, closer):
    def filled(role, number):
        return header.replace("ROLE", role).replace("NUMBER", number).replace("\n", "{{ '\\n' }}")

    return (
        f"{opening}{{% for m in messages %}}{filled('{{ m.role }}', '{{ loop.index }}')}"
        f"{{{{ '[[' if m.role == 'assistant' }}}}{text}"
        "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
        f"{closer[0]}{{{{ ']]' if m.role == 'assistant' }}}}{{{{ {closer[1]!r} }}}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{filled('assistant', '{{ messages | length + 1 }}')}{{% endif %}}"
    )


WORDS = st.sampled_from(
    ["Yes", "a", "user", "assistant", "12", 'He said "no".\nThen', "é 日本", "<b>x</b>", "<|im_end|>!"]
)
ANSWERS = st.one_of(
    st.builds(lambda text: [{"role": "assistant", "content": text}], WORDS),
    st.builds(lambda a, b: [{"role": "assistant", "content": f"<think>\n{a}\n</think>\n\n{b}"}], WORDS, WORDS),
    st.builds(
        lambda text, result: [
            {"role": "assistant", "content": text, "tool_calls": [{"type": "function"} | CALL]},
            {"role": "tool", "content": result},
        ],
        WORDS | st.just(""),
        WORDS,
    ),
)
OTHERS = st.builds(lambda role, text: [{"role": role, "content": text}], st.sampled_from(["user", "system"]), WORDS)


@settings(max_examples=300)
@given(
    parts=st.tuples(*map(st.sampled_from, (OPENINGS, HEADERS, TEXTS, CLOSERS))),
    before=st.lists(ANSWERS | OTHERS, max_size=11),
    last=ANSWERS,
)
def test_drawn_conversations_on_drawn_templates(tokenizer, parts, before, last):
    from transformers.utils.chat_template_utils import render_jinja_template

    messages, marked = [message for turn in (*before, last) for message in turn], template(*parts)
    (expected,), _ = render_jinja_template([messages], chat_template=marked)
    made = formatter(tokenizer, marked.replace("'[['", "''").replace("']]'", "''"), split_turns=False)(
        [serialize({"messages": messages})], 1
    )
    assert made.dropped == []
    pairs = groupby(zip(made.block.tokens, made.block.mask, strict=True), key=lambda pair: pair[1])
    texts = [(target, tokenizer.decode([token for token, _ in run])) for target, run in pairs]
    assert "".join(f"[[{text}]]" if target else text for target, text in texts) == expected


def test_split_turns_trains_all_reasoning_and_keeps_a_conversation_on_one_side(kiln, capsys):
    kiln.write(
        "conf/template/last.jinja",
        CHATML.replace("if message.reasoning_content", "if loop.last and message.reasoning_content"),
    )
    rows = [chat(f"q{i}", "a", "r", "b", "s", "c") for i in range(30)]
    for messages in rows:
        for message in messages[1::2]:
            message["reasoning"] = f"why {message['content']}"
        messages[3]["weight"] = 0
    rows, params = [{"messages": messages} for messages in rows], {"tokenizer": SMOL, "template": "last"}
    assert kiln.format(kiln.source(rows, "messages", split_turns=False), **params).manifest.notes == {
        "the template leaves out reasoning": 30
    }
    assert "remove sources.s.split_turns" in capsys.readouterr().err

    kiln.run(
        params | {"sources": {"s": kiln.source(rows, "messages", split_turns=True)}, "pack": {"val_fraction": 0.4}}
    )
    examples = kiln.ws.examples("s")
    assert (len(examples), examples.manifest.notes) == (60, {})
    assert [runs(kiln.ws.decode, examples[i].tokens, examples[i].mask) for i in (0, 1)] == [
        [f"<think>\nwhy {text}\n</think>\n\n{text}<|im_end|>"] for text in "ac"
    ]
    assert "why a" not in kiln.texts()[1]
    sides = [set(np.fromfile(kiln.data / f"packed/{split}_index.bin", "<i8")[1::4] // 2) for split in ("train", "val")]
    assert all(sides)
    assert not sides[0] & sides[1]
    assert verify_workspace(kiln.root, 0)
