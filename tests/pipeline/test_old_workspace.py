"""Workspaces that earlier releases made and ran, with their own scripts. tests/fixtures/README.md describes them."""

import re
import tarfile

import pytest
from support.kiln import REPO, Kiln, tree

from tokenkiln.cli.verify import verify_workspace
from tokenkiln.core.errors import KilnError
from tokenkiln.training.workspace import Workspace

pytestmark = pytest.mark.slow

SAME_BYTES = ("tokenizer", "raw", "generated", "formatted", "tasks", "packed", "logits", "prompts/m", "eval/m")


def unpack(name, folder, monkeypatch):
    with tarfile.open(REPO / f"tests/fixtures/{name}.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    kiln = Kiln(folder / "workspace")
    kiln.shell("git", "init", "--quiet")
    monkeypatch.setattr("tokenkiln.distill.logits._compute", lambda *_: pytest.fail("a teacher pass was repeated"))
    monkeypatch.setattr("tokenkiln.preparation.generate.complete_all", lambda *_: pytest.fail("a sample was repeated"))
    return kiln


def stored(kiln, folders=SAME_BYTES):
    return {f"{folder}/{name}": content for folder in folders for name, content in tree(kiln.data / folder).items()}


def changed(before, after):
    """The files that are gone or differ, apart from manifests, which may gain fields."""
    return [name for name in before if before[name] != after.get(name) and not name.endswith("manifest.json")]


def test_the_first_releases_workspace_is_told_to_upgrade_and_then_repeats_no_teacher_pass(tmp_path, monkeypatch):
    old = unpack("workspace_1", tmp_path, monkeypatch)
    assert verify_workspace(old.root, 0)
    before, scores = stored(old, ("tokenizer", "raw", "formatted", "packed", "logits")), old.ws.metrics("m", "k")
    assert "Run `tokenkiln init . --upgrade`" in old.shell("dvc", "repro", ok=False)
    assert "Run `tokenkiln init . --upgrade`" in old.shell("python", "-m", "stages.pack", ok=False)
    assert "Run `tokenkiln init . --upgrade`" in old.cli("status", ok=False)
    old.write("stages/mine.py", "import tokenkiln; print(len(tokenkiln.Workspace().examples('s')), 'examples')")
    assert " examples" in old.shell("python", "-m", "stages.mine")

    assert "had your edits" not in old.cli("init", ".", "--upgrade")
    assert (old.root / "stages/pack.py").read_bytes() == (REPO / "stages/pack.py").read_bytes()
    assert "predict@" not in (old.root / "dvc.lock").read_text()
    assert {"pack", "score@m", "score_student@u"} <= old.repro()
    assert changed(before, stored(old)) == []
    assert old.ws.metrics("m", "k") == scores
    assert verify_workspace(old.root, 0)


@pytest.mark.parametrize("upgrade", [False, True])
def test_the_second_releases_workspace_repeats_no_sample_and_no_teacher_pass(tmp_path, monkeypatch, upgrade):
    """No server is running, so the served teacher could not be asked again."""
    old = unpack("workspace_2", tmp_path, monkeypatch)
    assert verify_workspace(old.root, 0)
    old.cli("export", "merged", "--student", "u")
    # Its task's limit cannot hold the gold answers, which is refused. A higher one gives other predictions.
    params = (old.root / "params.yaml").read_text()
    old.write("params.yaml", re.sub(r"max_new_tokens: 2\b", "max_new_tokens: 12", params))
    before = stored(old, SAME_BYTES[:-1])
    if upgrade:
        assert "had your edits" not in old.cli("init", ".", "--upgrade")
    ran = old.repro()
    assert ("Run `tokenkiln init . --upgrade`" in old.output) != upgrade
    assert {"generate@g", "format@g", "train@u", "score@m" if upgrade else "predict@m-k"} <= ran
    # Samples are now in pieces, and drops have their tokens.
    assert changed(before, stored(old, SAME_BYTES[:-1])) == ["generated/g/answers.jsonl", "formatted/g/dropped.jsonl"]


def test_verify_off_holds_for_metrics_and_compare(tmp_path, monkeypatch):
    old = unpack("workspace_2", tmp_path, monkeypatch)
    for name, text, edited in (("metrics.json", '"n": 3', '"n": 4'), ("records.jsonl", "false", "true ")):
        path = old.data / "eval/m/k" / name
        path.write_text(path.read_text().replace(text, edited, 1))
    for read in (lambda ws: ws.metrics("m", "k"), lambda ws: ws.compare("m", "u", "k")):
        with pytest.raises(KilnError, match="checksum differs"):
            read(old.ws)
    trusting = Workspace(old.root, verify=False)
    assert trusting.metrics("m", "k")["n"] == 4
    assert trusting.compare("m", "u", "k")["difference"] == pytest.approx(1 / 3)
