"""A workspace that the first release made and ran, with its own scripts. tests/fixtures/README.md describes it."""

import re
import sys
import tarfile

import pytest
from support.kiln import REPO, Kiln, tree

from tokenkiln.commands.verify import verify_workspace

SAME_BYTES = ("tokenizer", "raw", "formatted", "tasks", "packed", "logits", "prompts/m")


@pytest.fixture
def old(tmp_path, monkeypatch):
    with tarfile.open(REPO / "tests/fixtures/workspace_1.tar.gz") as archive:
        archive.extractall(tmp_path, filter="data")
    kiln = Kiln(tmp_path / "workspace")
    kiln.shell("git", "init", "--quiet")
    monkeypatch.setattr("tokenkiln.stages.logits.run._compute", lambda *_: pytest.fail("the teacher pass was repeated"))
    return kiln


def stored(kiln):
    files = {f"{folder}/{name}": content for folder in SAME_BYTES for name, content in tree(kiln.data / folder).items()}
    del files["formatted/s/manifest.json"], files["logits/t/s/manifest.json"]  # they have gained fields
    return files


def test_it_runs_unchanged_and_after_an_upgrade_with_no_teacher_pass(old):
    before, scores = stored(old), old.ws.metrics("m", "k")
    assert "from tokenkiln.pack.run import pack" in (old.root / "stages/pack.py").read_text()
    ran = old.repro()
    assert {"format@s", "pack", "train@u", "predict@m-k", "evaluate_student@u-k", "report"} <= ran
    assert stored(old) == before
    assert old.ws.metrics("m", "k") == scores
    assert old.cli("status") == "Everything is up to date.\n"
    assert "(0 computed)" in old.stage("logits", "t-s")

    assert "had your edits" not in old.cli("init", ".", "--upgrade")
    assert (old.root / "stages/pack.py").read_bytes() == (REPO / "stages/pack.py").read_bytes()
    assert "predict@" not in (old.root / "dvc.lock").read_text()
    assert {"pack", "score@m", "score_student@u"} <= old.repro()
    assert (stored(old), old.ws.metrics("m", "k")) == (before, scores)
    assert verify_workspace(old.root, 0)


def test_its_scripts_imports_work_in_a_fresh_interpreter(old):
    scripts = "".join(script.read_text() for script in (old.root / "stages").glob("*.py"))
    imports = sorted(set(re.findall(r"^from tokenkiln.*", scripts, re.MULTILINE)))
    assert len(imports) > 20
    old.shell(sys.executable, "-c", "\n".join(imports))


def test_a_users_own_function_in_an_old_script_still_runs(old):
    script = (old.root / "stages/pack.py").read_text()
    own = 'run("pack", PackPlan, lambda plan, site: print("mine", plan.pack.seq_len) or pack(plan, site))'
    old.write("stages/pack.py", script.replace('run("pack", PackPlan, pack)', own))
    old.repro("pack")
    assert "mine 64" in old.output
