"""Damage in data/, in DVC's cache and on the remote is found, and mended from whichever copy is good."""

import os
import subprocess
import sys

import pytest
from support.kiln import CHARS, pairs, tree
from support.team import teammate

from tokenkiln.core.dvc_store import file_md5

pytestmark = pytest.mark.slow


def truncate(*paths):
    for path in paths:
        path.chmod(0o644)
        os.truncate(path, path.stat().st_size // 2)
        path.chmod(0o444)


def stored(top, md5):
    return top / "files/md5" / md5[:2] / md5[2:]


@pytest.mark.parametrize("good", ["data", "cache", "remote", None])
def test_one_good_copy_mends_the_others(kiln, tiny, tmp_path, good):
    kiln.params(CHARS | {"sources": {"s": kiln.source(pairs(40))}, "teachers": {"t": {"path": tiny, "shard_rows": 8}}})
    kiln.repro()
    teammate(kiln, tmp_path)
    shard = next(kiln.data.glob("logits/t/s/*.safetensors"))
    whole, md5 = tree(shard.parent), file_md5(shard)
    copies = {"data": shard, "cache": stored(kiln.root / ".dvc/cache", md5), "remote": stored(tmp_path / "remote", md5)}
    truncate(*(path for place, path in copies.items() if place != good))
    assert (f"DVC's cache: its copy of data/logits/t/s/{shard.name}" in kiln.cli("verify", ok=False)) == (
        good != "cache"
    )
    said = kiln.cli("verify", "--repair", ok=bool(good))
    if not good:
        assert "Run `dvc repro`" in said
        assert "--repair" not in said[said.index("FAULT") :]
        kiln.repro()
        assert "(1 computed)" in kiln.output
        kiln.cli("verify", "--repair")
    assert [file_md5(path) for path in copies.values()] == [md5] * 3
    assert (tree(shard.parent), kiln.repro()) == (whole, set())


def test_damage_on_the_remote_alone_is_mended(kiln, tmp_path):
    kiln.params(CHARS | {"sources": {"s": kiln.source(pairs(9))}})
    kiln.repro()
    teammate(kiln, tmp_path)
    whole = tree(tmp_path / "remote/files")
    truncate(stored(tmp_path / "remote", file_md5(kiln.data / "packed/train.bin")))
    truncate(next(tmp_path.glob("remote/files/md5/*/*.dir")))
    assert kiln.cli("verify", "--repair").count("on the remote") == 2
    assert tree(tmp_path / "remote/files") == whole


def test_lists_of_files_manifests_and_our_own_notes(kiln):
    kiln.params(CHARS | {"sources": {"s": kiln.source(pairs(9))}})
    kiln.repro()
    whole = tree(kiln.data / "packed")
    truncate(*kiln.root.glob(".dvc/cache/files/md5/*/*.dir"))
    kiln.cli("verify", "--repair")
    truncate(kiln.data / "packed/manifest.json", kiln.data / "packed/train.bin")
    kiln.cli("verify", "--repair")
    for note in kiln.data.glob(".work/*.json"):
        note.write_bytes(b"")
    assert "Run `dvc repro`" in kiln.stage("pack", ok=False)
    assert (kiln.repro(), tree(kiln.data / "packed")) == (set(), whole)


def test_a_closed_pipe_is_no_success(kiln):
    kiln.params(CHARS)
    reader, writer = os.pipe()
    os.close(reader)
    ended = subprocess.run(
        [sys.executable, "-m", "stages.configure"], cwd=kiln.root, stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (ended.returncode, ended.stderr) == (141, b"")
