"""Code that shapes a result re-runs its stage, and starts its unfinished work again. Words re-run nothing."""

import shutil
from types import SimpleNamespace

import pytest
from support.kiln import CHARS, REPO, pairs

from tokenkiln.stages import code
from tokenkiln.stages.table import STAGES


@pytest.fixture
def library(tmp_path, monkeypatch):
    """A copy that is hashed in the place of the real one."""
    shutil.copytree(REPO / "tokenkiln", tmp_path / "installed/tokenkiln", ignore=shutil.ignore_patterns("__pycache__"))
    monkeypatch.setattr(code, "_INSTALLED", tmp_path / "installed")
    return tmp_path / "installed/tokenkiln"


def change(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new, 1))


@pytest.mark.parametrize(
    ("file", "old", "new", "stale"),
    [
        ("config/schema.py", "Every key", "Each key", set()),
        ("config/schema.py", "import dataclasses\n", "import dataclasses  # a comment\n\n\n", set()),
        ("util/terminal.py", "_EVERY_S = 10", "_EVERY_S = 5", set()),
        ("util/errors.py", "Did you mean", "Could it be", set()),
        ("stages/pack/run.py", "no training example is left", "nothing is left", set()),
        ("stages/pack/fitting.py", 'kind="stable"', 'kind="heapsort"', {"pack"}),
        ("stages/report/page/run.html.j2", "<body", "<body id=a", {"report"}),
    ],
)
def test_what_an_edit_to_the_library_makes_stale(kiln, library, file, old, new, stale):
    before = {name: code.stage_code(kiln.root, name) for name in STAGES}
    change(library / file, old, new)
    changed = {name for name in STAGES if code.stage_code(kiln.root, name) != before[name]}
    assert changed >= stale
    assert bool(changed) == bool(stale)
    assert "tokenizer" not in changed


@pytest.mark.parametrize(
    "imports", ["import helpers.deep as d", "from helpers import (\n    deep,\n)", "def f():\n    from . import near"]
)
def test_a_scripts_imports_are_followed_in_any_form(kiln, imports):
    kiln.write("stages/pack.py", imports)
    kiln.write("stages/near.py", "import helpers.deep")
    hashes = set()
    for value in (1, 2):
        kiln.write("helpers/deep.py", f"X = {value}")
        hashes.add(code.stage_code(kiln.root, "pack"))
    assert len(hashes) == 2


GENERATOR = """
class G:
    @staticmethod
    def make():
        return lambda ask: [{'tokens': ask.encode(WORD)} for _ in ask.prompts]

make = G.make
"""


@pytest.mark.parametrize(
    ("target", "file", "word_file"),
    [
        ("gen.G.make", "gen.py", "gen.py"),
        ("pkg.make", "pkg/__init__.py", "pkg/__init__.py"),
        ("a.b.make", "a/b.py", "w.py"),
    ],
)
def test_a_generators_code_is_hashed_however_it_is_named(kiln, target, file, word_file):
    params = {
        "tasks": {"k": {"path": kiln.write("k.jsonl", pairs(1))}},
        "models": {"m": {"tokenizer": {"char": True}, "generator": {"_target_": target}}},
    }
    plans = []
    for text in ("WORD = 'a'", "WORD = 'a'  # the same", "WORD = 'b'"):
        kiln.write(file, "from w import WORD" + GENERATOR)
        kiln.write(word_file, text + GENERATOR)
        plans.append(kiln.run(CHARS | params, "").plans["predict", "m-k"])
    assert plans[0] == plans[1] != plans[2]


def test_unfinished_and_cached_work_of_other_code_is_not_taken_up(kiln, tiny, library, monkeypatch, capsys):
    params = CHARS | {
        "sources": {"s": kiln.source(pairs(30))},
        "pack": {"seq_len": 32},
        "tasks": {"k": {"path": kiln.write("k.jsonl", pairs(2, 7000)), "max_new_tokens": 1}},
        "students": {"u": {"path": tiny, "args": {"max_steps": 3, "save_steps": 2}}},
    }
    monkeypatch.setattr("tokenkiln.engines.journal.Journal.remove", lambda _: None)
    keeping = SimpleNamespace(rmtree=lambda *_, **__: None, copymode=shutil.copymode)
    monkeypatch.setattr("tokenkiln.stages.train.run.shutil", keeping)
    signs = ("resuming from", "cache hit", "2 resumed")
    kiln.run(params)
    kiln.run(params)
    said = capsys.readouterr().out
    assert all(sign in said for sign in signs)
    change(library / "tokenization/tokenizer.py", "= 1000", "= 999")
    kiln.run(params)
    said = capsys.readouterr().out
    assert not any(sign in said for sign in signs)
