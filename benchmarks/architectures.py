"""Tiny random models of each kind that the routes treat differently, for the tests and the GPU check."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

VOCAB = 99  # the character tokenizer's
WINDOW = 8

_SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = _SHAPE | {"num_key_value_heads": 2, "max_position_embeddings": 512}
_HEADS = _GROUPED | {"head_dim": 8}
_ALTERNATING = _HEADS | {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LATENT = _GROUPED | _EXPERTS | {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8, "v_head_dim": 4}
_LATENT |= {"qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "n_routed_experts": 4, "first_k_dense_replace": 1}
_DELTA = _HEADS | {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8}
_DELTA |= {"linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_GEMMA4 = _ALTERNATING | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA4 |= {"global_head_dim": 16, "num_kv_shared_layers": 2, "final_logit_softcapping": 4.0}
_GEMMA4 |= {"vocab_size_per_layer_input": VOCAB, "hidden_size_per_layer_input": 8}
_LLAMA4 = _HEADS | {"attention_chunk_size": WINDOW, "no_rope_layers": [1, 0], "floor_scale": 6, "attn_scale": 0.5}
_LLAMA4 |= {"num_local_experts": 2, "intermediate_size_mlp": 48}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 16}
_LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [3.0] * 4}
_SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}

# name → transformers' model type, and its settings
ARCHITECTURES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", _GROUPED),
    "gpt2": ("gpt2", {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512}),
    "opt": ("opt", _SHAPE | {"ffn_dim": 48, "word_embed_proj_dim": 16}),
    "qwen3_moe": ("qwen3_moe", _HEADS | _EXPERTS | {"num_experts": 4}),
    "cohere": ("cohere", _GROUPED | {"logit_scale": 0.25}),
    "granite": ("granite", _GROUPED | {"logits_scaling": 4.0, "attention_multiplier": 0.5}),
    "sliding": ("mistral", _GROUPED | {"sliding_window": 24}),
    "ministral3": ("ministral3", _HEADS | {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.5}}),
    "longrope": ("phi3", _GROUPED | {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 32}),
    "gemma2": ("gemma2", _ALTERNATING | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0}),
    "gemma3": ("gemma3_text", _ALTERNATING | {"query_pre_attn_scalar": 8}),
    "gemma4": ("gemma4_text", _GEMMA4),
    "gpt_oss": ("gpt_oss", _ALTERNATING | {"num_local_experts": 4, "num_experts_per_tok": 2, "rope_parameters": _YARN}),
    "deepseek_v2": ("deepseek_v2", _LATENT),
    "deepseek_v3": ("deepseek_v3", _LATENT | {"n_group": 1, "topk_group": 1}),
    "llama4": ("llama4_text", _LLAMA4),
    "alibi": ("bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 4}),
    "recurrent": ("mamba", {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
    "convolution": ("lfm2", _GROUPED | {"layer_types": ["conv", "full_attention"]}),
    "qwen3_5": ("qwen3_5_text", _DELTA),
    "qwen3_next": ("qwen3_next", _DELTA | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16}),
}

_EYES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_EYES |= {"image_size": 8, "patch_size": 4}
_QWEN_EYES = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}

# name → the checkpoint's model type, its text model and its vision tower
MULTIMODAL: dict[str, tuple[str, tuple[str, dict[str, Any]], dict[str, Any]]] = {
    "mistral3_vision": ("mistral3", ARCHITECTURES["ministral3"], _EYES | {"model_type": "pixtral", "head_dim": 8}),
    "gemma3_vision": ("gemma3", ARCHITECTURES["gemma3"], _EYES),
    "llama4_vision": ("llama4", ARCHITECTURES["llama4"], _EYES | {"projector_input_dim": 8, "projector_output_dim": 8}),
    "qwen2_5_vl": ("qwen2_5_vl", ("qwen2_5_vl_text", _GROUPED | _SECTIONS), _QWEN_EYES),
    "qwen3_vl": ("qwen3_vl", ("qwen3_vl_text", _HEADS | _SECTIONS), _QWEN_EYES | {"deepstack_visual_indexes": [0]}),
    "qwen3_5_vision": ("qwen3_5", ARCHITECTURES["qwen3_5"], _QWEN_EYES),
}

_PADDED = ("alibi", "recurrent", "convolution", "qwen3_5", "qwen3_next", "qwen3_5_vision")
ROUTES = {name: "padded" if name in _PADDED else "forest" for name in (*ARCHITECTURES, *MULTIMODAL)}


def build(name: str = "llama", seed: int = 0, **changes: Any) -> Any:
    kind, options = MULTIMODAL[name][1] if name in MULTIMODAL else ARCHITECTURES[name]
    torch.manual_seed(seed)
    ids = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
    # Weights large enough that a wrong mask or position changes the logits by far more than any tolerance.
    spread = {"init_std" if kind == "opt" else "initializer_range": changes.pop("initializer_range", 0.3)}
    settings = ids | spread | options | changes
    if name in MULTIMODAL:
        whole, _, vision = MULTIMODAL[name]
        config = AutoConfig.for_model(whole, text_config=settings | {"model_type": kind}, vision_config=dict(vision))
        return AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    # Eager attention is the model's own definition: some releases' default drops Gemma 2's cap without a word.
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings), attn_implementation="eager").eval()
