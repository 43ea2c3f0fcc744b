"""A teacher never scores the same tokens twice, here or for a teammate."""

import shutil

import numpy as np
import pytest
from support.kiln import CHARS, Kiln, pairs, tree
from support.team import edit, teammate

from tokenkiln.cli.verify import verify_workspace
from tokenkiln.distill import logits as run
from tokenkiln.distill import sharding
from tokenkiln.distill.logits import _compute

pytestmark = pytest.mark.slow

LONG = "a_name_of_sixty_characters_" + "x" * 33


@pytest.fixture
def passes(monkeypatch):
    """The number of examples in each pass that a teacher makes."""
    counts, compute = [], _compute

    def counted(label, works, *rest):
        counts.append(sum(len(work.rows) for work in works))
        compute(label, works, *rest)

    monkeypatch.setattr(run, "_compute", counted)
    return counts


def start(kiln, tiny, **options):
    shutil.copytree(tiny, kiln.root / "m")
    teacher = {"path": "m", "shard_rows": 10, "store_dtype": "float32"} | options
    return CHARS | {"sources": {"s": kiln.source(pairs(120))}, "pack": {"seq_len": 64}, "teachers": {"t": teacher}}


def rename(group, old, new):
    return lambda params: params[group].update({new: params[group].pop(old)})


@pytest.mark.parametrize("elsewhere", [False, True])
def test_names_settings_and_stray_files_load_no_teacher(kiln, tiny, tmp_path, passes, elsewhere):
    kiln.params(start(kiln, tiny))
    kiln.repro()
    changes = [
        rename("teachers", "t", LONG),
        rename("sources", "s", LONG),
        lambda params: params["teachers"][LONG].update(top_k=4, min_prob=0.012, store_dtype="float16"),
    ]
    for number, change in enumerate(changes):
        if elsewhere:
            kiln = teammate(kiln, tmp_path / str(number), tmp_path / "remote")
        kiln.write("m/notes.txt", f"note {number}")
        kiln.write("m/generation_config.json", f'{{"top_k": {number + 1}}}')
        edit(kiln, change)
        kiln.repro(pull=elsewhere)
    assert passes == [120]
    assert verify_workspace(kiln.root, 3)

    if elsewhere:
        kiln = teammate(kiln, tmp_path / "last", tmp_path / "remote")
    halves = {"a": kiln.source(pairs(60), name="a.jsonl"), "b": kiln.source(pairs(60, 60), name="b.jsonl")}
    edit(kiln, lambda params: params.update(sources={LONG: halves["a"], "b": halves["b"]}))
    kiln.repro(pull=elsewhere)
    assert sum(passes[1:]) <= 40


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [
        ({}, {"top_k": 5}),
        ({"top_k": 30, "min_prob": 0.005}, {"top_k": 20, "min_prob": 0.012}),
        ({"positions": "all"}, {"positions": "targets", "store_dtype": "bfloat16"}),
        ({"top_k": 90}, {"top_k": 9, "dtype": "float32", "shard_rows": 30, "limit": 77}),
    ],
)
def test_rows_that_are_cut_down_equal_a_fresh_pass(kiln, tiny, tmp_path, passes, monkeypatch, stored, wanted):
    monkeypatch.setattr(sharding, "_MAX_ENTRIES", 9000)  # so that a wide row makes shorter shards
    params = start(kiln, tiny, **stored)
    kiln.run(params)
    params["teachers"]["t"] |= wanted
    kiln.run(params)
    assert passes == [120]
    fresh = Kiln.create(tmp_path / "fresh")
    fresh.run(start(fresh, tiny, **stored | wanted))
    cut, made = kiln.ws.teacher("t", "s"), fresh.ws.teacher("t", "s")
    assert list(cut.manifest.files) == list(made.manifest.files)
    assert cut.manifest.mass == pytest.approx(made.manifest.mass, abs=1e-4)
    for ours, theirs in zip(cut, made, strict=True):
        assert (ours.counts.tolist(), ours.flat_ids.tolist()) == (theirs.counts.tolist(), theirs.flat_ids.tolist())
        np.testing.assert_allclose(
            ours.flat_logprobs, theirs.flat_logprobs, atol=0.04 if "positions" in wanted else 1e-5
        )
        np.testing.assert_allclose([*ours.actual, ours.loss], [*theirs.actual, theirs.loss], atol=1e-5)


@pytest.mark.parametrize(
    "more", [{"top_k": 9}, {"min_prob": 0}, {"store_dtype": "float32"}, {"temperature": 2}, {"edition": 2}]
)
def test_rows_that_hold_too_little_are_not_used(kiln, tiny, passes, more):
    params = start(kiln, tiny, top_k=8, min_prob=0.001, store_dtype="float16", limit=5)
    kiln.run(params)
    params["teachers"]["t"] |= more
    kiln.run(params)
    assert passes == [5, 5]


def test_a_source_of_weight_0_is_left_out_and_only_a_teachers_own_students_are_trained_again(kiln, tiny, passes):
    params = start(kiln, tiny, limit=5)
    params["sources"]["off"] = kiln.source(pairs(3, 500), name="off.jsonl", weight=0)
    student = {"path": "m", "args": {"max_steps": 0}}
    kiln.params(params | {"students": {"plain": student, "taught": student | {"teacher": "t"}}})
    kiln.repro()
    assert passes == [5]
    edit(kiln, lambda params: params["teachers"].update(other={"path": "m", "sources": ["off"]}))
    assert not any(stage.startswith("train") for stage in kiln.repro())
    assert passes == [5, 3]
    edit(kiln, lambda params: params["teachers"]["t"].update(top_k=3))
    assert {stage for stage in kiln.repro() if stage.startswith("train")} == {"train@taught"}


def test_a_remote_that_cannot_be_reached_stops_the_stage(kiln, tiny, tmp_path, passes):
    kiln.params(start(kiln, tiny))
    kiln.repro()
    other = teammate(kiln, tmp_path)
    shutil.move(tmp_path / "remote", tmp_path / "unmounted")
    other.repro(ok=False)
    assert "set TOKENKILN_REUSE=local" in other.output
    assert passes == [120]
    other.env["TOKENKILN_REUSE"] = "local"
    other.repro()
    assert tree(other.data / "logits") == tree(kiln.data / "logits")


def test_a_new_teammate_finds_shards_that_dvc_lock_no_longer_names(kiln, tiny, tmp_path, passes):
    kiln.params(start(kiln, tiny))
    kiln.repro()
    teammate(kiln, tmp_path / "first", tmp_path / "remote")
    edit(kiln, lambda params: params["teachers"]["t"].update(sources=[]))
    kiln.repro()
    other = teammate(kiln, tmp_path / "second", tmp_path / "remote")
    edit(other, lambda params: params["teachers"]["t"].update(sources=["s"], top_k=7))
    other.repro(pull=True)
    assert passes == [120]


def test_an_empty_remote_may_be_a_share_that_is_not_mounted(kiln, tiny, tmp_path, passes):
    kiln.params(start(kiln, tiny))
    kiln.repro()
    other = teammate(kiln, tmp_path)
    shutil.rmtree(tmp_path / "remote")
    (tmp_path / "remote").mkdir()
    edit(other, rename("teachers", "t", "u"))
    other.repro(ok=False)
    assert ("it is empty or absent" in other.output, passes) == (True, [120])


def test_an_absent_teacher_is_named_with_its_folder(kiln, tiny):
    params = start(kiln, tiny)
    kiln.run(params, "tokenizer download format")
    shutil.rmtree(kiln.root / "m")
    kiln.run(params, "")
    assert f"{kiln.root}/m/" in kiln.stage("logits", "t-s", ok=False)
