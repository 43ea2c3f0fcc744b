"""Students with their own sources, a teacher for each source, and a student that they start from."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support.architectures import build, plain_logits
from support.kiln import CHARS, pairs, tree
from support.models import load, save_tiny
from support.team import teammate
from trl.experimental.gkd import GKDTrainer

from tokenkiln import KilnError
from tokenkiln.training import loop
from tokenkiln.training.assign import Assigned
from tokenkiln.training.loss import sparse_kl

ARGS = {"args": {"max_steps": 2, "optim": "sgd", "learning_rate": 0.1}}
UNTRAINED = {"args": {"max_steps": 0}}


@pytest.fixture
def trained(monkeypatch):
    """The students whose weights are really trained, in order."""
    train, names = loop.train, []
    monkeypatch.setattr(loop, "train", lambda plan, *rest: names.append(plan.student) or train(plan, *rest))
    return names


def params(kiln, students, b=None, **more):
    sources = {"a": kiln.source(pairs(30)), "b": kiln.source(b or pairs(20, 100), name="b.jsonl")}
    return CHARS | {"sources": sources, "pack": {"seq_len": 80, "val_fraction": 0.2}, "students": students} | more


def weights(kiln, student):
    return load_file(kiln.data / "students" / student / "model/model.safetensors")


def assert_same_weights(first, second):
    torch.testing.assert_close(first, second, atol=1e-6, rtol=0)


@pytest.mark.parametrize("strategy", ["best_fit", "concat"])
def test_an_own_mix_is_the_pack_that_those_weights_would_give(kiln, tiny, strategy):
    both = params(kiln, {"u": {"path": tiny, "sources": {"b": 0.5, "a": 2}} | ARGS}, b=[*pairs(20, 100), *pairs(3)])
    both["pack"]["strategy"] = strategy
    ctx = kiln.run(both).ctx
    assigned = Assigned(kiln.data / "assigned/u")
    mix, own = assigned.open(assigned.manifest.mixes["u"], ctx), weights(kiln, "u")
    assert sum(file.stat().st_size for file in (kiln.data / "assigned/u").glob("*.bin")) == 32 * sum(
        len(mix.index(split)) for split in ("train", "val")
    )
    both["sources"]["a"]["weight"], both["sources"]["b"]["weight"], both["students"]["u"]["sources"] = 2, 0.5, None
    kiln.run(both)
    packed = np.fromfile(kiln.data / "packed/train.bin", "<u2")
    assert mix.tokens("train")[:].tolist() == packed.tolist()
    assert mix.tokens("train")[37:211].tolist() == packed[37:211].tolist()
    assert_same_weights(own, weights(kiln, "u"))


def test_a_source_with_weight_0_can_be_a_students_own_and_keeps_its_copies_of_another(kiln, tiny):
    both = params(
        kiln,
        {"u": {"path": tiny, "sources": ["b"], "teacher": "t"} | ARGS},
        b=pairs(30),
        teachers={"t": {"path": tiny}},
    )
    both["sources"]["b"]["weight"] = 0
    kiln.run(both)
    own = kiln.json("assigned/u/manifest.json")["mixes"]["u"]["layout"]["splits"]["train"]["examples"]
    assert own == kiln.json("packed/manifest.json")["splits"]["train"]["examples"]
    assert kiln.json("students/u/manifest.json")["teaching"]["share"] == 1


def test_two_mixes_are_measured_on_the_same_rows(kiln, tiny):
    students = {
        name: {"path": tiny, "sources": own} | UNTRAINED for name, own in {"u": ["a"], "v": {"b": 3}, "w": None}.items()
    }
    kiln.run(params(kiln, students), "tokenizer download generate format pack assign train report")
    first, *others = (kiln.json(f"students/{name}/metrics.json") for name in students)
    for metrics in others:
        assert metrics["val_loss"] == pytest.approx(first["val_loss"], abs=1e-5)
        assert metrics["val_loss_by_source"] == pytest.approx(first["val_loss_by_source"], abs=1e-5)
    assert "its own sources" in (kiln.data / "report/index.html").read_text()


@pytest.mark.slow
def test_a_student_is_trained_again_only_when_its_own_data_changes(kiln, tiny, trained):
    students = {"u": {"path": tiny, "sources": ["a"]} | ARGS}
    kiln.params(params(kiln, students))
    kiln.repro()
    before, model = kiln.json("students/u/metrics.json"), tree(kiln.data / "students/u/model")
    kiln.params(params(kiln, students, b=pairs(40, 100)))
    assert "train@u" in kiln.repro()  # to measure it on the new validation rows of b
    after = kiln.json("students/u/metrics.json")
    assert (trained, tree(kiln.data / "students/u/model")) == (["u"], model)
    assert after["val_loss_by_source"]["b"] != before["val_loss_by_source"]["b"]
    more = params(kiln, students, b=pairs(40, 100))
    more["sources"]["b"]["weight"] = 3
    kiln.params(more)
    assert "train@u" not in kiln.repro()
    kiln.write("rows.jsonl", pairs(31))
    kiln.repro()
    assert trained == ["u", "u"]


def test_each_source_has_its_own_teacher_or_none(kiln, tiny, tmp_path):
    other = save_tiny(tmp_path / "other", build(seed=1))
    teachers = {
        "t": {"path": tiny, "top_k": 4},
        "twin": {"path": tiny, "top_k": 4},
        "other": {"path": other, "top_k": 8},
    }
    named = {"one": "t", "twice": {"a": "t", "b": "twin"}, "routed": {"a": "t", "b": "other"}, "half": {"b": "other"}}
    kiln.run(
        params(kiln, {name: {"path": tiny, "teacher": own} | ARGS for name, own in named.items()}, teachers=teachers)
    )
    assert_same_weights(weights(kiln, "one"), weights(kiln, "twice"))
    assert not torch.equal(weights(kiln, "one")["model.norm.weight"], weights(kiln, "routed")["model.norm.weight"])
    items = list(kiln.ws.dataset("train", named["routed"], packed=False))
    for item in items:
        model, top = (load(tiny), 4) if item["sources"][0] == 0 else (load(other), 8)
        expected = plain_logits(model, item["input_ids"])[item["teacher_mask"].nonzero()[:, 0] - 1].argmax(1)
        assert item["teacher_ids"][:, 0].tolist() == expected.tolist()
        assert (item["teacher_logprobs"] > -np.inf).sum(1).unique().tolist() == [top]
    targets = [sum(int((item["labels"] != -100).sum()) for item in items if item["sources"][0] == n) for n in (0, 1)]
    assert kiln.json("students/half/manifest.json")["teaching"]["share"] == pytest.approx(
        targets[1] / sum(targets), abs=1e-5
    )


@pytest.mark.parametrize(
    ("first", "second", "is_adapter"),
    [
        (None, None, False),
        (None, {"r": 2}, False),
        ({"r": 2}, None, False),
        ({"r": 2}, {}, True),
        ({"r": 2}, {"r": 4}, False),
    ],
)
def test_a_student_starts_where_another_ended(kiln, tiny, first, second, is_adapter):
    students = {
        "same": {"from": "first", "lora": second} | UNTRAINED,
        "next": {"from": "first", "lora": second} | ARGS,
        "first": {"path": tiny, "lora": first} | ARGS,
    }
    kiln.run(params(kiln, students, tasks={"k": {"path": kiln.write("k.txt", "Say it once."), "score": "perplexity"}}))
    losses = {name: kiln.json(f"students/{name}/manifest.json") for name in students}
    assert losses["next"]["curve"][0]["val_loss"] == pytest.approx(losses["first"]["val_loss"], abs=1e-5)
    assert losses["next"]["val_loss"] < losses["first"]["val_loss"]
    assert (kiln.data / "students/next/model/adapter_config.json").exists() == is_adapter
    scores = {name: kiln.ws.metrics(name, "k")["bits_per_byte"] for name in students}
    assert scores["same"] == pytest.approx(scores["first"], abs=1e-4) != scores["next"]
    assert not list(kiln.data.glob(".work/resume/**/*.safetensors"))


def chain(kiln, tiny, first=0.1, last=0.1):
    def args(rate):
        return {"args": ARGS["args"] | {"learning_rate": rate}}

    students = {
        "c": {"from": "b"} | args(last),
        "b": {"from": "a", "sources": ["b"]} | ARGS,
        "a": {"path": "m"} | args(first),
    }
    shutil.copytree(tiny, kiln.root / "m", dirs_exist_ok=True)
    kiln.params(params(kiln, students))


@pytest.mark.slow
def test_an_edit_trains_that_step_and_those_after_it_in_any_order_of_stages(kiln, tiny, trained):
    chain(kiln, tiny)
    kiln.repro("train@c")
    assert (trained, (kiln.data / "students/a/manifest.json").exists()) == (["a", "b", "c"], False)
    kiln.repro()
    assert len(trained) == 3
    chain(kiln, tiny, last=0.2)
    assert {"train@a", "train@b"}.isdisjoint(kiln.repro())
    chain(kiln, tiny, first=0.2, last=0.2)
    assert "from b: from a: learning_rate: 0.1 → 0.2" in kiln.cli("status")
    kiln.repro()
    assert trained[3:] == ["c", "a", "b", "c"]
    assert not list(kiln.data.glob(".work/resume/**/*.safetensors"))


@pytest.mark.slow
def test_a_teammate_trains_only_the_step_that_they_edit(kiln, tiny, trained, tmp_path):
    chain(kiln, tiny)
    kiln.repro()
    other = teammate(kiln, tmp_path)
    chain(other, tiny, last=0.2)
    other.repro("train@c", pull=True)
    assert trained[3:] == ["c"]


@pytest.mark.parametrize(
    ("students", "message"),
    [
        ({"u": {"from": "v"}, "v": {"from": "u"}}, "students.u.from: u from v from u is a cycle"),
        ({"u": {"from": "u"}}, "u from u is a cycle"),
        ({"u": {"from": "w"}}, "students.u.from: .*w"),
        ({"u": {"from": 1}}, "students.u.from: must be text"),
        ({"u": {"from": "v", "path": "m"}, "v": {"path": "m"}}, "it starts from another student, so it takes no repo"),
        ({"u": {"path": "m", "sources": ["c"]}}, "students.u.sources: .*c"),
        ({"u": {"path": "m", "sources": {"a": -1}}}, "students.u.sources.a: must be at least 0"),
        ({"u": {"path": "m", "sources": []}}, "name a source with a weight above 0"),
        ({"u": {"path": "m", "sources": ["a"], "teacher": {"b": "t"}}}, "not among the student's sources"),
        ({"u": {"path": "m", "teacher": {"a": ["t", "hot"]}}}, "students.u.teacher.a: must be text"),
        ({"u": {"path": "m", "teacher": {"a": "t", "b": "hot"}}}, "different temperatures"),
        ({"u": {"path": "m", "teacher": {"a": "hot"}}}, "teachers.hot.sources leaves that source out"),
        ({"u": {"path": "m", "on_policy": {}}}, "on_policy: applies only with a teacher"),
        ({"u": {"path": "m", "teacher": "t", "beta": 0.3}}, "beta: applies only with divergence: jsd"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(kiln, tiny, students, message):
    shutil.copytree(tiny, kiln.root / "m")
    teachers = {"t": {"path": "m"}, "hot": {"path": "m", "temperature": 2, "sources": ["b"]}}
    with pytest.raises(KilnError, match=message):
        kiln.run(json.loads(json.dumps(params(kiln, students, teachers=teachers))), "")


@pytest.mark.parametrize(("beta", "expected"), [(0, 0.39606), (0.1, 0.03476), (0.5, 0.09112), (1, 0.36527)])
def test_jsd_equals_trls_on_full_rows(beta, expected):
    small = sparse_kl(
        torch.tensor([[0.2, 0.5, 0.3]]).log(), torch.arange(3)[None], torch.tensor([[0.6, 0.3, 0.1]]).log(), "jsd", beta
    )
    assert float(small) == pytest.approx(expected, abs=1e-5)
    torch.manual_seed(0)
    student, teacher = torch.randn(5, 11, requires_grad=True), 3 * torch.randn(5, 11)
    ours = sparse_kl(student, torch.arange(11).expand(5, -1), teacher.log_softmax(1), "jsd", beta).sum()
    theirs = GKDTrainer.generalized_jsd_loss(student[None], teacher[None], beta=beta, reduction="sum")
    torch.testing.assert_close(
        [ours, *torch.autograd.grad(ours, student)], [theirs, *torch.autograd.grad(theirs, student)]
    )
