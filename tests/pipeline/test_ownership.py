"""A stage deletes only what it wrote, under the real DVC."""

import shutil

import pytest
from support.kiln import CHARS, pairs, tree

pytestmark = pytest.mark.slow

SOURCE = {"format": "prompt_answer"}


def base(kiln):
    return CHARS | {"sources": {"s": kiln.source(pairs(9))}, "pack": {"seq_len": 64}}


@pytest.mark.parametrize(
    ("file", "params"),
    [
        ("data/raw/s/mine.jsonl", {"sources": {"s": SOURCE | {"path": "data/raw/s"}}}),
        ("data/raw/s/mine.jsonl", {"sources": {"s": SOURCE | {"path": "data/raw/*/*.jsonl"}}}),
        ("data/packed/mine.jsonl", {"sources": {"s": SOURCE | {"path": "link.jsonl"}}}),
        ("data/plans/mine.jsonl", {"sources": {"s": SOURCE | {"path": "data/plans/mine.jsonl"}}}),
        ("data/tasks/k/mine.jsonl", {"tasks": {"k": {"path": "data/tasks/k/mine.jsonl"}}}),
        ("data/tokenizer/tokenizer.json", {"tokenizer": {"path": "data/tokenizer"}}),
        (
            "data/students/u/model/model.safetensors",
            {
                "teachers": {"t": {"path": "data/students/u/model"}},
                "students": {"u": {"path": "data/students/u/model"}},
            },
        ),
    ],
)
def test_an_input_in_an_output_is_refused(kiln, file, params):
    kiln.write(file, pairs(3))
    (kiln.root / "link.jsonl").symlink_to(kiln.root / file)
    content = (kiln.root / file).read_bytes()
    kiln.params(base(kiln) | params)
    kiln.repro(ok=False)
    assert "which the pipeline clears" in kiln.output
    assert (kiln.root / file).read_bytes() == content


def test_other_files_and_links_in_outputs_stop_the_run_and_copies_outlive_it(kiln, tiny, tmp_path):
    params = base(kiln) | {"teachers": {"big": {"path": tiny, "top_k": 2}}}
    params["students"] = {"u": {"path": tiny, "args": {"max_steps": 0}}}
    kiln.params(params)
    kiln.repro()
    shutil.copytree(kiln.data / "students/u", kiln.data / "students/u_best")
    backup = tree(kiln.data / "students/u_best")

    for name in ("packed/notes.txt", "students/u/model/README.md", "report/deep/er.png"):
        kiln.write(f"data/{name}", "mine")
        kiln.repro(ok=False)
        assert f"{name.rpartition('/')[2]}, which no stage wrote" in kiln.output
        (kiln.data / name).unlink()
    kiln.write("data/packed/.DS_Store", "litter")
    (kiln.data / "students/u/manifest.json").unlink()  # as after `dvc pull data/students/u/model`
    kiln.repro()

    outside = shutil.move(kiln.data / "logits/big", tmp_path / "outside")
    (kiln.data / "logits/big").symlink_to(outside)
    stored = tree(outside)
    kiln.repro(ok=False)
    assert "data/logits/big is a link" in kiln.output

    kiln.write("data/students/u/notes.txt", "mine")
    kiln.params(params | {"teachers": {}, "students": {}})
    kiln.repro()
    assert (tree(outside), tree(kiln.data / "students/u_best")) == (stored, backup)
    assert list(tree(kiln.data / "students/u")) == ["notes.txt"]
    assert "0 with faults" in kiln.cli("verify")


def test_a_removed_name_is_pruned_unless_it_is_an_input_now(kiln):
    sources = {name: kiln.source(pairs(3)) for name in ("a", "b", "c")}
    kiln.run(CHARS | {"sources": sources})
    kiln.run(CHARS | {"sources": {"c": SOURCE | {"path": "data/raw/a/rows.jsonl"}}})
    assert sorted(path.name for path in (kiln.data / "raw").iterdir()) == [".keep", "a", "c"]


def test_a_glob_never_matches_our_outputs(kiln):
    kiln.write("data/raw/mine/rows.jsonl", pairs(3))
    shutil.rmtree(kiln.data / "sample")
    for path in ("**/*.jsonl", "data", "data/raw"):
        kiln.run(CHARS | {"sources": {"s": SOURCE | {"path": path}}})
        kiln.stage("download", "s", "sources.s.limit=2")
        kiln.run(CHARS | {"sources": {"s": SOURCE | {"path": path}}})
        assert len(kiln.ws.examples("s")) == 3


def test_clean_and_trial_runs_leave_the_users_files_in_scratch(kiln):
    mine = [kiln.write(f"data/scratch/{name}", pairs(3)) for name in ("rows.jsonl", "raw/x.jsonl", "packed/y.jsonl")]
    kiln.run(CHARS | {"sources": {"s": SOURCE | {"path": mine[1]}}})
    kiln.stage("pack", "pack.seq_len=32")
    assert (kiln.data / "scratch/packed/train.bin").exists()
    assert "the pipeline clears" in kiln.stage("pack", f"sources.s.path={mine[2]}", ok=False)
    kiln.cli("clean")
    assert sorted(f"data/scratch/{name}" for name in tree(kiln.data / "scratch")) == sorted(mine)


def test_a_backup_is_not_overwritten_by_a_new_name_and_an_edit_is_not_pruned(kiln):
    params = base(kiln)
    kiln.params(params)
    kiln.repro()
    backup = tree(shutil.copytree(kiln.data / "raw/s", kiln.data / "raw/best"))
    kiln.write("data/packed/notes.txt", "mine")
    kiln.params(params | {"sources": {"best": kiln.source(pairs(4), name="other.jsonl")}})
    kiln.repro(ok=False)
    assert "data/raw/best is a copy" in kiln.output
    assert "data/packed holds notes.txt" in kiln.output
    assert tree(kiln.data / "raw/best") == backup

    (kiln.data / "packed/notes.txt").unlink()
    kiln.write("data/raw/s/rows.jsonl", pairs(2))
    kiln.params(params | {"sources": {"other": kiln.source(pairs(4), name="other.jsonl")}})
    kiln.repro()
    assert (len(kiln.lines("raw/s/rows.jsonl")), (kiln.data / "formatted/s").exists()) == (2, False)
