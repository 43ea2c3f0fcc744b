"""Variable-length attention in training, as far as a CPU can take it: a stand-in kernel, and fake tensors."""

import pytest
import torch
from support.architectures import VOCAB, build
from support.kernels import flash_stand_in
from support.training import arguments
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks.gpu_training import packed_batch
from tokenkiln import DistillationTrainer
from tokenkiln.models.inference import flash
from tokenkiln.models.inference.layers import Unsupported
from tokenkiln.training.chunked_loss import student_logits
from tokenkiln.training.tree_attention import TreeAttention

CPU = torch.device("cpu")


@pytest.fixture
def calls(monkeypatch):
    """The offsets of each call of the stand-in kernel, which the trainer now tries on a CPU too."""
    seen = []
    monkeypatch.setattr("tokenkiln.training.trainer.KERNEL_DEVICES", ("cpu",))
    monkeypatch.setattr(flash, "varlen_attn", lambda *a, **k: seen.append(a[3].tolist()) or flash_stand_in(*a, **k))
    return seen


@pytest.mark.parametrize("name", ["llama", "gemma3", "gemma4", "deepseek_v3", "llama4", "gemma3_vision"])
def test_gradients_equal_those_of_the_examples_one_at_a_time(calls, name):
    changes = {"attn_temperature_tuning": False} if name == "llama4" else {}
    model, batch = build(name, initializer_range=0.1, **changes), packed_batch(2, [21, 2, 11], VOCAB, 4)
    batch["input_ids"] = batch["input_ids"].where(batch["position_ids"] >= 9, batch["position_ids"] + 2)  # shared
    weights, ids, positions = list(model.parameters()), batch["input_ids"], batch["position_ids"]
    examples = ids.flatten().tensor_split((positions.flatten() == 0).nonzero()[1:, 0].tolist())
    expected = torch.cat([model(input_ids=each[None]).logits[0] for each in examples])
    attention = TreeAttention(model)
    attention.use_kernel(CPU, torch.float16)
    model.train().gradient_checkpointing_enable()
    with attention.over(batch) as forest:
        logits = student_logits(model, forest).flatten(0, 1)
        found = torch.autograd.grad(logits.sin().sum(), weights, materialize_grads=True)
    torch.testing.assert_close(logits, expected, atol=2e-2, rtol=0)
    wanted = torch.autograd.grad(expected.sin().sum(), weights, materialize_grads=True)
    found, wanted = (torch.cat([part.flatten() for part in parts]) for parts in (found, wanted))
    assert (found - wanted).norm() < 3e-2 * wanted.norm()
    assert calls[-1][-1] == forest["node_ids"].numel() < 68 - 27


def trainer_for(model, tmp_path, **options):
    batch = packed_batch(1, [5, 7], VOCAB, 4)
    return DistillationTrainer(model, arguments(tmp_path, **options), lambda _: batch, [{}], [{}])


def test_the_trainer_takes_the_kernel_and_gives_the_model_back_as_it_was(calls, tmp_path):
    model = build(initializer_range=0.1)
    expected = trainer_for(model, tmp_path).evaluate()["eval_loss"]
    trainer = trainer_for(model, tmp_path, bf16=True, gradient_checkpointing=True)
    calls.clear()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, abs=0.02)
    trainer.train()
    assert [(len(call), call[-1]) for call in calls] == [
        (3, 12)
    ] * 2 * 3  # in each layer: to evaluate, to train, and again in the backward pass
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize(
    ("name", "bf16", "why"),
    [
        ("llama", False, "no float32 form"),
        ("gemma2", True, "no capped scores"),
        ("gpt2", True, "dropout"),
    ],
)
def test_a_model_that_the_kernel_does_not_fit_attends_in_blocks(calls, tmp_path, capsys, name, bf16, why):
    assert trainer_for(build(name), tmp_path, bf16=bf16).tree_attention.kernel_dtype is None
    assert why in capsys.readouterr().err


def test_sinks_are_computed_in_blocks_since_the_kernel_would_not_train_them(calls):
    with pytest.raises(Unsupported, match="attention sinks"):
        TreeAttention(build("gpt_oss")).use_kernel(CPU, torch.bfloat16)


def test_a_kernel_with_wrong_gradients_is_not_used(calls, tmp_path, capsys, monkeypatch):
    def wrong(query, key, *rest, **options):
        return flash_stand_in(query, 2 * key - key.detach(), *rest, **options)

    monkeypatch.setattr(flash, "varlen_attn", wrong)
    assert trainer_for(build(), tmp_path, bf16=True).tree_attention.kernel_dtype is None
    assert "gradient is off by" in capsys.readouterr().err


def test_torchs_own_kernel_accepts_the_call_and_its_backward_pass():
    with FakeTensorMode():
        shapes = [(14, 4, 12), (14, 2, 12), (14, 2, 4)]
        inputs = [torch.empty(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
        offsets = torch.empty(3, dtype=torch.int32)
        output = flash.causal_kernel(*inputs, flash.Layout(offsets, offsets, 9, 9), 0.3, 5)[0]
        assert [part.shape for part in torch.autograd.grad(output.sum(), inputs)] == shapes
