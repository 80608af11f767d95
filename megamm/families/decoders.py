"""The text decoders that the tests hold to plain Hugging Face. Any other must pass conventions.py."""

from megamm.families.decoder_plan import DecoderPlan

_CONVENTIONAL = """
    llama mistral qwen2 qwen3 qwen3_moe gemma3_text hunyuan_vl_text qwen2_vl_text qwen2_5_vl_text qwen3_vl_text
    qwen3_vl_moe_text qwen2_5_omni_text qwen3_omni_moe_text
"""

PLANS = (
    DecoderPlan(tuple(_CONVENTIONAL.split())),
    DecoderPlan(("glm4v_text",), mlp_inputs=("gate_up_proj",), mlp_activation="activation_fn"),
    DecoderPlan(("qwen3_5_text", "qwen3_5_moe_text"), gated_query=True, linear_attention="linear_attn"),
)
