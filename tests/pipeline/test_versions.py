"""A stage runs again when its version rises or the user's own code changes, and after no other change of code."""

import dataclasses
import os
import shutil
from types import SimpleNamespace

import pytest
from support import golden
from support.kiln import CHARS, Kiln, pairs

from tokenkiln.evaluation import predict, pretokenize
from tokenkiln.models.journal import Journal
from tokenkiln.pipeline.registry import STAGES
from tokenkiln.preparation.config import PackConfig
from tokenkiln.training import train


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """What each stage writes today. With TOKENKILN_UPDATE_GOLDEN set, it is stored for those whose version rose."""
    found = golden.run_all_stages(Kiln.create(tmp_path_factory.mktemp("golden")))
    if os.environ.get("TOKENKILN_UPDATE_GOLDEN"):
        golden.update(found)
    return found


def test_golden_output_changes_only_with_its_stages_version(outputs):
    stored, versions = golden.read()["stages"], {name: stage.version for name, stage in STAGES.items()}
    assert {name: entry["version"] for name, entry in stored.items()} == versions, "Run `make golden`."
    assert golden.changed_files(stored, outputs) == [], "Undo that change, or raise the stage's version."


def test_golden_output_shows_a_changed_mask_a_changed_number_and_a_new_file(outputs):
    stored = golden.read()["stages"]
    stored["format"]["files"]["formatted/chats/mask.bin"]["hash"] = "0"
    stored["predict"]["files"]["predictions/m/choose/predictions.jsonl"]["numbers"][0] += 0.02
    del stored["report"]["files"]["report/mix.csv"]
    assert [line.partition(":")[0] for line in golden.changed_files(stored, outputs)] == ["format", "predict", "report"]


def test_golden_defaults_stay():
    """A plan leaves defaults out. So a new default re-runs nothing, unless the stage's version rises with it."""
    stored, now = golden.read()["defaults"], golden.defaults()
    assert {key: now[key] for key in stored.keys() & now.keys() if now[key] != stored[key]} == {}


def plan_files(kiln, params):
    return kiln.run(CHARS | params, "").plan_files()


def changed(before, after):
    return {name.removeprefix("data/plans/") for name in before if before[name] != after[name]}


@pytest.fixture
def params(kiln, tiny):
    return {
        "sources": {"s": kiln.source(pairs(30))},
        "pack": {"seq_len": 32},
        "tasks": {"k": {"path": kiln.write("k.jsonl", pairs(2, 7000)), "max_new_tokens": 12}},
        "students": {"u": {"path": tiny, "args": {"max_steps": 3, "save_steps": 2}}},
    }


@pytest.mark.parametrize(
    ("stage", "stale"), [("pack", "pack.json"), ("format", "format/s.json"), ("train", "train/u.json")]
)
def test_a_higher_version_changes_only_that_stages_plans(kiln, params, monkeypatch, stage, stale):
    before = plan_files(kiln, params)
    monkeypatch.setitem(STAGES, stage, dataclasses.replace(STAGES[stage], version=99))
    assert changed(before, plan_files(kiln, params)) == {stale}


def test_a_new_key_at_its_default_changes_no_plan(kiln, params):
    plan = kiln.run(CHARS | params, "").plans["pack", ""]
    newer = dataclasses.make_dataclass("Newer", [("tidy", bool, False)], bases=(PackConfig,), frozen=True, kw_only=True)

    def stored(**keys):
        return STAGES["pack"].stored_plan(dataclasses.replace(plan, pack=newer(seq_len=32, **keys)), kiln.root)

    assert STAGES["pack"].stored_plan(plan, kiln.root) == stored() != stored(tidy=True)


def test_only_an_edit_to_a_scripts_code_changes_its_plans(kiln, params):
    before, script = plan_files(kiln, params), (kiln.root / "stages/predict.py").read_text()
    kiln.write("stages/predict.py", script.replace("Run one model", "Ask one model"))
    assert changed(before, plan_files(kiln, params)) == set()
    kiln.write("stages/predict.py", f"{script}\nprint(1)\n")
    assert changed(before, plan_files(kiln, params)) == {"predict/u-k.json", "score/u.json"}


@pytest.mark.parametrize(
    "imports", ["import helpers.deep as d", "from helpers import (\n    deep,\n)", "def f():\n    from . import near"]
)
def test_a_scripts_imports_are_followed_in_any_form(kiln, imports):
    kiln.write("stages/pack.py", imports)
    kiln.write("stages/near.py", "import helpers.deep")
    codes = []
    for text in ("progress(0)\n", "progress(0)\r\n", "progress(len(text))\n"):
        kiln.write("helpers/deep.py", text)
        codes.append(STAGES["pack"].code(kiln.root))
    assert codes[0] == codes[1] != codes[2]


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
    for text in ("WORD = say('a')", "WORD = say('a')", "WORD = say('b')"):
        kiln.write(file, "from w import WORD" + GENERATOR)
        kiln.write(word_file, text + GENERATOR)
        plans.append(kiln.run(CHARS | params, "").plans["predict", "m-k"])
    assert plans[0] == plans[1] != plans[2]


def test_unfinished_and_cached_work_of_another_version_is_not_taken_up(kiln, params, monkeypatch, capsys):
    monkeypatch.setattr(Journal, "remove", lambda *_, **__: None)
    keeping = SimpleNamespace(rmtree=lambda *_, **__: None, copymode=shutil.copymode)
    monkeypatch.setattr("tokenkiln.training.loop.shutil", keeping)
    signs = ("resuming from", "cache hit", "2 reused")
    kiln.run(CHARS | params)
    kiln.run(CHARS | params)
    said = capsys.readouterr().out
    assert all(sign in said for sign in signs)
    for module in (train, pretokenize, predict):
        monkeypatch.setattr(module, "STAGE", dataclasses.replace(module.STAGE, version=99))
    kiln.run(CHARS | params)
    said = capsys.readouterr().out
    assert not any(sign in said for sign in signs)
