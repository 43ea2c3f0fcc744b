"""`tokenkiln repro`, `status` and `init --upgrade` as people see them."""

import hashlib
import json
import re

import pytest
from support.kiln import CHARS, pairs

from tokenkiln.cli import repro as screen
from tokenkiln.cli.repro import Screen, _follow
from tokenkiln.core.terminal import EVENT

pytestmark = pytest.mark.slow

OWN_STAGE = """
  mine:
    cmd: echo "my own ${user.word} line"
"""


def test_repro_gives_a_line_for_each_stage_and_a_summary(kiln):
    kiln.write("says.py", "def make():\n return lambda r: [{'tokens': r.encode('a')} for _ in r.prompts]")
    params = CHARS | {
        "sources": {"s": kiln.source([*pairs(9), {"prompt": "q", "answer": ""}])},
        "tasks": {"k": {"path": kiln.write("k.jsonl", [{"prompt": "p", "answer": "a"}])}},
        "models": {"m": {"tokenizer": {"char": True}, "generator": {"_target_": "says.make"}}},
        "pack": {"val_fraction": 0},
        "user": {"word": "[bold]quiet"},
    }
    kiln.params(params)
    kiln.write("dvc.yaml", (kiln.root / "dvc.yaml").read_text() + OWN_STAGE)
    run, summary = kiln.cli("repro").split("\n\n", 1)
    lines = [line for line in run.splitlines() if line != "my own [bold]quiet line"]
    assert len(lines) == len(run.splitlines()) - 1 == 10
    assert all(re.match(r"done +\S+ +[\d.]+ s", line) for line in lines)
    assert re.search(r"task@k .* 1 item of 1 row$", run, re.MULTILINE)
    for expected in (
        "Finished: 10 stages ran",
        "m on k: accuracy 1.0000",
        "empty answer: 1",
        "Report: data/report/index.html",
    ):
        assert expected in summary

    again = kiln.cli("repro")
    assert "8 up to date" in again
    assert "m on k: accuracy 1.0000" in again
    kiln.write("rows.jsonl", "{")
    failed = kiln.cli("repro", ok=False)
    assert "error: sources.s: rows.jsonl line 1" in failed
    assert ("download@s failed" in failed, "Report" in failed) == (True, False)


def test_repro_words_a_mistake_that_stops_dvc_itself(kiln):
    kiln.params("tokenizer: {char: true}\nteachers:\npack: {sed: 1}\n")
    said = kiln.cli("repro", ok=False)
    assert ("Write `teachers: {}`" in said, "pack.sed" in said, "redefine" in said) == (True, True, False)
    kiln.params(CHARS)
    assert "nowhere" in kiln.cli("repro", "nowhere", ok=False)


def test_a_long_stage_shows_its_progress_and_warnings_in_a_log(monkeypatch, capsys):
    monkeypatch.setattr(screen, "_LONG_S", 0)
    events = [["say", "logits t-s: slow route"], ["warn", "careful"], ["progress", 5, 2000, "tokens"]]
    with Screen() as shown:
        for line in ("Running stage 'logits@t-s':", *(EVENT + json.dumps(event) for event in events)):
            _follow(shown, line)
    assert capsys.readouterr().out.split("\n") == [
        "  logits@t-s: slow route",
        "  warning: careful",
        "  logits@t-s: 5 of 2,000 tokens",
        "",
    ]


def test_status_gives_rows_and_then_a_time(kiln, tiny, tmp_path):
    kiln.env = {"TOKENKILN_CACHE": str(tmp_path / "cache")}
    kiln.params(CHARS | {"sources": {"s": kiln.source(pairs(7))}, "teachers": {"t": {"path": tiny}}})
    first = kiln.cli("status")
    assert ("1 of 1 shard, 7 rows" in first, "That takes" in first) == (True, False)
    kiln.repro("logits")
    kiln.source(pairs(9, start=50))
    assert re.search(r"9 rows, .* That takes about [\d.]+ s", kiln.cli("status"))


def test_an_upgrade_removes_only_unedited_files_that_it_once_shipped(kiln):
    names = ["stages/old.py", "conf/task/edited.yaml", "params.yaml", "stages/../mine.txt"]
    record = json.loads((kiln.root / ".tokenkiln.json").read_text())
    for name in (*names, "stages/own.py"):
        kiln.write(name, "then")
    kiln.write(".tokenkiln.json", json.dumps(record | dict.fromkeys(names, hashlib.sha256(b"then").hexdigest())))
    kiln.write("conf/task/edited.yaml", "now")
    said = kiln.cli("init", ".", "--upgrade")
    assert [name for name in (*names, "stages/own.py") if not (kiln.root / name).exists()] == ["stages/old.py"]
    assert "kept conf/task/edited.yaml" in said
    assert "dvc_plots" in kiln.shell("git", "check-ignore", "dvc_plots/index.html")


def test_going_on_after_a_failure_blames_the_stage_that_failed(kiln):
    stages = {
        "bad": {"cmd": "exit 3"},
        "good": {"cmd": "echo first; echo; echo '> quoted'; printf unfinished", "always_changed": True},
    }
    kiln.write("dvc.yaml", json.dumps({"stages": stages}))
    for flag, succeeds in (("--keep-going", False), ("--ignore-errors", True)):
        said = kiln.cli("repro", flag, ok=succeeds)
        assert re.findall(r"^(done|failed) +(\w+)", said, re.MULTILINE) == [("failed", "bad"), ("done", "good")]
        assert "first\n\n> quoted\nunfinished\ndone" in said
        assert "1 stage ran" in said
        assert ", bad failed." in said


def test_an_interrupted_run_says_so_and_like_warnings_are_counted(capsys):
    with Screen() as shown:
        shown.start("logits@t-s")
        for number in range(20):
            shown.warned(f"unread in s{number} (id: 5).")
        shown.interrupt()
        shown.close(False, None)
    said = capsys.readouterr().out
    assert ("logits@t-s was interrupted" in said, "failed" in said) == (True, False)
    assert (said.count("unread in"), "17 more sources" in said) == (3, True)
