"""Each fault ends in a clear error or a correct resume, with nothing lost."""

import shutil
import signal
import sys
import time

import numpy as np
import pytest
from support.architectures import build
from support.kiln import CHARS, Kiln, pairs, tree
from support.models import save_tiny

from tokenkiln import KilnError
from tokenkiln.artifacts.folder import drafting
from tokenkiln.artifacts.site import Site
from tokenkiln.commands.verify import verify_workspace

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
# Dies by SIGKILL at the nth time that it renames something under data/ into place.
KILLED = """
import os, runpy, sys
left = int(sys.argv.pop(1))
def hook(event, args):
    global left
    notes = ("site.json", "hashes.json", "-setup")
    if event == "os.rename" and "/data/" in str(args[1]) and not str(args[1]).endswith(notes):
        left -= 1
        left or os.kill(os.getpid(), 9)
sys.addaudithook(hook)
runpy.run_module("stages." + sys.argv.pop(1), run_name="__main__")
"""
LIMITED = """
import resource, runpy, sys
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
runpy.run_module("stages." + sys.argv.pop(1), run_name="__main__")
"""


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny):
    kiln = Kiln.create(tmp_path_factory.mktemp("finished"))
    params = CHARS | {
        "sources": {"s": kiln.source(pairs(60))},
        "pack": {"seq_len": 64, "val_fraction": 0.2},
        "teachers": {"t": {"path": tiny, "top_k": 4, "shard_rows": 8}},
        "tasks": {"k": {"path": kiln.write("k.jsonl", pairs(4, 900)), "max_new_tokens": 3}},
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
    with copy.start(
        sys.executable, "-c", KILLED, {"logits": 4, "configure": 3}.get(name, 1), *stage.split()
    ) as process:
        said = process.communicate()[0]
    assert process.returncode == -signal.SIGKILL, said
    assert name == "configure" or not output.exists()
    copy.run(finished[1], name)
    assert tree(output) == whole
    resumed = {"logits": f"({len(whole) - 4} computed)", "train": "resuming from checkpoint-2", "predict": "4 resumed"}
    assert resumed.get(name, name) in capsys.readouterr().out


def test_format_workers_die_with_their_parent(kiln):
    import psutil

    kiln.run(
        CHARS | {"sources": {"s": kiln.source(pairs(1000) * 200)}, "runtime": {"workers": 3}}, "download tokenizer"
    )
    with kiln.start(sys.executable, "-m", "stages.format", "s") as process:
        while process.poll() is None and len(children := psutil.Process(process.pid).children()) < 2:
            time.sleep(0.05)
        process.kill()
        process.communicate(timeout=60)  # ends only once the workers have closed the pipe too
    assert process.returncode == -signal.SIGKILL
    assert children


@pytest.mark.parametrize("stage", ["download s", "format s", "pack", "logits t-s", "train u"])
def test_a_full_disk(finished, copy, stage):
    """A limit on file size fails writes as a full disk does, and needs no mount."""
    output = copy.data / OUTPUTS[stage]
    before = tree(output)
    assert "the disk is full" in copy.shell(sys.executable, "-B", "-c", LIMITED, *stage.split(), ok=False)
    assert tree(output) == before
    copy.run(finished[1], stage.split()[0])
    assert tree(output) == before


def test_a_flipped_cut_or_missing_file_is_always_noticed(copy, capsys):
    assert verify_workspace(copy.root, 0)
    files = [
        path for folder in list(OUTPUTS.values())[1:] for path in (copy.data / folder).rglob("*") if path.is_file()
    ]
    for path in (path for path in files if path.stat().st_size):
        content = path.read_bytes()
        middle = len(content) - 20 if path.name == "manifest.json" else len(content) // 2
        for damaged in (content[:middle] + bytes([content[middle] ^ 1]) + content[middle + 1 :], content[:-2], None):
            path.unlink() if damaged is None else path.write_bytes(damaged)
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
    files, manifest = tree(copy.data / folder), copy.json(f"{folder}/manifest.json")
    array = np.frombuffer(files[name], dtype).copy()
    array[0] = value
    with drafting(copy.data / folder, copy.root / "draft", manifest["kind"]) as draft:
        for file, content in (files | {name: array.tobytes()}).items():
            if file != "manifest.json":
                (draft.path / file).write_bytes(content)
        draft.manifest.update({key: value for key, value in manifest.items() if key not in ("files", "checksum")})
    assert not verify_workspace(copy.root, 0)
    assert fault in capsys.readouterr().out


def test_recomputing_finds_logits_of_another_model(finished, copy, tmp_path, capsys):
    assert verify_workspace(copy.root, 3)
    copy.params(finished[1] | {"teachers": {"t": {"path": save_tiny(tmp_path / "other", build(seed=7))}}})
    assert not verify_workspace(copy.root, 3)
    assert "differs from a plain forward pass" in capsys.readouterr().out


def test_two_runs_of_one_stage(copy):
    before = tree(copy.data / "packed")
    with Site(copy.root).lock("pack"):
        assert "another run is working on pack" in copy.stage("pack", ok=False)
        assert "another run" in copy.cli("clean", ok=False)
    assert tree(copy.data / "packed") == before


def test_no_artifact_holds_a_pickle_or_a_path(finished):
    kiln = finished[0]
    for folder in OUTPUTS.values():
        for name, content in tree(kiln.data / folder).items():
            assert not name.endswith((".pt", ".pkl", ".pth", "training_args.bin")), name
            assert str(kiln.root.parent).encode() not in content, name
