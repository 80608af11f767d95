"""Causal language models: the case with no tower."""

from megamm.families.family import Family

FAMILY = Family(
    model_types=("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text", "gemma3_text"),
    decoder="model",
)
