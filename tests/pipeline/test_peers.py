"""Against the real lm-eval, and axolotl's loss, which `make peers` installs."""

import importlib.util
import json
import sys
import types
from pathlib import Path

import datasets
import pytest
import torch
from support.architectures import build
from support.kiln import CHARS, pairs

pytestmark = pytest.mark.peers


def installed(name):
    spec = importlib.util.find_spec(name)
    if not spec:
        pytest.skip(f"{name} is not installed: run `make peers`")
    return Path(spec.origin).parent


@pytest.fixture
def axolotl_loss(monkeypatch):
    """The loss that axolotl's trainer uses, loaded without the rest of axolotl. Its base class adds nothing it uses."""
    folder = installed("axolotl") / "integrations/kd"
    base = types.SimpleNamespace(LigerFusedLinearDistillationBase=torch.autograd.Function)
    monkeypatch.setitem(sys.modules, "liger_kernel.chunked_loss.fused_linear_distillation", base)
    for name, file in (("utils", "utils.py"), ("kernels.liger", "kernels/liger.py")):
        spec = importlib.util.spec_from_file_location(f"axolotl.integrations.kd.{name}", folder / file)
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, spec.name, module)
        spec.loader.exec_module(module)
    return module.LigerFusedLinearKLTopKLogprobLoss(
        weight_hard_loss=0.0, weight_soft_loss=1.0, compiled=False, compute_ce_loss=False
    )


def test_axolotls_loss_is_least_for_the_teacher_itself(kiln, tiny, axolotl_loss):
    kiln.run(
        CHARS
        | {
            "sources": {"s": kiln.source(pairs(8))},
            "teachers": {"t": {"path": tiny, "top_k": 8, "store_dtype": "float32"}},
        }
    )
    kiln.cli("export", "out", "--format", "axolotl", "--teacher", "t")
    model = build()
    for row in datasets.load_from_disk(kiln.root / "out"):
        hidden = model.model(torch.tensor([row["input_ids"]])).last_hidden_state.detach().requires_grad_()
        columns = [
            torch.tensor([row[name]]) for name in ("target_token_ids", "target_logprobs", "target_mask", "labels")
        ]
        aligned, early, late = (
            axolotl_loss(model.lm_head.weight, hidden.roll(shift, 1), *columns) for shift in (0, 1, -1)
        )
        assert abs(aligned.item()) < 1e-4
        assert torch.autograd.grad(aligned, hidden)[0].abs().max() < 1e-4
        assert min(early.item(), late.item()) > 0.5


@pytest.mark.parametrize(
    ("preset", "theirs", "file"),
    [
        ("gsm8k", "gsm8k", "gsm8k_test.jsonl"),
        ("lambada", "lambada_openai", "lambada_openai_test.jsonl"),
        ("truthfulqa_mc1", "truthfulqa_mc1", "truthfulqa_mc_task.json"),
    ],
)
@pytest.mark.slow
def test_presets_build_lm_evals_prompts(kiln, shared, preset, theirs, file):
    from benchmarks.evaluation import lm_eval_requests

    text = (shared / "eval" / file).read_text(encoding="utf-8")
    rows = (json.loads(text) if file.endswith(".json") else [json.loads(line) for line in text.splitlines()])[:25]
    task = {
        "preset": preset,
        "path": kiln.write("a.jsonl", rows[:20]),
        "fewshot_from": {"path": kiln.write("b.jsonl", rows[20:])},
    }
    gpt2 = {"repo": "openai-community/gpt2"}
    kiln.run(
        {"tokenizer": gpt2, "tasks": {"k": task | {"fewshot_sampler": "first"}}, "models": {"m": gpt2}},
        "tokenizer task pretokenize",
    )
    if preset == "truthfulqa_mc1":
        rows = [{"question": row["question"], "mc1_targets": {"choices": list(row["mc1_targets"])}} for row in rows]
    ws = kiln.ws
    ours = [
        ws.decode([*prompt.input_ids, *ending])
        for prompt in ws.prompts("m", "k")
        for ending in prompt.continuations or [[]]
    ]
    requests = lm_eval_requests(theirs, rows[:20], rows[20:])
    assert ours == ["".join(part for part in request.args if isinstance(part, str)) for request in requests]
