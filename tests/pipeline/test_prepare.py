"""`tokenkiln.prepare`: the `format` stage without a workspace."""

import subprocess
import sys

import datasets
import numpy as np
import pandas
import pytest
from support.architectures import build
from support.kiln import REPO, chat, pairs
from transformers import AutoTokenizer

import tokenkiln
from tokenkiln import KilnError

CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "rain", "arguments": {"days": 2}}}]}
ROWS = [
    {"messages": chat("Hi <b>", "Hello <|endoftext|>", "Bye", "Good night"), "id": 1},
    {"messages": chat("Hi", ""), "system": "Be brief."},
    {"messages": [*chat("Wet?"), CALL, {"role": "tool", "content": "9 mm"}, *chat("", "Yes")[1:]], "system": "Ask."},
]


def prepare(rows, tokenizer=None, **keys):
    return tokenkiln.prepare(
        rows, tokenizer=tokenizer or {"char": True}, **{"format": "messages", "template": "chatml"} | keys
    )


def arrays(examples):
    return [(example.tokens.tolist(), example.mask.tolist(), example.row) for example in examples]


def test_every_kind_of_rows_and_tokenizer_gives_the_stages_ids_and_masks(kiln, tiny):
    source = kiln.source(ROWS, "messages", train_on="last")
    stored = kiln.format(source, tokenizer={"path": tiny}, template="chatml")
    assert len(stored) == 2
    table = datasets.Dataset.from_list([{"system": None, "id": None} | row for row in ROWS])
    kinds = [ROWS, iter(ROWS), table, table.with_format("numpy"), table.to_pandas(), pandas.DataFrame(ROWS)]
    for rows in [*kinds, kiln.root / source["path"], str(kiln.root / "*.jsonl")]:
        examples = prepare(rows, tiny, train_on="last")
        assert arrays(examples) == arrays(stored), type(rows)
        assert (examples.dropped, examples.unread) == (stored.drops(), {"id": 1})
    loaded = AutoTokenizer.from_pretrained(tiny)
    for tokenizer in (loaded, loaded.backend_tokenizer):
        assert arrays(prepare(ROWS, tokenizer, train_on="last")) == arrays(stored)


def test_a_tokenizer_object_counts_as_it_is_now_and_needs_no_hub(tiny, monkeypatch):
    monkeypatch.delattr("tokenkiln.core.hub.resolve_commit")
    tokenizer, messages = AutoTokenizer.from_pretrained(tiny), chat("Hi", "Hello")
    tokenizer.add_special_tokens({"additional_special_tokens": ["<turn>"]})
    for mark in ("<turn>", "<turn>!"):
        tokenizer.chat_template = "{% for m in messages %}" + mark + "{{ m.content }}{{ eos_token }}{% endfor %}"
        (example,) = tokenkiln.prepare([messages], tokenizer=tokenizer, format="messages")
        assert example.tokens.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]


def test_a_gap_in_a_data_frame_makes_no_floats():
    frame = pandas.DataFrame({"prompt": ["a", "b"], "answer": [3, None]})
    assert "⟦3<|im_end|>⟧" in repr(prepare(frame, format="prompt_answer")[0])


def test_an_example_displays_with_its_targets_and_stays_text():
    examples = prepare(ROWS)
    assert "⟦Good night<|im_end|>⟧" in repr(examples[0])
    page = examples._repr_html_()
    assert '">Good night&lt;|im_end|&gt;</span>' in page
    assert "<b>" not in page
    assert "dropped: empty answer: 1" in page


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        ([{"q": "a"}], {"format": "text"}, r'^row 1 has no "text".*\nSet fields.text to'),
        (ROWS, {"trian_on": "all"}, 'Did you mean "train_on"'),
        (ROWS, {"max_tokens": 5, "overlong": "error"}, r"row 1 is longer than max_tokens \(5\)"),
        (ROWS, {"generate": {"repo": "a/b"}}, "applies only in a workspace"),
        ({"train": ROWS}, {}, "Give one split"),
        ([], {}, r"^there are no rows\.$"),
    ],
)
def test_mistakes_are_named_as_arguments(rows, keys, message):
    with pytest.raises(KilnError, match=message):
        prepare(rows, **keys)


def test_the_dataset_goes_into_trl(tiny, tmp_path):
    from trl import SFTConfig, SFTTrainer

    examples, model = prepare(pairs(4), format="prompt_answer", template="raw"), build()
    rows = examples.to_dataset()
    assert rows[0]["labels"] == np.where(examples[0].mask, examples[0].tokens, -100).tolist()
    config = SFTConfig(str(tmp_path), use_cpu=True, bf16=False, report_to="none")
    trainer = SFTTrainer(model, config, train_dataset=rows, processing_class=AutoTokenizer.from_pretrained(tiny))
    batch = next(iter(trainer.get_train_dataloader()))
    assert sorted(batch["labels"][batch["labels"] >= 0].tolist()) == sorted(
        t for e in examples for t in e.tokens[e.mask == 1]
    )
    pair = prepare([{"prompt": "Q", "chosen": "a", "rejected": "b"}], format="preference")
    assert pair.to_dataset()["input_ids"] == [pair[0].tokens.tolist()]


@pytest.mark.slow
def test_it_imports_neither_dvc_nor_torch_and_leaves_no_file(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENKILN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(REPO))
    (folder := tmp_path / "empty").mkdir()
    script = (
        f"import sys, tokenkiln; examples = tokenkiln.prepare(['Hi'], tokenizer={tiny!r}, format='text');"
        "examples.to_dataset(); print(examples[0], {'torch', 'dvc'} & set(sys.modules))"
    )
    output = subprocess.run([sys.executable, "-c", script], cwd=folder, capture_output=True, text=True, check=True)
    assert output.stdout == "H⟦i<|endoftext|>⟧ set()\n"
    assert not list(folder.iterdir())
