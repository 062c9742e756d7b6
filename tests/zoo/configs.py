"""A tiny model of any of transformers' architectures, cut down from its default config."""

import re

import torch
import transformers

VOCABULARY, DEPTH = 256, 4

# A setting takes the value of the first pattern that matches its whole name.
_SIZES = (
    (r"(\w+_)?vocab_size(_per_layer_input)?(?<!type_vocab_size)", VOCABULARY),
    (r"(original_)?max_position_embeddings|n_positions|n_ctx|max_seq_len", 128),
    (r"n_groups?|mamba_n_groups|topk_group|num_expert_group|first_k_dense_replace|num_dense_layers", 1),
    (r"(\w+_)?num_(key_value|kv)_heads|linear_num_key_heads|o_groups|max_window_layers|depth", 2),
    (r"num_experts_per_tok(en)?|moe_(top)?k", 2),
    (r"mamba_(n|num)_heads|(mamba_)?chunk_size|(ssm_)?state_size|mamba_d_state|(time_step|mamba_dt)_rank", 8),
    (r"(\w+_)?(n|num|attention)_(\w+_)?heads?|attention_heads", 4),
    (r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num", 4),
    (r"sliding_window(_size)?|(attention_)?window_size|attention_chunk_size|local_attention|index_topk", 8),
    (r"qk_(no|ro)pe_head_dim|rotary_dim|(laurel|adapter)_rank", 8),
    (r"(\w+_)?(head_?dim|d_head|dim_head)|kv_lora_rank|kv_channels|query_pre_attn_scalar", 16),
    (r"hidden_size_per_layer_input|block_multiple_of|hc_lowrank", 16),
    (r"(moe|shared|expert)_\w*(intermediate|hidden)_size|[qo]_lora_rank|router_hidden_size", 32),
    (r"\w*intermediate_size(_mlp)?|(\w+_)?ffn_(dim|hidden_size)|d_?ff|dim_ff|d_inner", 96),
    (r"(out_|attention_)?hidden_size|d_model|n_embd|emb(edding)?_(dim|size)|word_embed_proj_dim|lru_width", 64),
    (r"image_size", 16),
    (r"patch_size", 8),
)
_DEPTH = re.compile(r"(num_hidden|num|n|decoder|encoder)_layers|n_layer")
_NEEDED_THOUGH_UNSET = re.compile(r"num_key_value_heads|head_dim|num_experts_per_tok|n_routed_experts|(n|topk)_group")
_TOKENS = {"pad": 0, "bos": 1, "eos": 2}


def _alternating(*kinds):
    return {"layer_types": list(kinds) * (DEPTH // 2)}


_WINDOWS = _alternating("sliding_attention", "full_attention")
# What the defaults leave out, or would lose in four layers.
_SETTINGS = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gemma3": {"mm_tokens_per_image": 4},
    "gemma3n_text": _WINDOWS | {"num_kv_shared_layers": 2},
    "gemma4_text": _WINDOWS | {"num_kv_shared_layers": 2, "global_head_dim": 32},
    "gemma4_unified_text": _WINDOWS | {"global_head_dim": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granite": {"logits_scaling": 3.0, "embedding_multiplier": 2.0},
    "granitemoehybrid": _alternating("mamba", "attention"),
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": _alternating("conv", "full_attention") | {"full_attn_idxs": None},
    "lfm2_moe": _alternating("conv", "full_attention"),
    "llama4_text": {"moe_layers": [1, 3]},
    "mamba": {"intermediate_size": 128},
    "mamba2": {"num_heads": 8},
    "qwen2": _WINDOWS | {"use_sliding_window": True, "sliding_window": 8},
    # One head's output is nearly 0 before its norm. At 1e-6, a last-bit change moves stock gradients by 1e-3.
    "qwen3_5_moe_text": {"rms_norm_eps": 1e-4},
    "zaya": {"num_experts_per_tok": 1},
}


def _kept_layers(per_layer):
    """One layer of each kind, then the first ones."""
    kinds = [repr(kind) for kind in zip(*per_layer, strict=True)]
    firsts = [index for index, kind in enumerate(kinds) if kind not in kinds[:index]]
    return sorted([*firsts, *(index for index in range(DEPTH) if index not in firsts)][:DEPTH])


def _small_value(name, value):
    if isinstance(value, float) and re.search("drop|jitter", name):
        return 0.0
    if value is not None and re.search(r"_token_(id|index)$", name):
        return _TOKENS.get(name[:3], 3)
    if type(value) is int and _DEPTH.fullmatch(name):
        return min(value, DEPTH)
    if (type(value) is int and value > 0) or (value is None and _NEEDED_THOUGH_UNSET.fullmatch(name)):
        return next((size for pattern, size in _SIZES if re.fullmatch(pattern, name)), value)
    return True if name == "is_decoder" else value


def _small_settings(config):
    settings = config.to_dict()
    settings.pop("per_layer_config", None)
    depth = next((value for name, value in settings.items() if _DEPTH.fullmatch(name) and value), 0)
    per_layer = {n: v for n, v in settings.items() if isinstance(v, list | tuple) and len(v) == depth >= DEPTH}
    kept = _kept_layers(per_layer.values())
    small = {name: _small_value(name, value) for name, value in settings.items()}
    small |= {name: [_small_value(name, values[index]) for index in kept] for name, values in per_layer.items()}
    for name in config.sub_configs:
        if isinstance(inner := getattr(config, name, None), transformers.PreTrainedConfig):
            small[name] = _small_settings(inner)
    if "qk_rope_head_dim" in small:  # Latent attention has no groups, and its head_dim is the rotary part.
        small |= {name: size for name, size in (("head_dim", 8), ("num_key_value_heads", 4)) if name in small}
    return small | _SETTINGS.get(config.model_type, {})


def tiny_config(model_type, **settings):
    default = transformers.AutoConfig.for_model(model_type)
    return type(default).from_dict(_small_settings(default) | settings)


@torch.no_grad()
def tiny_model(model_type, **settings):
    """The same on every rank. No weight is left at 0 or 1, nor a router's bias, as in a trained model."""
    config = tiny_config(model_type, **settings)
    with torch.device("meta"):
        size = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if size > 20_000_000:
        raise ValueError(f"{model_type} still has {size:,} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).float()
    for weight in model.parameters():
        noise = 0.1 * torch.randn(weight.shape)
        weight.copy_(noise if weight.squeeze().ndim > 1 else weight + noise)
    for name, buffer in model.named_buffers():
        if name.endswith("_bias") and buffer.ndim == 1:
            buffer.normal_(0, 0.2)
    return model
