"""Each fault ends in a clear error or a correct resume, with nothing lost."""

import shutil
import signal
import sys
import time

import numpy as np
import psutil
import pytest
from support import faults
from support.architectures import build
from support.kiln import CHARS, Kiln, pairs, tree
from support.models import save_tiny

from tokenkiln import KilnError
from tokenkiln.cli.verify import verify_workspace
from tokenkiln.core.artifact import draft_artifact
from tokenkiln.core.context import RunContext
from tokenkiln.preparation.records import Examples, Packed

pytestmark = pytest.mark.slow

EVERYTHING = "tokenizer download format task pack logits train pretokenize predict evaluate report"
OUTPUTS = {
    "configure": "plans",
    "tokenizer": "tokenizer",
    "download s": "raw/s",
    "format s": "formatted/s",
    "task k": "tasks/k",
    "pack": "packed",
    "logits t-s": "logits/t/s",
    "train u": "students/u",
    "pretokenize u-k": "prompts/u/k",
    "predict u-k": "predictions/u/k",
    "evaluate u-k": "eval/u/k",
    "report": "report",
}


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny):
    kiln = Kiln.create(tmp_path_factory.mktemp("finished"))
    params = CHARS | {
        "sources": {"s": kiln.source(pairs(60))},
        "pack": {"seq_len": 64, "val_fraction": 0.2},
        "teachers": {"t": {"path": tiny, "top_k": 4, "shard_rows": 8}},
        "tasks": {"k": {"path": kiln.write("k.jsonl", pairs(4, 900)), "max_new_tokens": 12}},
        "students": {"u": {"path": tiny, "teacher": "t", "args": {"max_steps": 4, "save_steps": 2}}},
    }
    kiln.run(params, EVERYTHING)
    return kiln, params


@pytest.fixture
def copy(finished, tmp_path):
    kiln = Kiln(shutil.copytree(finished[0].root, tmp_path / "copy"))
    kiln.run(finished[1], "")
    return kiln


@pytest.mark.parametrize("stage", OUTPUTS)
def test_kill_9_in_each_stage(finished, copy, stage, capsys):
    output, name = copy.data / OUTPUTS[stage], stage.split()[0]
    whole = tree(output)
    shutil.rmtree(output)
    renames = {"logits": 5, "configure": 3}.get(name, 1)
    code, said = faults.run_stage_with(copy, stage.split(), faults.kill_at_rename, renames)
    assert code == -signal.SIGKILL, said
    assert name == "configure" or not output.exists()
    assert name == "configure" or unfinished(copy)
    copy.run(finished[1], name)
    assert (tree(output), unfinished(copy)) == (whole, [])
    resumed = {"logits": f"({len(whole) - 5} computed)", "train": "resuming from checkpoint-2", "predict": "4 reused"}
    if name in resumed:
        assert resumed[name] in capsys.readouterr().out


def unfinished(kiln):
    return [*kiln.data.glob(".work/drafts/*"), *kiln.data.glob(".work/resume/*")]


def test_format_workers_die_with_their_parent(kiln):
    kiln.run(CHARS | {"sources": {"s": kiln.source(pairs(1000) * 70)}, "runtime": {"workers": 3}}, "download tokenizer")
    with kiln.start(sys.executable, "-m", "stages.format", "s") as process:
        parent = psutil.Process(process.pid)
        while len(workers := parent.children()) < 2:
            assert process.poll() is None, process.communicate()[0]
            time.sleep(0.005)
        parent.suspend()  # so that it cannot tell them to stop
        assert all(is_alive(worker) for worker in workers)
        parent.kill()
    deadline = time.monotonic() + 30
    while any(is_alive(worker) for worker in workers):
        assert time.monotonic() < deadline, "a worker outlived its parent"
        time.sleep(0.01)
    assert not (kiln.data / "formatted/s").exists()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("stage", ["download s", "format s", "pack", "logits t-s", "train u"])
def test_a_full_disk(finished, copy, stage):
    output = copy.data / OUTPUTS[stage]
    before = tree(output)
    code, said = faults.run_stage_with(copy, stage.split(), faults.limit_file_size, 1000)
    assert (code, "the disk is full" in said) == (1, True), said
    assert tree(output) == before
    copy.run(finished[1], stage.split()[0])
    assert tree(output) == before


def test_a_flipped_cut_or_missing_file_is_always_noticed(copy, capsys):
    assert verify_workspace(copy.root, 0)
    files = [
        path for folder in list(OUTPUTS.values())[1:] for path in (copy.data / folder).rglob("*") if path.is_file()
    ]
    for path in (path for path in files if path.read_bytes().strip() and path.name != ".keep"):
        content = path.read_bytes()
        middle = len(content) - 20 if path.name == "manifest.json" else len(content) // 2
        for damaged in (content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :], content[:-2], None):
            if damaged is None:
                path.unlink()
            else:
                path.write_bytes(damaged)
            assert not verify_workspace(copy.root, 0), path
        path.write_bytes(content)
    assert "FAULT data/packed" in capsys.readouterr().out


def test_readers_and_stages_refuse_damaged_input(finished, copy):
    for path in (copy.data / "packed/train.bin", copy.data / "formatted/s/tokens.bin"):
        path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(KilnError, match=r"train.bin is damaged"):
        copy.ws.dataset("train")
    with pytest.raises(KilnError, match=r"tokens.bin is damaged"):
        copy.run(finished[1], "logits")
    assert "FAULT data/packed" in copy.cli("verify", ok=False)


@pytest.mark.parametrize(
    ("folder", "name", "dtype", "value", "fault"),
    [
        ("formatted/s", "tokens.bin", "<u2", 999, "an id lies outside the vocabulary"),
        ("formatted/s", "mask.bin", "u1", 1, "starts with a target"),
        ("formatted/s", "offsets.bin", "<i8", 1, "disagree in length"),
        ("formatted/s", "tokens.bin", "<u2", 5, "belongs to other tokens"),
        ("packed", "train.bin", "<u2", 5, "differs from row"),
    ],
)
def test_verify_finds_wrong_content_under_right_checksums(copy, capsys, folder, name, dtype, value, fault):
    reader = Packed if folder == "packed" else Examples
    files, manifest = tree(copy.data / folder), reader(copy.data / folder).manifest
    array = np.frombuffer(files[name], dtype).copy()
    array[0] = value
    with draft_artifact(copy.data / folder, copy.root / "draft", manifest.kind) as draft:
        for file, content in (files | {name: array.tobytes()}).items():
            if file != "manifest.json":
                (draft.path / file).write_bytes(content)
        draft.manifest = manifest
    assert not verify_workspace(copy.root, 0)
    assert fault in capsys.readouterr().out


def test_recomputing_finds_logits_of_another_model(finished, copy, tmp_path, capsys):
    assert verify_workspace(copy.root, 3)
    copy.params(finished[1] | {"teachers": {"t": {"path": save_tiny(tmp_path / "other", build(seed=7))}}})
    assert not verify_workspace(copy.root, 3)
    assert "differs from a plain forward pass" in capsys.readouterr().out


def test_two_runs_of_one_stage(copy):
    before = tree(copy.data / "packed")
    with RunContext(copy.root).lock("pack"):
        assert "another run is working on pack" in copy.stage("pack", ok=False)
        assert "another run" in copy.cli("clean", ok=False)
    assert tree(copy.data / "packed") == before


def test_no_artifact_holds_a_pickle_or_a_path(finished):
    kiln = finished[0]
    for folder in OUTPUTS.values():
        for name, content in tree(kiln.data / folder).items():
            assert not name.endswith((".pt", ".pkl", ".pth", "training_args.bin")), name
            assert str(kiln.root.parent).encode() not in content, name
