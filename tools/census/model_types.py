"""The model types of the census, and the Auto class that loads each."""

import transformers
from transformers.models.auto import modeling_auto

# In the multimodal mapping, but not a decoder that continues text after media.
NOT_MULTIMODAL_DECODERS = {
    "blip": "its text model is BERT with cross-attention",
    "diffusion_gemma": "it denoises blocks of text",
    "evolla": "it reads proteins",
    "florence2": "it has an encoder and a decoder",
    "mistral4": "it reads only text",
    "pi0": "it predicts actions",
    "pi05": "it predicts actions",
    "pix2struct": "it has an encoder and a decoder",
    "pp_formulanet": "it has an encoder and a decoder",
    "shieldgemma2": "it classifies",
    "t5gemma2": "it has an encoder and a decoder",
    "udop": "it has an encoder and a decoder",
    "vision-encoder-decoder": "it has an encoder and a decoder",
}

# A wrapper with another decoder than its default, or with another published set of switches.
PAIRINGS = [
    "gemma4+26B-A4B",
    "glm46v+moe",
    "internvl+gpt_oss",
    "internvl+qwen3_moe",
    "llava_next+granite",
    "mistral3+ministral3",
    "mistral3+mistral4",
    "paligemma+gemma2",
]

TEXT_DECODERS = """
    afmoe bailing_hybrid bamba beam bloom cohere2 dbrx deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 dory dots1 ergo
    ernie4_5_moe exaone_moe falcon falcon_h1 falcon_mamba flint gemma2 gemma3_text gemma3n_text gemma4_text glm4_moe
    glm4_moe_lite glm_moe_dsa gpt2 gpt_neox gpt_oss granite granite_swa granitemoe granitemoe_swa granitemoehybrid
    hrm_text iquestcoder jamba jetmoe kimi_linear laguna lfm2 lfm2_moe lfm3 llama llama4_text longcat_flash mamba mamba2
    mimo_v2_flash minicpm3 minimax minimax_m2 mixtral nanochat nemotron_h olmo2 olmo_hybrid olmoe opt phi phi3 phimoe
    qwen2_moe qwen3_next recurrent_gemma rwkv sarvam_mla smollm3 stablelm starcoder2 vaultgemma xlstm youtu zamba zamba2
    zaya
""".split()  # noqa: SIM905


def multimodal_types() -> list[str]:
    """Some decoders with an audio tower are listed only among the sequence-to-sequence models."""
    found = set(modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES) - set(NOT_MULTIMODAL_DECODERS)
    for name in modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.keys() - found:
        if {"audio_config", "text_config"} <= set(transformers.CONFIG_MAPPING[name].sub_configs):
            found.add(name)
    return sorted(found)


def all_types() -> list[str]:
    return [*multimodal_types(), *PAIRINGS, *TEXT_DECODERS]


def auto_class(model_type: str) -> type:
    for auto, names in (
        ("AutoModelForImageTextToText", modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
        ("AutoModelForMultimodalLM", modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES),
        ("AutoModelForCausalLM", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
        ("AutoModelForSeq2SeqLM", modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
    ):
        if model_type in names:
            return getattr(transformers, auto)
    raise ValueError(f"transformers has no model of type {model_type} that generates text.")
