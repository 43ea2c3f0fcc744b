"""The real Hub clients against a stand-in on loopback."""

import bz2
import gzip
import io
import json
import sys
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.forks import stage
from support.hub import Hub
from support.kiln import CHARS, pairs, tree

pytestmark = pytest.mark.slow

SPLITS = {
    "sheet": "[{split: train, path: sheet/train.csv}, {split: test, path: sheet/test.csv}]",
    "lines": '[{split: train, path: "lines/*.jsonl.gz"}]',
    "table": "[{split: train, path: table/a.parquet}]",
}
TOKEN = "hf_thisIsOnlyATestToken"


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


@pytest.fixture
def hub(kiln, tmp_path):
    with Hub() as server:
        kiln.env = {
            "HF_ENDPOINT": server.url,
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_ETAG_TIMEOUT": "1",
            "HF_TOKEN": "",
        }
        server.publish("org/data", {"train.jsonl": jsonl(pairs(50))})
        yield server
        server.shutdown()


def configure(kiln, ok=True, **source):
    kiln.params(CHARS | {"sources": {"s": {"repo": "org/data", "format": "prompt_answer"} | source}})
    return stage(kiln, "configure", ok=ok)


def download(kiln, **source):
    configure(kiln, **source)
    stage(kiln, "download", "s")
    return kiln.lines("raw/s/rows.jsonl")


def test_inspect_reads_the_start_of_a_hub_data_set(kiln, hub):
    hub.publish("org/data", {"train.jsonl": jsonl(pairs(400))})
    kiln.params(CHARS)
    output = kiln.shell("tokenkiln", "inspect", "org/data")
    assert "the first 300 rows" in output
    assert "  data:\n    repo: org/data\n    format: prompt_answer\n" in output


@pytest.mark.parametrize("name", ["sheet", "lines", "table"])
def test_subsets_and_splits_are_read_without_retyping(kiln, hub, name):
    rows, buffer = [{"prompt": "2021-03-04", "answer": "007"}, {"prompt": "NA", "answer": "1.10"}], io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), buffer)
    files = {
        "sheet": {
            "sheet/train.csv": b"prompt,answer\nother,row\n",
            "sheet/test.csv": b"prompt,answer\n2021-03-04,007\nNA,1.10\n",
        },
        "lines": {f"lines/{i}.jsonl.gz": gzip.compress(jsonl([row])) for i, row in enumerate(rows)},
        "table": {"table/a.parquet": buffer.getvalue()},
    }[name]
    card = f"---\nconfigs:\n- config_name: {name}\n  data_files: {SPLITS[name]}\n---\n".encode()
    hub.publish("org/data", {"README.md": card, **files})
    assert download(kiln, name=name, **{"sheet": {"split": "test"}, "table": {"limit": 5}}.get(name, {})) == rows
    if name == "sheet":
        configure(kiln, name=name, split="tset")
        assert 'Did you mean "test"' in stage(kiln, "download", "s", ok=False)


@pytest.mark.parametrize(
    ("options", "file", "content", "expected"),
    [
        ("sample_by: paragraph", "a.txt", b"one\ntwo\n\nthree\n", [{"text": "one\ntwo"}, {"text": "three"}]),
        (
            "column_names: [id, text]\n  sep: ';'",
            "a.csv.bz2",
            bz2.compress(b"007;a, b\n"),
            [{"id": "007", "text": "a, b"}],
        ),
        ("names: [text]\n  header: 0\n  encoding: cp1252", "a.csv", b"body\ncaf\xe9\n", [{"text": "caf\xe9"}]),
    ],
)
def test_the_card_says_how_to_read_the_files(kiln, hub, options, file, content, expected):
    card = f"---\nconfigs:\n- config_name: default\n  data_files: {file}\n  {options}\n---\n"
    hub.publish("org/data", {"README.md": card.encode(), file: content})
    assert download(kiln, format="text") == expected


def test_a_zipped_data_set_is_read_through_refusals_and_then_offline(kiln, hub):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("rows.jsonl", jsonl(pairs(5)))
    hub.publish("org/data", {"train.zip": buffer.getvalue()})
    hub.refusals = 2
    assert "trying again" in configure(kiln)
    hub.refusals = 2
    stage(kiln, "download", "s")
    assert (kiln.lines("raw/s/rows.jsonl"), hub.refusals) == (pairs(5), 0)

    requests = hub.requests
    (kiln.root / "pins.json").unlink()
    kiln.env["HF_HUB_OFFLINE"] = "1"
    assert download(kiln, limit=2) == pairs(2)
    assert hub.requests == requests
    assert "HF_HUB_OFFLINE is set" in configure(kiln, ok=False, repo="org/other")


def test_a_data_set_that_another_tool_cached_is_read_offline(kiln, hub):
    kiln.shell("hf", "download", "org/data", "--repo-type", "dataset")
    kiln.env["HF_HUB_OFFLINE"] = "1"
    assert download(kiln) == pairs(50)


def test_of_a_model_only_what_is_used_is_fetched(kiln, hub, tiny):
    needed = tree(Path(tiny)) | {"chat_template.jinja": b"plain", "additional_chat_templates/tool_use.jinja": b"tools"}
    unused = ("consolidated.safetensors", "original/model.safetensors", "onnx/config.json", "pytorch_model.bin")
    hub.publish("org/model", needed | dict.fromkeys(unused, b"unused"))
    model = {"repo": "org/model"}
    teachers = {"t": model | {"mode": "train"}}
    kiln.params({"tokenizer": model, "template": "raw", "sources": {"s": kiln.source(pairs(3))}, "teachers": teachers})
    stages = (["configure"], ["tokenizer"], ["download", "s"], ["format", "s"])
    for words in stages:
        stage(kiln, *words)
    assert hub.fetched == set(needed) - {"model.safetensors"}
    assert kiln.json("tokenizer/spec.json")["chat_templates"] == {"default": "plain", "tool_use": "tools"}
    stage(kiln, "logits", "t-s")
    assert hub.fetched == set(needed)


def test_a_limit_streams(kiln, hub):
    hub.publish("org/data", {"train.jsonl": jsonl(pairs(1000)) * 500})
    assert download(kiln, limit=3) == pairs(3)
    assert hub.bytes_sent < 6_000_000  # of 25 MB


def test_main_moves_only_on_unpin(kiln, hub):
    configure(kiln)
    pinned, requests = tree(kiln.data / "plans"), hub.requests
    newer = hub.publish("org/data", {"train.jsonl": jsonl(pairs(2))})
    configure(kiln)
    assert (tree(kiln.data / "plans"), hub.requests) == (pinned, requests)
    assert download(kiln) == pairs(50)
    kiln.cli("unpin", "org/data")
    configure(kiln)
    assert kiln.json("plans/download/s.json")["plan"]["rows"]["origin"]["commit"] == newer


def test_a_gated_set_needs_the_token_and_never_records_it(kiln, hub):
    hub.token = TOKEN
    assert "HTTP 401" in (refusal := configure(kiln, ok=False))
    assert "HF_TOKEN" in refusal
    kiln.env["HF_TOKEN"] = TOKEN
    kiln.real_repro("download")
    assert len(kiln.lines("raw/s/rows.jsonl")) == 50
    assert not any(TOKEN.encode() in content for content in [kiln.output.encode(), *tree(kiln.root).values()])


def test_unknown_names_stop_in_configure(kiln, hub):
    configure(kiln)
    assert 'sources.s.repo: "org/dta" was not found on the Hub (HTTP 404). Did you mean "org/data"?' in configure(
        kiln, ok=False, repo="org/dta"
    )
    assert "HTTP 404" in configure(kiln, ok=False, revision="v9")
    kiln.params(CHARS | {"teachers": {"t": {"repo": "HuggingFaceTB/SmolLM2-135M-Instrct"}}})
    assert 'Did you mean "HuggingFaceTB/SmolLM2-135M-Instruct"' in stage(kiln, "configure", ok=False)


@pytest.mark.parametrize(
    ("fault", "message"), [(429, "too many requests"), (503, "HTTP 503"), ("timeout", "timed out")]
)
def test_a_failing_hub_gives_a_clear_error(kiln, hub, fault, message):
    hub.fault = fault
    assert message in configure(kiln, ok=False)
    hub.fault = None
    assert "plans" in configure(kiln)


# The clients wait longer and longer between attempts, which the test skips.
IMPATIENT = "import runpy, time; time.sleep = lambda _: None; runpy.run_module('stages.download', run_name='__main__')"


@pytest.mark.parametrize("limit", [None, 50])
def test_a_dropped_connection_never_gives_a_short_file(kiln, hub, limit):
    configure(kiln, limit=limit)
    hub.drops = 1000
    assert "connection to the Hub failed" in kiln.shell(sys.executable, "-c", IMPATIENT, "s", ok=False)
    assert not (kiln.data / "raw/s").exists()
    hub.drops = 1
    kiln.shell(sys.executable, "-c", IMPATIENT, "s")
    assert kiln.lines("raw/s/rows.jsonl") == pairs(50)
