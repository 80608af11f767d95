"""The published models' sizes, for benchmarks and tests that run without the Hub.

Only what decides a shape is given. Rotation rates, epsilons and most token ids are transformers' defaults.
"""

from typing import Any

import transformers as tf

# Layers, hidden, intermediate, heads, KV heads, head size, vocabulary.
_DECODERS = {
    "HuggingFaceTB/SmolVLM-256M-Instruct": (30, 576, 1536, 9, 3, 64, 49280),
    "HuggingFaceTB/SmolVLM2-2.2B-Instruct": (24, 2048, 8192, 32, 32, 64, 49280),
    "Qwen/Qwen2.5-VL-3B-Instruct": (36, 2048, 11008, 16, 2, 128, 151936),
    "Qwen/Qwen2.5-VL-7B-Instruct": (28, 3584, 18944, 28, 4, 128, 152064),
    "Qwen/Qwen2.5-VL-32B-Instruct": (64, 5120, 27648, 40, 8, 128, 152064),
    "Qwen/Qwen2.5-VL-72B-Instruct": (80, 8192, 29568, 64, 8, 128, 152064),
    "Qwen/Qwen3-VL-2B-Instruct": (28, 2048, 6144, 16, 8, 128, 151936),
    "Qwen/Qwen3-VL-8B-Instruct": (36, 4096, 12288, 32, 8, 128, 151936),
    "Qwen/Qwen3-VL-32B-Instruct": (64, 5120, 25600, 64, 8, 128, 151936),
    "Qwen/Qwen3-VL-30B-A3B-Instruct": (48, 2048, 6144, 32, 4, 128, 151936),
    "Qwen/Qwen3-VL-235B-A22B-Instruct": (94, 4096, 12288, 64, 4, 128, 151936),
    "Qwen/Qwen3.5-27B": (64, 5120, 17408, 24, 4, 256, 248320),
    "Qwen/Qwen3.5-35B-A3B": (40, 2048, 512, 16, 2, 256, 248320),
    "Qwen/Qwen2.5-Omni-7B": (28, 3584, 18944, 28, 4, 128, 152064),
    "Qwen/Qwen3-Omni-30B-A3B-Instruct": (48, 2048, 768, 32, 4, 128, 152064),
    "tencent/HunyuanOCR": (24, 1024, 3584, 16, 8, 128, 120818),
    "google/gemma-3-4b-it": (34, 2560, 10240, 8, 4, 256, 262208),
    "google/gemma-3-27b-it": (62, 5376, 21504, 32, 16, 128, 262208),
    "google/gemma-4-E2B-it": (35, 1536, 6144, 8, 1, 256, 262144),
    "google/gemma-4-E4B-it": (42, 2560, 10240, 8, 2, 256, 262144),
    "google/gemma-4-12B-it": (48, 3840, 15360, 16, 8, 256, 262144),
    "google/gemma-4-26B-A4B-it": (30, 2816, 2112, 16, 8, 256, 262144),
    "google/gemma-4-31B-it": (60, 5376, 21504, 32, 16, 256, 262144),
    "meta-llama/Llama-4-Scout-17B-16E-Instruct": (48, 5120, 8192, 40, 8, 128, 202048),
    "zai-org/GLM-4.5V": (46, 4096, 10944, 96, 8, 128, 151552),
    "moonshotai/Kimi-K2.5": (61, 7168, 18432, 64, 64, 64, 163840),
}
MODELS = tuple(_DECODERS)

Sizes = dict[str, Any]
_DECODER_KEYS = """
    num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim vocab_size
"""
_SIGLIP_400M = {"num_hidden_layers": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
_QWEN3_TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16}
_QWEN2_5_TOWER = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16}


def true_config(hub_name: str) -> tf.PreTrainedConfig:
    """A new config with the sizes of that model, which is one of `MODELS`."""
    text = dict(zip(_DECODER_KEYS.split(), _DECODERS[hub_name], strict=True))
    return next(make(hub_name, text) for series, make in _SERIES.items() if series in hub_name)


def _smolvlm(name: str, text: Sizes) -> tf.PreTrainedConfig:
    shared = {"text_config": {**text, "model_type": "llama"}, "image_token_id": 49190, "pad_token_id": 2}
    if "2.2B" in name:
        tower = {**_SIGLIP_400M, "image_size": 384, "patch_size": 14}
        return tf.SmolVLMConfig(vision_config=tower, scale_factor=3, **shared)
    tower = {"num_hidden_layers": 12, "hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
    return tf.Idefics3Config(vision_config={**tower, "image_size": 512, "patch_size": 16}, scale_factor=4, **shared)


def _qwen2_5_vl(name: str, text: Sizes) -> tf.PreTrainedConfig:
    tower = {**_QWEN2_5_TOWER, "out_hidden_size": text["hidden_size"]}
    if "-32B" in name or "-72B" in name:
        tower["intermediate_size"] = 3456
    text |= _rope(16, 24, 24)
    return tf.Qwen2_5_VLConfig(text_config=text, vision_config=tower, tie_word_embeddings="-3B" in name)


def _qwen3_vl(name: str, text: Sizes) -> tf.PreTrainedConfig:
    tied, tower = "-2B" in name, {**_QWEN3_TOWER, "out_hidden_size": text["hidden_size"]}
    if tied:
        tower |= {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "deepstack_visual_indexes": [5, 11, 17]}
    text |= {**_rope(24, 20, 20, mrope_interleaved=True), "tie_word_embeddings": tied}
    if "-A" in name:
        text |= _experts(128, 1536 if "235B" in name else 768)
        return tf.Qwen3VLMoeConfig(text_config=text, vision_config=tower)
    return tf.Qwen3VLConfig(text_config=text, vision_config=tower, tie_word_embeddings=tied)


def _qwen3_5(name: str, text: Sizes) -> tf.PreTrainedConfig:
    tower = {**_QWEN3_TOWER, "out_hidden_size": text["hidden_size"]}
    text |= {**_rope(11, 11, 10, mrope_interleaved=True, partial_rotary_factor=0.25), "linear_num_key_heads": 16}
    if "-A" in name:
        inner = text.pop("intermediate_size")
        text |= {**_experts(256, inner), "shared_expert_intermediate_size": inner, "linear_num_value_heads": 32}
        return tf.Qwen3_5MoeConfig(text_config=text, vision_config=tower)
    return tf.Qwen3_5Config(text_config={**text, "linear_num_value_heads": 48}, vision_config=tower)


def _omni(name: str, text: Sizes) -> tf.PreTrainedConfig:
    """The talker, which does not train, keeps transformers' defaults."""
    width = text["hidden_size"]
    if "Qwen3" in name:
        config, tower = tf.Qwen3OmniMoeConfig, _QWEN3_TOWER
        text |= {**_rope(24, 20, 20, mrope_interleaved=True), **_experts(128, 768)}
    else:
        config, tower = tf.Qwen2_5OmniConfig, _QWEN2_5_TOWER
        text |= {**_rope(16, 24, 24), "tie_word_embeddings": False}
    towers = {"vision_config": {**tower, "out_hidden_size": width}, "audio_config": {"output_dim": width}}
    return config(thinker_config={"text_config": text, "vision_start_token_id": 151652, **towers})


def _hunyuan(name: str, text: Sizes) -> tf.PreTrainedConfig:
    rope = {"rope_type": "xdrope", "rope_theta": 1e4, "alpha": 1e3, "factor": 1.0, "xdrope_section": [16] * 4}
    tower = {**_SIGLIP_400M, "out_hidden_size": text["hidden_size"], "text_hidden_size": text["hidden_size"]}
    text |= {"rope_parameters": rope, "max_position_embeddings": 32768}
    return tf.HunYuanVLConfig(text_config=text, vision_config=tower)


def _gemma3(name: str, text: Sizes) -> tf.PreTrainedConfig:
    tower = {**_SIGLIP_400M, "image_size": 896, "patch_size": 14, "vision_use_head": False}
    return tf.Gemma3Config(text_config={**text, "sliding_window": 1024}, vision_config=tower)


def _gemma4(name: str, text: Sizes) -> tf.PreTrainedConfig:
    """The towers of E2B and E4B are transformers' defaults, and so are the embedders of 12B, which has no towers."""
    text |= {"final_logit_softcapping": 30.0}
    if "-E2B" in name:
        types = [*["sliding_attention"] * 4, "full_attention"] * 7
        text |= {"num_kv_shared_layers": 20, "use_double_wide_mlp": True, "layer_types": types}
    if "-E4B" in name:
        text |= {"num_kv_shared_layers": 18}
    if "-E" in name:
        return tf.Gemma4Config(text_config=text, vision_config={"use_clipped_linears": True}, audio_config={})
    text |= {"sliding_window": 1024, "attention_k_eq_v": True, "use_bidirectional_attention": "vision"}
    text["num_global_key_value_heads"] = 1 if "-12B" in name else text["num_key_value_heads"] // 4
    if "-12B" in name:
        return tf.AutoConfig.for_model("gemma4_unified", text_config=text, vision_config={}, audio_config={})
    if "-A" in name:
        text |= {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
    tower = {**_SIGLIP_400M, "num_key_value_heads": 16, "head_dim": 72, "standardize": True}
    return tf.Gemma4Config(text_config={**text, "hidden_size_per_layer_input": 0}, vision_config=tower)


def _llama4(name: str, text: Sizes) -> tf.PreTrainedConfig:
    """Its 16 experts are transformers' default."""
    tower = {"hidden_size": 1408, "image_size": 336, "vision_output_dim": 4096}
    return tf.Llama4Config(text_config=text, vision_config=tower)


def _glm(name: str, text: Sizes) -> tf.PreTrainedConfig:
    text |= {**_rope(8, 12, 12, partial_rotary_factor=0.5), "n_routed_experts": 128, "moe_intermediate_size": 1408}
    return tf.Glm4vMoeConfig(text_config=text, vision_config={"intermediate_size": 10944})


def _kimi(name: str, text: Sizes) -> tf.PreTrainedConfig:
    """Its latent attention has DeepSeek V3's sizes. The head size in the table is the part that RoPE turns."""
    text |= {"n_routed_experts": 384, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
    return tf.AutoConfig.for_model("kimi_k25", text_config=text, tie_word_embeddings=False)


def _rope(*section: int, **settings: Any) -> Sizes:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [*section], **settings}}


def _experts(count: int, width: int) -> Sizes:
    return {"num_experts": count, "num_experts_per_tok": 8, "moe_intermediate_size": width}


_SERIES = {
    "SmolVLM": _smolvlm,
    "Qwen2.5-VL": _qwen2_5_vl,
    "Qwen3-VL": _qwen3_vl,
    "Qwen3.5": _qwen3_5,
    "Omni": _omni,
    "Hunyuan": _hunyuan,
    "gemma-3": _gemma3,
    "gemma-4": _gemma4,
    "Llama-4": _llama4,
    "GLM": _glm,
    "Kimi": _kimi,
}
