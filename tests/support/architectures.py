"""Tiny random models, and the plain forward pass that results are compared with."""

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB = 99  # the character tokenizer's
_SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = _SHAPE | {"num_key_value_heads": 2, "max_position_embeddings": 512}
ARCHITECTURES = {
    "llama": ("llama", _GROUPED),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512}),
    "opt": ("opt", _SHAPE | {"ffn_dim": 48, "word_embed_proj_dim": 16}),
    "qwen3_moe": (
        "qwen3_moe",
        _GROUPED | {"head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    ),
    "gemma2": (
        "gemma2",
        _GROUPED | {"head_dim": 8, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0, "sliding_window": 8},
    ),
    "cohere": ("cohere", _GROUPED | {"logit_scale": 0.25}),
    "granite": ("granite", _GROUPED | {"logits_scaling": 4.0, "attention_multiplier": 0.5}),
    "sliding": ("mistral", _GROUPED | {"sliding_window": 24}),
    "alibi": ("bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 4}),
    "recurrent": ("mamba", {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
    "convolution": ("lfm2", _GROUPED | {"layer_types": ["conv", "full_attention"]}),
}


def build(name="llama", seed=0, **changes):
    kind, options = ARCHITECTURES[name]
    torch.manual_seed(seed)
    ids = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    # Weights large enough that a wrong mask or position changes the logits by far more than any tolerance.
    spread = {"init_std" if kind == "opt" else "initializer_range": 0.3}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **ids | spread | options | changes)).eval()


@torch.no_grad()
def plain_logits(model, tokens):
    return model(torch.tensor(np.asarray(tokens, np.int64), device=model.device)[None]).logits[0].float().cpu()


def plain_greedy(model, prompt, count, end=None):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + count and end not in tokens[len(prompt) :]:
        tokens.append(int(plain_logits(model, tokens)[-1].argmax()))
    return tokens[len(prompt) :]
