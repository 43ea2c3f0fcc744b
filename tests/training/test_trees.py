"""Examples that share a prefix are trained as a tree, with the gradients of the separate examples."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from support.architectures import build
from support.kiln import CHARS, pairs
from support.training import arguments
from torch.nn.functional import cross_entropy
from torch.nn.utils import parameters_to_vector

from tokenkiln import DistillationTrainer, distillation_loss
from tokenkiln.training.chunked_loss import StudentPass
from tokenkiln.training.loss import Objective
from tokenkiln.training.tree_attention import TreeAttention

ONE_STEP = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}  # so that the step is the gradient


def passages(kiln, count=6, tiny=None, **source):
    rows = [
        {
            "context": f"{n}: a kiln dries its clay slowly. " * 3,
            "prompts": ["A?", "Ab?", "C?", "D?"],
            "responses": ["x", "yy", "z", "w"],
        }
        for n in range(count)
    ]
    sources = {"s": kiln.source(rows, "context_qa", **source), "plain": kiln.source(pairs(5), name="plain.jsonl")}
    teachers = {"t": {"path": tiny, "top_k": 8}} if tiny else {}
    kiln.run(CHARS | {"sources": sources, "pack": {"seq_len": 256, "val_fraction": 0}, "teachers": teachers})
    return kiln.ws


def gradient(model, loss):
    return parameters_to_vector(torch.autograd.grad(loss, trained(model), materialize_grads=True))


def trained(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def count_tokens(model):
    sizes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, given: sizes.append(given[0].numel()))
    return sizes


@pytest.mark.parametrize(
    ("name", "lora", "checkpointing"),
    [
        ("llama", False, False),
        ("llama", True, True),
        ("sliding", False, True),
        ("gemma2", False, False),
        ("gpt_oss", True, False),
    ],
)
def test_a_step_has_the_gradient_of_the_separate_examples(kiln, tiny, tmp_path, name, lora, checkpointing):
    ws, model = passages(kiln, tiny=tiny), build(name, initializer_range=0.1)
    model.config.router_aux_loss_coef = model.router_aux_loss_coef = 0.0
    if lora:
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False))
    single, packed = ws.dataset("train", "t", packed=False), ws.dataset("train", "t")
    targets = sum(int((item["labels"] != -100).sum()) for item in single)
    losses = [
        distillation_loss(model(item["input_ids"][None]).logits, single.collate([item]), num_items=targets)
        for item in single
    ]
    expected, before = gradient(model, sum(losses)), parameters_to_vector(trained(model)).detach()
    options = ONE_STEP | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": len(packed)}
    trainer = DistillationTrainer(
        model, arguments(tmp_path, gradient_checkpointing=checkpointing, **options), train_dataset=packed
    )
    sizes = count_tokens(model)
    trainer.train()
    torch.testing.assert_close(before - parameters_to_vector(trained(model)), expected, atol=1e-5, rtol=0)
    assert sum(sizes) < 0.35 * sum(len(item["input_ids"]) for item in single)


def test_the_balancing_loss_counts_a_shared_token_for_each_of_its_examples(kiln):
    data, model = passages(kiln).dataset("train", packed=False), build("qwen3_moe", router_aux_loss_coef=1.0).train()
    batch, student_pass = data.collate([data[i] for i in range(12)]), StudentPass(model)
    expected = gradient(model, student_pass(model, batch, Objective(0), None).loss)
    with TreeAttention(model).over(batch) as forest:
        found = gradient(model, student_pass(model, forest, Objective(0), None).loss)
    assert forest["node_ids"].numel() < batch["attention_mask"].sum()
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@settings(max_examples=15)
@given(st.lists(st.lists(st.integers(2, 4), min_size=2, max_size=14), min_size=1, max_size=6))
def test_any_examples_give_their_own_gradients_also_past_a_window(examples):
    model = build("sliding", initializer_range=0.1)
    ids, positions = (
        torch.tensor(np.concatenate(examples))[None],
        torch.cat([torch.arange(len(e)) for e in examples])[None],
    )
    logits = torch.cat([model(torch.tensor([example])).logits[0, :-1] for example in examples])
    expected = gradient(model, cross_entropy(logits, ids[positions > 0]))
    student_pass = StudentPass(model)
    with TreeAttention(model).over(
        {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
    ) as forest:
        found = gradient(model, student_pass(model, forest, Objective(0), None).loss)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("weight", [1, 2])
def test_a_family_shares_a_row_in_no_more_rows_than_the_pack_has(kiln, weight):
    data = passages(kiln, count=12, weight=weight).dataset("train")

    def examples(rows):
        return [
            [
                tuple(row["input_ids"][a:b].tolist())
                for a, b in zip(row["boundaries"], row["boundaries"][1:], strict=False)
            ]
            for row in rows
        ]

    regrouped = data.in_families()
    rows = examples(regrouped[i] for i in range(len(regrouped)))
    assert sorted(each for row in rows for each in row) == sorted(each for row in examples(data) for each in row)
    assert len(rows) <= len(data)
    families = [[each for each in row if len(each) > 90] for row in rows]
    assert [(len(set(family)), len({each[:3] for each in family})) for family in families if family] == [
        (4, 1)
    ] * 12 * weight


def test_examples_that_share_little_keep_the_packs_rows(kiln):
    kiln.run(CHARS | {"sources": {"s": kiln.source(pairs(60), system="Be brief, and be right, always.")}})
    data = kiln.ws.dataset("train")
    assert data.in_families() is data


@pytest.mark.parametrize(
    ("name", "said"), [("qwen3_5", "no shared prefix, since it has recurrent"), ("llama4", "prefixes are not shared")]
)
def test_other_models_fall_back_and_say_so(kiln, tmp_path, capsys, name, said):
    data, model = (
        passages(kiln, count=2).dataset("train"),
        build(name, **({"floor_scale": 8192} if name == "llama4" else {})),
    )
    before = copy.deepcopy(model.state_dict())
    trainer = DistillationTrainer(model, arguments(tmp_path), train_dataset=data)
    trainer.train()
    assert (trainer.tree_attention, said in capsys.readouterr().err) == (None, True)
    assert any(not torch.equal(weight, before[key]) for key, weight in model.state_dict().items())
