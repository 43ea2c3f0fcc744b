"""A 4-bit student's layers stay in the form through which gradients pass."""

import pytest
from support.training import prepare

pytestmark = pytest.mark.peers


def test_the_first_layers_adapter_is_trained(kiln, tiny):
    pytest.importorskip("bitsandbytes")
    from safetensors.torch import load_file

    prepare(kiln, tiny, students={"u": {"path": tiny, "lora": {"quantize": "4bit"}, "args": {"max_steps": 1}}})
    weights = load_file(kiln.data / "students/u/model/adapter_model.safetensors")
    assert all(weight.any() for name, weight in weights.items() if "lora_B" in name)
