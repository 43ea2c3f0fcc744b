"""The recipes of docs/contributing.md, applied to a copy of the code and run by the real DVC."""

import re
import shutil
import sys

import pytest
from support.kiln import REPO, Kiln

pytestmark = pytest.mark.slow

BLOCK = re.compile(r"```(python|diff|yaml)\n(?:#|---) (\S+)\n(.*?)```", re.DOTALL)


def patched(text, diff):
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] in kinds) for kinds in (" -", " +"))
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    return text


def test_the_recipes_add_a_key_a_format_a_scorer_a_loss_and_a_stage(tmp_path, tiny):
    code = tmp_path / "code"
    for folder in ("tokenkiln", "stages", "conf", "data/sample"):
        shutil.copytree(REPO / folder, code / folder)
    shutil.copy(REPO / "dvc.yaml", code)
    for kind, name, content in BLOCK.findall((REPO / "docs/contributing.md").read_text()):
        (code / name).write_text(patched((code / name).read_text(), content) if kind == "diff" else content)

    kiln = Kiln(tmp_path / "workspace")
    kiln.write("words.csv", "source,target\nskipped,row\nun,one\ndeux,two\n")
    shutil.copytree(tiny, kiln.root / "model")
    kiln.env = {"PYTHONPATH": f"{code}:{REPO / 'tests/support/startup'}"}
    kiln.shell(sys.executable, "-c", "from tokenkiln.cli.main import main; main()", "init", ".")
    assert {"count@words", "train@tuned", "report"} <= kiln.real_repro()

    assert (kiln.data / "counts/words/count.txt").read_text() == "2"
    assert kiln.json("formatted/words/manifest.json")["dropped"] == {"skipped": 1}
    assert "Translate this.\n\nun" in kiln.texts("words")[0]
    assert kiln.json("plans/train/tuned.json")["plan"]["training"]["divergence"] == "total_variation"
    assert kiln.json("students/tuned/metrics.json")["steps"] == 2
    records = kiln.lines("eval/tuned/quiz/records.jsonl")
    assert [record["correct"] for record in records] == [record["answer"] in record["prediction"] for record in records]
    assert kiln.json("eval/tuned/quiz/manifest.json")["score"] == "contains"
