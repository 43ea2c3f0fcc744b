"""`tokenkiln inspect`: the entry that it prints must work unchanged."""

import json
import re

import pytest
import yaml
from support.kiln import CHARS, Kiln, chat

SETTINGS = CHARS | {"template": "chatml", "format": {"max_tokens": None}}
Q, A = "What is the capital of France?", "It is Paris, of course."


def entries(output):
    return [
        next(iter(yaml.safe_load(text)["sources"].values())) for text in re.findall(r"sources:\n(?:  .*\n)+", output)
    ]


def inspect(kiln, path, *more):
    kiln.params(SETTINGS)
    return entries(kiln.cli("inspect", path, *more))


def keys(entry):
    return {name: value for name, value in entry.items() if name != "path"}


def exchange(prompt, answer):
    return {"format": "prompt_answer", "fields": {"prompt": prompt, "answer": answer}}


@pytest.mark.parametrize(
    ("row", "readings"),
    [
        ({"id": 1, "Prompt": Q, "completion": A}, [{"format": "prompt_answer"}]),
        ({"reply_text": A, "customerQuestion": Q, "source": "web"}, [exchange("customerQuestion", "reply_text")]),
        ({"message": Q, "team": "billing"}, [exchange("message", "team")]),
        ({"english": A, "french": A}, [exchange("english", "french"), exchange("french", "english")]),
        ({"message": Q, "no": "billing"}, [exchange("message", "no")]),
        ({"input": Q, "target": "4"}, [exchange("input", "target")]),
        (
            {"instruction": Q, "context": A, "response": A, "category": "qa"},
            [{"format": "alpaca", "fields": {"input": "context", "output": "response"}}],
        ),
        ({"context": A, "question": Q, "answer": "Paris"}, [{"format": "context_qa", "fields": {"answers": "answer"}}]),
        ({"dialogue": chat(Q, A), "uid": "a1"}, [{"format": "messages", "fields": {"messages": "dialogue"}}]),
        ({"prompt": chat(Q), "completion": chat(Q, A)[1:]}, [{"format": "prompt_answer"}]),
        ({"query": Q, "chosen": A, "rejected": "No"}, [{"format": "preference", "fields": {"prompt": "query"}}]),
        ({"text": A * 3, "url": "https://a.org/b"}, [{"format": "text"}, {"format": "continuation"}]),
        ({"text": A, "label": "positive"}, [exchange("text", "label"), {"format": "text"}]),
        ({"Antwort": A, "Frage": Q}, [exchange("Frage", "Antwort")]),
        (
            {"Subject": "About my order", "Customer Message": A, "Agent Reply": A},
            [exchange("Customer Message", "Agent Reply"), exchange("Subject", "Agent Reply")],
        ),
        (
            {"prompt": Q, "answer": A, "rating": 1},
            [
                {"format": "prompt_answer", **own}
                for own in ({"fields": {"label": "rating"}}, {"ignore_columns": ["rating"]})
            ],
        ),
    ],
)
def test_the_readings_of_a_row(kiln, row, readings):
    found = inspect(kiln, kiln.write("My File.jsonl", [row] * 3))
    assert list(map(keys, found)) == readings
    assert all(len(kiln.format(entry, **SETTINGS)) for entry in found)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("title.csv", f"Tickets\n\nmessage;team\n{Q};billing\nHello there, my friend;repair\n"),
        ("details.csv", f"Exported by,me,,\nDate,today,,\nno,message,team,url\n1,{Q},billing,\n2,{Q},repair,\n"),
        ("no_header.tsv", f"{Q}\tbilling\nHello there, my friend\trepair\n"),
        ("array.jsonl", json.dumps([{"message": Q, "team": team} for team in ("billing", "repair")])),
        ("wrapped.json", json.dumps({"rows": [{"message": Q, "team": team} for team in ("billing", "repair")]})),
        ("folder/a #1: [x].json", json.dumps([{"a: b": Q, "{c}": team} for team in ("billing", "repair")])),
    ],
)
def test_files_as_people_save_them(kiln, name, content):
    entry = inspect(kiln, kiln.write(name, content))[0]
    kiln.format(entry, **SETTINGS)
    assert kiln.targets() == [["billing<|im_end|>"], ["repair<|im_end|>"]]


@pytest.mark.parametrize(
    ("files", "entry"),
    [
        ({"train.txt": "a", "test.txt": "b"}, {"path": "f/train.txt"}),
        ({"train-0.txt": "a\n" * 400, "train-1.txt": "a", "dev.txt": "b\n" * 400}, {"path": "f/**/*train*"}),
        (
            dict.fromkeys(["en/train/a.txt", "fr/train/a.txt", "en/test/a.txt"], "a\n" * 400),
            {"path": "f/**/train/**/*"},
        ),
        ({"a.md": "# A\n\nOne\nline", "b.md": "# B"}, {"path": "f", "sample_by": "document"}),
        ({"a.txt": "Q: a\nA: b\n\nQ: c\nA: d\n"}, {"path": "f", "sample_by": "paragraph"}),
        ({"a.txt": "one\ntwo\n"}, {"path": "f"}),
    ],
)
def test_a_folders_splits_and_texts_stay_whole_and_apart(kiln, files, entry):
    for name, content in files.items():
        kiln.write(f"f/{name}", content)
    assert inspect(kiln, "f")[0] == entry | {"format": "text"}


@pytest.mark.parametrize(
    ("row", "advice"),
    [
        ({"messages": str(chat(Q, A))}, "to_json"),
        ({"conversation": 1, "role": "user", "content": Q}, "Group them"),
        ({"prompt": Q, "response_a": A, "response_b": A, "winner": "b"}, "`chosen` and `rejected`"),
        ({"question": Q, "choices": ["Paris", "Rome"], "answer": 0}, "score: choice"),
        ({Q: A, "And of Spain?": A}, "list of rows"),
        ({"translation": {"en": Q, "fr": A}}, "json_normalize"),
    ],
)
def test_a_shape_that_no_format_fits_gets_advice_and_no_entry(kiln, row, advice):
    kiln.params(SETTINGS)
    output = kiln.cli("inspect", kiln.write("rows.jsonl", [row]), ok=False)
    assert advice in output
    assert not entries(output)


def test_no_glob_is_offered_that_would_match_a_held_out_file(kiln):
    for name in ("train-0", "train-1", "pretraining_test"):
        kiln.write(f"f/{name}.txt", "a")
    kiln.params(SETTINGS)
    assert "training files alone" in kiln.cli("inspect", "f", ok=False)


def test_a_column_that_few_rows_have_is_no_answer(kiln):
    path = kiln.write("rows.jsonl", [{"question": Q, "remark": A}, {"question": Q}, {"question": Q}])
    assert list(map(keys, inspect(kiln, path))) == [{"format": "text", "fields": {"text": "question"}}]


def test_it_shows_drops_unread_columns_and_an_example_from_the_first_rows_alone(kiln):
    rows = [{"prompt": "Q", "answer": "" if number == 1 else "A", "note": "\x1b[2J"} for number in range(400)]
    path = kiln.write("rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows) + "not JSON")
    kiln.params(SETTINGS | {"sources": {"half": "typed"}})
    output = kiln.cli("inspect", path)
    for part in ("the first 300 rows", "row 2: empty answer", "unread: note: 299", "⟦A<|im_end|>⟧", "\\x1b[2J"):
        assert part in output


def test_keys_are_given_after_the_file_and_no_workspace_is_needed(tmp_path, tiny):
    outside = Kiln(tmp_path)
    path, options = (
        outside.write("a.csv", "prompt,answer\nCaf\xe9?,Yes\nTea?,No\n".encode("cp1252")),
        ["--tokenizer", tiny],
    )
    assert "as KEY=VALUE" in outside.cli("inspect", path, *options, "--template", "raw", ok=False)
    (entry,) = entries(outside.cli("inspect", path, "encoding=cp1252", *options, "--template", "raw"))
    assert entry == {"path": str(tmp_path / path), "encoding": "cp1252", "format": "prompt_answer"}
    assert [file.name for file in tmp_path.iterdir()] == [path]


@pytest.mark.slow
def test_the_entry_works_on_every_public_file(kiln, shared):
    files = [
        file for folder in ("alpaca", "chat", "context_qa", "eval", "web") for file in (shared / folder).rglob("*.*")
    ]
    kiln.params({"template": "chatml"})
    sources = {f"s{number}": entries(kiln.cli("inspect", file))[0] for number, file in enumerate(files)}
    kiln.run({"template": "chatml", "sources": sources}, "tokenizer download format")
    for name, source in sources.items():
        made = kiln.ws.examples(name).manifest
        assert sum(made.dropped.values()) < made.rows / 2, source
