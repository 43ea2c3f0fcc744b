"""Masks, through the format stage."""

import hashlib
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
from ruamel.yaml import YAML
from support.kiln import CHARS, REPO, SMOL, chat, pairs, tree
from transformers import AutoTokenizer

from tokenkiln import KilnError
from tokenkiln.chat.tokenizer import HuggingFace
from tokenkiln.preparation.records import Block, example_writer, token_dtype

CHAT = {"tokenizer": SMOL, "template": "chat"}
END, EOT = "<|im_end|>", "<|endoftext|>"
CALLS = """{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.reasoning_content or '' }}{{ m.content }}
{%- for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}<|im_end|>
{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"""


@pytest.fixture(scope="module")
def smol():
    return AutoTokenizer.from_pretrained(SMOL["repo"])


def chats(kiln, *conversations, params=CHAT, **options):
    return kiln.format(
        kiln.source([{"messages": messages} for messages in conversations], "messages", **options), **params
    )


def with_calls(kiln):
    kiln.write("conf/template/mine.jinja", CALLS)
    return CHAT | {"template": "mine"}


def call(arguments):
    asked = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    return [*chat("q"), asked, {"role": "tool", "content": "result"}, {"role": "assistant", "content": "done"}]


def test_targets_are_the_answer_and_its_terminator_though_that_is_the_pad_token(kiln, smol):
    example = chats(kiln, chat("Name a metal.", "Tin"))[0]
    assert smol.pad_token == END
    assert example.tokens.tolist() == smol.apply_chat_template(chat("Name a metal.", "Tin"))["input_ids"]
    assert kiln.targets() == [["Tin" + END]]


@pytest.mark.parametrize("answer", ["    x = 1", "\n\nHi"])
@pytest.mark.parametrize("kind", ["byte_level", "sentencepiece"])
def test_an_answer_that_would_merge_with_its_header(kiln, request, kind, answer):
    origin = SMOL if kind == "byte_level" else {"path": str(request.getfixturevalue("shared") / "tokenizers/phi3_mini")}
    theirs = AutoTokenizer.from_pretrained(origin.get("repo") or origin["path"])
    example = chats(kiln, chat("q", answer), params=CHAT | {"tokenizer": origin})[0]
    assert kiln.targets() == [[answer + (END if kind == "byte_level" else "<|end|>")]]
    assert (
        example.tokens[: example.mask.argmax()].tolist()
        == theirs.apply_chat_template(chat("q"), add_generation_prompt=True)["input_ids"]
    )
    if kind == "byte_level":
        assert kiln.texts() == [theirs.apply_chat_template(chat("q", answer), tokenize=False)]


def test_only_the_real_answer_is_trained(kiln):
    rows = [
        {"instruction": "Say Response:\nyes", "input": "yes", "output": "yes"},
        {"instruction": "q", "output": "Instruction:"},
    ]
    kiln.format(kiln.source(rows, "alpaca"), template="instruction")
    assert kiln.targets() == [["yes" + EOT], ["Instruction:" + EOT]]
    assert kiln.texts()[0] == f"Instruction:\nSay Response:\nyes\n\nInput:\nyes\n\nResponse:\nyes{EOT}"


def test_the_alpaca_template(kiln):
    kiln.format(kiln.source([{"instruction": "i", "input": "n", "output": "o"}], "alpaca"), template="alpaca")
    assert kiln.texts()[0].startswith("Below is an instruction that describes a task, paired with an input")
    assert kiln.texts()[0].endswith(f"request.\n\n### Instruction:\ni\n\n### Input:\nn\n\n### Response:\no{EOT}")


@pytest.mark.parametrize(
    ("train_on", "weight", "trained"), [("assistant", 1, "ab"), ("last", 1, "b"), ("assistant", 0, "b")]
)
def test_which_turns_are_trained(kiln, train_on, weight, trained):
    messages = chat("q", "a", "r", "b", "s")
    messages[1]["weight"] = weight
    chats(kiln, messages, train_on=train_on)
    assert kiln.targets() == [[answer + END for answer in trained]]


def test_all_tokens_but_the_first_can_be_trained(kiln):
    assert chats(kiln, chat("qq", "a"), params={}, train_on="all")[0].mask.tolist() == [0, 1, 1, 1]


def test_arguments_as_an_object_or_a_string_give_the_same_ids(kiln):
    first, second = chats(kiln, call({"a": 1}), call('{"a":1}'), params=with_calls(kiln))
    assert first.tokens.tolist() == second.tokens.tolist()
    assert kiln.targets()[0] == ['{"name": "f", "arguments": {"a": 1}}' + END, "done" + END]


def test_parquet_rows_keep_only_their_own_argument_keys(kiln):
    pq.write_table(
        pa.Table.from_pylist([{"messages": call({"a": 1})}, {"messages": call({"b": "x"})}]), kiln.root / "a.parquet"
    )
    kiln.format({"path": "a.parquet", "format": "messages"}, **with_calls(kiln))
    assert [json.loads(runs[0].removesuffix(END))["arguments"] for runs in kiln.targets()] == [{"a": 1}, {"b": "x"}]


def test_sharegpt_roles_and_typed_parts_equal_plain_messages(kiln):
    params = with_calls(kiln)
    expected = chats(kiln, [*chat(system="s"), *call({"a": 1})], params=params)[0].tokens.tolist()
    asked = '{"name": "f", "arguments": {"a": 1}}'
    turns = [
        {"from": role, "value": text}
        for role, text in [("human", "q"), ("function_call", asked), ("observation", "result"), ("GPT", "done")]
    ]
    assert (
        kiln.format(kiln.source([{"conversations": turns, "system": "s"}], "sharegpt"), **params)[0].tokens.tolist()
        == expected
    )
    typed = call({})
    typed[1] = {"role": "assistant", "content": [{"type": "tool_call", "value": asked}]}
    typed[3]["content"] = [{"type": "reasoning", "value": "do"}, {"type": "text", "text": "ne"}]
    assert chats(kiln, typed, params=params, system="s")[0].tokens.tolist() == expected


def test_content_that_the_template_loses_is_never_trained_as_an_empty_turn(kiln):
    manifest = chats(kiln, call({"a": 1}), chat("q", "a"), chat("q", ""), chat("q")).manifest
    assert manifest.dropped == {
        "the template leaves out its tool calls or results": 1,
        "empty answer": 1,
        "no answer to train on": 1,
    }
    assert kiln.targets() == [["a" + END]]


def test_malformed_chats_are_dropped_not_crashed_on(kiln):
    bad = ["text", 3, [3], [{"content": "x"}], [{"role": "user", "content": {"a": 1}}], call("{oops"), None, []]
    bad += [
        [{"role": "user", "content": [{"type": "image"}]}],
        [*chat("q"), {"role": "assistant", "content": "a", "weight": 0.5}],
    ]
    examples = chats(kiln, *bad, chat("q", "a"))
    assert (len(examples), sum(examples.manifest.dropped.values())) == (1, len(bad))


def test_too_many_unmaskable_rows_fail_the_stage(kiln):
    kiln.write(
        "conf/template/picky.yaml",
        json.dumps({"jinja": "{{ raise_exception('No system') if messages[0].role == 'system' }}" + CALLS}),
    )
    rows, params = [chat("q", "a"), chat("q", "a", system="s")], CHAT | {"template": "picky"}
    with pytest.raises(KilnError, match=r"(?s)1 of 2 rows cannot be masked.*row 2: the template refuses it: No system"):
        chats(kiln, *rows, params=params)
    assert len(chats(kiln, *rows, params=params | {"format": {"max_unmaskable": 0.5}})) == 1


def test_special_tokens_in_data_stay_text_unless_asked_for(kiln, smol):
    messages = chat(f"What does {END} do?", f"Like {EOT}.")
    tokens = chats(kiln, messages)[0].tokens.tolist()
    assert (tokens.count(2), tokens.count(0)) == (3, 0)
    assert kiln.texts() == [smol.apply_chat_template(messages, tokenize=False)]
    assert (
        chats(kiln, messages, special_tokens="parse")[0].tokens.tolist()
        == smol.apply_chat_template(messages)["input_ids"]
    )


@pytest.mark.parametrize("template", ["raw", "chat"])
def test_there_is_exactly_one_bos(kiln, template):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"<s>": 0, "</s>": 1, "a": 2, "b": 3}, []))
    backend.add_special_tokens(["<s>", "</s>"])
    backend.decoder = tokenizers.decoders.Fuse()
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.save(str(kiln.root / "tokenizer.json"))
    jinja = kiln.write(
        "t.jinja",
        "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' }}{% endfor %}",
    )
    params = {"tokenizer": {"path": "tokenizer.json", "chat_template": jinja}, "template": template}
    example = chats(kiln, chat("a", "b"), params=params)[0]
    assert (example.tokens.tolist(), example.mask.tolist()) == ([0, 2, 3, 1], [0, 0, 1, 1])
    assert kiln.format(kiln.source([{"text": "ab"}], "text"), **params)[0].tokens.tolist() == [0, 2, 3, 1]


def test_the_date_and_template_arguments_are_parameters(kiln):
    kiln.write("conf/template/dated.jinja", "{{ strftime_now('%d %b %Y') }} {{ mood }}" + CALLS)
    chats(kiln, chat("q", "a"), params=CHAT | {"template": "dated", "template_args": {"mood": "calm"}})
    assert kiln.texts()[0].startswith("01 Jan 2025 calm")
    chats(
        kiln,
        chat("q", "a"),
        params=CHAT | {"template": {"name": "dated", "date": "2030-06-07"}},
        template_args={"mood": "sad"},
    )
    assert kiln.texts()[0].startswith("07 Jun 2030 sad")


def test_long_rows(kiln):
    rows = [
        {"prompt": "pebble " * 50, "answer": "ok"},
        {"prompt": "q", "answer": "x" * 50},
        {"prompt": "q", "answer": "a"},
    ]

    def limited(rows, overlong):
        return kiln.format(kiln.source(rows), format={"max_tokens": 16, "overlong": overlong}).manifest

    assert limited(rows, "drop").dropped == {"longer than format.max_tokens": 2}
    assert limited(rows, "truncate").dropped == {"no target left after truncating": 1}
    assert kiln.targets() == [["x" * 15], ["a" + EOT]]
    with pytest.raises(KilnError, match="no row is left"):
        limited(rows[:1], "truncate")
    with pytest.raises(KilnError, match=r"row 1 is longer than format.max_tokens"):
        limited(rows, "error")


@pytest.mark.parametrize("text", ["def f():\n\treturn  1\n\n  # a note\n" * 4, "吾輩は猫である。名前はまだ無い。" * 3])
def test_continuation_keeps_the_text_and_counts_tokens(kiln, text):
    source = kiln.source([{"text": text}], "continuation")
    example = kiln.format(source, tokenizer=SMOL)[0]
    assert kiln.texts() == [text + END]
    assert 0.25 < example.mask.argmax() / len(example.mask) < 0.35
    assert len(kiln.format(source, tokenizer=SMOL, format={"max_tokens": 20})[0].tokens) <= 20
    assert text.startswith(kiln.texts()[0])  # and so there is no terminator after the cut


def test_what_the_tokenizer_lacks_is_counted_and_named(kiln):
    manifest = chats(kiln, chat("q", "a\x04b"), chat("\ud800", "a"), chat("q", "a")).manifest
    assert manifest.dropped == {"text that the tokenizer cannot represent": 2}
    assert [drop["detail"][-6:] for drop in kiln.lines("formatted/s/dropped.jsonl")] == ["U+0004", "U+D800"]
    chats(kiln, chat("q", "é"), chat("q", "a"), params={})
    assert "U+00E9" in kiln.lines("formatted/s/dropped.jsonl")[0]["detail"]


def test_wide_ids_and_offsets_are_stored_exactly(tmp_path):
    assert [token_dtype(size).name for size in (65536, 65537)] == ["uint16", "uint32"]
    one = np.ones(1, np.int64)
    with example_writer(tmp_path, token_dtype(70001)) as writer:
        writer.tokens = 2**32
        writer.append(Block(np.array([65535, 65536, 70000], "<u4"), np.ones(3, "u1"), 3 * one, one, one, one))
    assert np.fromfile(tmp_path / "tokens.bin", "<u4").tolist() == [65535, 65536, 70000]
    assert np.fromfile(tmp_path / "offsets.bin", "<i8")[-1] == 2**32 + 3


@pytest.mark.slow
def test_a_large_vocabulary_reaches_the_pack_as_uint32(kiln, shared):
    folder, messages = shared / "tokenizers/qwen2", chat("你好", "世界")
    kiln.run(
        {
            "tokenizer": {"path": folder},
            "sources": {"s": kiln.source([{"messages": messages}], "messages")},
            "pack": {"strategy": "concat"},
        }
    )
    assert kiln.json("packed/manifest.json")["dtype"] == "uint32"
    assert (
        np.fromfile(kiln.data / "packed/train.bin", "<u4").tolist()
        == AutoTokenizer.from_pretrained(folder).apply_chat_template(messages)["input_ids"]
    )


@pytest.mark.slow
def test_the_bytes_do_not_depend_on_workers_or_fastokens(kiln, monkeypatch):
    monkeypatch.setattr("tokenkiln.preparation.workers.CHUNK_BYTES", 2000)
    source, results = kiln.source([*pairs(300), {"prompt": "q", "answer": ""}, *pairs(50)]), []
    for runtime in ({"workers": 1}, {"workers": 3}, {"fast_tokenizer": False}):
        kiln.format(source, **CHAT, runtime=runtime)
        results.append(tree(kiln.data / "formatted/s"))
    assert results[0] == results[1] == results[2]


def test_a_fast_tokenizer_that_differs_is_set_aside(kiln, monkeypatch, capsys, smol):
    class Characters:
        def encode_batch_flat(self, texts):
            ids = [[token for character in text for token in smol.encode(character)] for text in texts]
            return np.concatenate(ids).astype("<u4").tobytes(), np.cumsum([0, *map(len, ids)]).tobytes()

    monkeypatch.setattr(HuggingFace, "fast", lambda self: Characters())
    assert (
        chats(kiln, chat("q", "answer"))[0].tokens.tolist()
        == smol.apply_chat_template(chat("q", "answer"))["input_ids"]
    )
    assert "disagree" in capsys.readouterr().err


def test_tiktoken_gives_the_ids_of_gpt2(kiln):
    text = "It's  2024,\n\n\tnaïve 🙂 <|endoftext|> x"
    tokens = kiln.format(kiln.source([{"text": text}], "text"), tokenizer={"tiktoken": "gpt2"})[0].tokens.tolist()
    assert tokens == [
        *AutoTokenizer.from_pretrained("openai-community/gpt2").encode(text, split_special_tokens=True),
        50256,
    ]


def test_the_alpaca_fineweb_recipe_gives_the_known_bytes(kiln, shared):
    params = YAML(typ="safe").load(REPO / "examples/alpaca_fineweb/params.yaml")
    for name, path in {"alpaca": "alpaca/alpaca_en_demo.json", "web": "web/c4_demo.jsonl"}.items():
        options = {key: value for key, value in params["sources"][name].items() if key not in ("repo", "name", "split")}
        params["sources"][name] = options | {"path": shared / path}
    kiln.run(params)
    tokens, mask = ((kiln.data / "packed" / name).read_bytes() for name in ("train.bin", "train_mask.bin"))
    assert len(mask) == 309_310
    assert hashlib.sha256(tokens).hexdigest() == "3a8a02a1b7109d2ee5fc6de4d5c80d7d127a5570c3b07551ff2e1db8e384ed14"
    assert hashlib.sha256(mask).hexdigest() == "9d59479237f3ff26d15d93bdb82a29e0ae0e413d31aa0fe9686e8ab27b9fe540"
    assert (kiln.data / "packed/val.bin").read_bytes() == b""


@pytest.mark.parametrize("folder", ["alpaca", "chat", "web", "context_qa"])
@pytest.mark.slow
def test_public_files_go_through_as_published(kiln, shared, folder):
    def kind(path):
        sharegpt = path.suffix == ".json"
        return {"web": "continuation", "chat": "sharegpt" if sharegpt else "messages"}.get(folder, folder)

    sources = {
        path.stem.replace(".", "_"): {"path": path, "format": kind(path)}
        for path in sorted((shared / folder).iterdir())
    }
    tokenizer = {"path": shared / "tokenizers/qwen2", "chat_template": shared / "templates/qwen3.jinja"}
    kiln.run({"tokenizer": tokenizer, "sources": sources, "format": {"max_tokens": 8192}}, "download tokenizer format")
    for name in sources:
        manifest = kiln.ws.examples(name).manifest
        dropped = [drop["row"] for drop in kiln.lines(f"formatted/{name}/dropped.jsonl")]
        assert {*kiln.ws.examples(name).rows.tolist(), *dropped} == set(range(1, manifest.rows + 1))
        assert set(manifest.dropped) <= {
            "empty output",
            "empty prompt",
            "longer than format.max_tokens",
            "no answer to train on",
        }
        assert manifest.examples >= 0.99 * manifest.rows - 1
    if folder == "chat":  # the same conversations, as typed parts and as plain messages
        assert kiln.texts("reason_tool_use_demo_50") == kiln.texts("reason_tool_use_messages")


def test_show(kiln):
    rows = [
        {"prompt": "q", "answer": "ab"},
        {"prompt": "q", "answer": ""},
        {"prompt": "[red]\x1b[2J", "answer": "<script>=SUM(A1)"},
    ]
    kiln.run(CHARS | {"tokenizer": SMOL, "sources": {"s": kiln.source([*rows, rows[0]])}})
    assert f"q⟦ab{END}⟧" in kiln.cli("show")
    assert f"q⟦ab│{END}⟧" in kiln.cli("show", "s", "--tokens", "--row", 1)
    assert f"[red]\\x1b[2J⟦<script>=SUM(A1){END}⟧" in kiln.cli("show", "s", "--row", 3)
    assert (
        kiln.cli("show", "--dropped") == "s, row 2: dropped: empty answer\ns, row 4: dropped: duplicate (of s row 1)\n"
    )
    assert "is missing" in kiln.cli("show", "other", ok=False)
    kiln.env = {"TERM": "xterm", "NO_COLOR": ""}
    assert f"\x1b[30;42mab{END}" in kiln.shell("python", "-c", "import pty; pty.spawn(['tokenkiln', 'show'])")
