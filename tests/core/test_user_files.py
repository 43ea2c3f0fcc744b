"""Which folders count as inputs of a user's code."""

import os
import shutil
from types import SimpleNamespace

import pytest

from tokenkiln.core.user_files import ReadWatcher, as_they_are, pin_reads, require_reads


@pytest.fixture
def ctx(tmp_path):
    return SimpleNamespace(root=tmp_path, work=tmp_path / "data/.work", scratch=False)


def list_rules(ctx, writes=False):
    watcher, folder = ReadWatcher(ctx, {}), ctx.root / "own/rules"
    with watcher.watching():
        os.makedirs(ctx.root / "logs", exist_ok=True)
        if not os.path.exists(folder) or os.listdir(folder):
            os.makedirs(folder, exist_ok=True)
        os.listdir(folder)
        if writes:
            (folder / "cached").write_text("x")
    return watcher.reads


@pytest.mark.parametrize("exists", [False, True])
def test_a_folder_that_is_made_and_listed_is_an_input(ctx, exists):
    if exists:
        (ctx.root / "own/rules/old").mkdir(parents=True)
    reads = list_rules(ctx)
    assert list(reads) == ["own/rules"]
    assert as_they_are(ctx, reads) == reads
    (ctx.root / "own/rules/new").touch()
    assert as_they_are(ctx, reads) != reads


def test_a_folder_that_is_made_and_filled_is_no_input(ctx):
    assert [list_rules(ctx, writes=True) for _ in range(2)] == [{}, {}]


def test_a_teammate_needs_no_empty_folder(ctx):
    pin_reads(ctx, "sources.s.check", list_rules(ctx))
    shutil.rmtree(ctx.root / "own")
    require_reads(ctx, "sources.s.check")
