"""The stock Hugging Face model without its weights, and its sizes under one set of names."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
import transformers as tf
from torch.nn.modules.module import register_module_parameter_registration_hook

from megamm.errors import UserError


def auto_class(config: Any) -> Any:
    """The one through which users load this model."""
    for auto in (tf.AutoModelForImageTextToText, tf.AutoModelForMultimodalLM, tf.AutoModelForCausalLM):
        if type(config) in auto._model_mapping or auto.__name__ in getattr(config, "auto_map", ()):
            return auto
    raise UserError(f"model type {config.model_type!r} does not generate text. Use one that does.")


def build_skeleton(config: Any) -> Any:
    """Parameters are on the meta device. Buffers are real: no checkpoint holds RoPE's frequencies."""

    def to_meta(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> Any:
        return parameter if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"))

    config = copy.deepcopy(config)
    if hasattr(config, "enable_audio_output"):  # An omni model's talker does not train.
        config.enable_audio_output = False
    with register_module_parameter_registration_hook(to_meta):
        return auto_class(config).from_config(config, dtype=torch.float32)


@dataclass(frozen=True)
class DecoderSizes:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int

    @classmethod
    def of(cls, config: Any) -> "DecoderSizes":
        text = config.get_text_config()
        return cls(
            layers=text.num_hidden_layers,
            hidden=text.hidden_size,
            intermediate=getattr(text, "intermediate_size", None) or text.moe_intermediate_size,
            heads=text.num_attention_heads,
            kv_heads=getattr(text, "num_key_value_heads", None) or text.num_attention_heads,
            head_dim=getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads,
            vocabulary=text.vocab_size,
        )
