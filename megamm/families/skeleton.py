"""The stock Hugging Face model without its weights, and its sizes under one set of names."""

import copy
import math
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
import transformers as tf
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from megamm.compat.stock_kernels import use_torch_linear_attention
from megamm.errors import UserError
from megamm.families.mixtures import make_biases_buffers
from megamm.families.remembering import describe_config, remembered

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
EXPERTS_PER_TOKEN = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_k", "moe_topk")
_LARGE, _HUGE = 2**20, 2**26  # values. Few buffers have as many as the first, and none as the second.
# By name: to run Megatron without a GPU, these are wrapped, and a mode is handed the functions inside the wrappers.
_FACTORIES = ("empty", "zeros", "ones", "randn")
_RANDOM_FILLS = ("normal_", "uniform_", "kaiming_uniform_")  # Their meta kernels take half of a skeleton's time.


def auto_class(config: Any) -> Any:
    """Returns the class through which users load this model."""
    for auto in (tf.AutoModelForImageTextToText, tf.AutoModelForMultimodalLM, tf.AutoModelForCausalLM):
        if type(config) in auto._model_mapping or auto.__name__ in getattr(config, "auto_map", ()):
            return auto
    if type(config) in tf.AutoModelForSeq2SeqLM._model_mapping and not getattr(config, "is_encoder_decoder", False):
        return tf.AutoModelForSeq2SeqLM  # Some decoders with an audio tower are listed only there.
    raise UserError(f"model type {config.model_type!r} does not generate text. Use one that does.")


def parameters_on_meta() -> AbstractContextManager[Any]:
    """Puts new parameters on the meta device. Buffers stay real: no checkpoint holds RoPE's frequencies."""

    def to_meta(module: torch.nn.Module, name: str, parameter: torch.nn.Parameter) -> Any:
        return parameter if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    return register_module_parameter_registration_hook(to_meta)


def build_skeleton(config: Any, dtype: torch.dtype = torch.float32) -> Any:
    config = copy.deepcopy(config)
    if hasattr(config, "enable_audio_output"):  # An omni model's talker does not train.
        config.enable_audio_output = False
    for limit in (_LARGE, _HUGE):
        with parameters_on_meta(), _LargeOnMeta(limit):
            model = auto_class(config).from_config(config, dtype=dtype)
        if not any(buffer.is_meta for buffer in model.buffers()):
            break
    make_biases_buffers(model)
    if lost := [name for name, buffer in model.named_buffers() if buffer.is_meta and buffer.numel() >= _HUGE]:
        raise UserError(f"its buffer {lost[0]} has over {_HUGE} values. Check the sizes in its config.")
    return model


@remembered(describe_config)
def unknown_skeleton(config: Any) -> Any:
    """Builds the skeleton of a model that no family describes, for reading. A refusal says why it cannot train."""
    if getattr(config, "is_encoder_decoder", False):
        raise UserError("it is an encoder-decoder model")
    if type(config).__module__.startswith("transformers_modules"):
        raise UserError("its code is not part of transformers")
    try:
        auto_class(config)
    except UserError:
        raise UserError("it does not generate text") from None
    try:
        return build_skeleton(config)
    except UserError as error:
        raise UserError(str(error).partition(". ")[0]) from None
    except Exception as error:  # Such as a library that its tower needs.
        raise UserError(f"it cannot be built ({type(error).__name__}: {' '.join(str(error).split())})") from None


class _LargeOnMeta(TorchFunctionMode):
    """A parameter is made before it is registered, and one layer's experts may be larger than the memory."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self.limit = limit

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if name in _RANDOM_FILLS and (tensor := args[0] if args else kwargs["tensor"]).is_meta:
            return tensor
        if name in _FACTORIES and args:
            shape = args[0] if isinstance(args[0], tuple | list) else args
            if math.prod(shape) >= self.limit:
                kwargs = {**kwargs, "device": "meta"}
        return function(*args, **kwargs)


def build_random(config: Any, **options: Any) -> Any:
    """Builds the model with random weights. One that it has no rule for is zero, not what the memory held before."""
    with zeros_for_empty():
        return use_torch_linear_attention(auto_class(config).from_config(config, dtype=torch.float32, **options))


def zeros_for_empty() -> AbstractContextManager[Any]:
    return _ZerosForEmpty()


class _ZerosForEmpty(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        return result.zero_() if getattr(function, "__name__", "") == "empty" else result


def decoder_of(model: Any) -> Any:
    """Returns the module that holds the text layers. Some models' `get_decoder` stops at the one with the head."""
    decoder = model.get_decoder()
    return decoder if hasattr(decoder, "layers") else getattr(decoder, "model", decoder)


class PassThrough(torch.nn.Module):
    """Takes the place of a layer, a norm or the head, and computes nothing."""

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return hidden_states


@dataclass(frozen=True)
class DecoderSizes:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int  # of queries and keys
    vocabulary: int
    experts: int = 0  # in a layer that has them
    experts_per_token: int = 0
    expert_layers: int = 0
    deepstack: int = 0  # the first layers, to whose outputs the tower adds features
    narrower_values: int = 0  # by how much, in latent attention
    why_no_tp: str | None = None
    splits_sequence: bool = True  # Tensor parallelism can be sequence parallel.

    @classmethod
    def of(cls, config: Any) -> "DecoderSizes":
        text = config.get_text_config()
        layers = text.num_hidden_layers
        if getattr(text, "is_heterogeneous", False):  # Its layers differ in their sizes, and these are the last one's.
            text = text.per_layer_config[layers - 1]
        vision = getattr(getattr(config, "thinker_config", config), "vision_config", None)
        experts = _first_of(text, EXPERT_COUNTS)
        every, dense = getattr(text, "decoder_sparse_step", 1), getattr(text, "mlp_only_layers", None) or ()
        sparse = set(range(every - 1, layers, every)) - set(dense)
        head_dim = getattr(text, "head_dim", None) or text.hidden_size // text.num_attention_heads
        if is_latent := bool(getattr(text, "qk_nope_head_dim", None)):
            head_dim = text.qk_nope_head_dim + text.qk_rope_head_dim
        return cls(
            layers=layers,
            hidden=text.hidden_size,
            intermediate=_first_of(text, ("intermediate_size", "moe_intermediate_size")) or 4 * text.hidden_size,
            heads=text.num_attention_heads,
            kv_heads=getattr(text, "num_key_value_heads", None) or text.num_attention_heads,
            head_dim=head_dim,
            vocabulary=text.vocab_size,
            experts=experts,
            experts_per_token=_first_of(text, EXPERTS_PER_TOKEN) if experts else 0,
            expert_layers=len(sparse) if experts else 0,
            deepstack=len(getattr(vision, "deepstack_visual_indexes", None) or ()),
            narrower_values=head_dim - text.v_head_dim if is_latent else 0,
        )


def _first_of(config: Any, names: tuple[str, ...]) -> int:
    """Returns the first of these settings that is given, or 0. Of one for each layer, that is the largest."""
    value = next((value for name in names if (value := getattr(config, name, None))), 0)
    return max(value) if isinstance(value, list | tuple) else value
