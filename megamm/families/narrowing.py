"""Makes a narrow copy of any config: a model that builds in a moment, and still has each mechanism of the original.

The vocabulary, the token ids and the geometry of images and sounds stay, so the original's processor serves the copy.
Fields are known by the names that transformers' configs share. One with an unknown name stays as it is.
"""

import copy
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import PreTrainedConfig

from megamm.families.narrow_depth import count_fed_layers, keep_few_layers

Fields = dict[str, Any]

HEAD_DIM = 16
WINDOW = 16  # A sample must be longer, or no window ends inside it.
_SMALL = 32  # a width that follows from no other

# The first of these that a config has is the width of its residual stream.
_STREAM_WIDTHS = ("embed_dim", "hidden_size", "d_model", "n_embd", "hidden_dim")
_WIDTH = re.compile(
    r"(hidden|embed|embedding|adapter_input|projection)_(size|dim)s?$|_dims?$|^(d_model|n_embd|lru_width)$"
)
_INNER_WIDTH = re.compile(r"intermediate_size|ffn_(dim|hidden_size)$|^(mlp_dim|n_inner|share_expert_dim)$")
_CHANNELS = re.compile(r"_channels?(_size)?$|^(conv_dim|upsample_groups|vector_quantization_hidden_dimension)$")
_HEADS = re.compile(r"heads$|^n_head$")
_KEY_VALUE_HEADS = re.compile(r"key_value_heads$|kv_heads$|key_heads$")
_HEAD_WIDTH = re.compile(r"head_?dim$|^(dim_head|mamba_d_head)$")
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
# These have a width's name, but measure the input, a kernel or the rows of a table.
_NOT_WIDTHS = re.compile(
    r"^(num|in|out|audio|image_num|subsampling_conv)_channels$|^(input|mel|audio_embed)_dim$|patch_(dim|embed)"
    r"|kernel|multiplier|^position_embedding_size$"
)

_UPPER_LIMITS = {
    r"^(sliding_window(_size)?|attention_chunk_size|(mamba_)?chunk_size|floor_scale|log_scaling_n_floor)$": WINDOW,
    r"^(attention_window_size|index_topk|indexer_budget|rel_extent)$": WINDOW,
    r"^(index_kpool|index_block_size|hc_sinkhorn_iters|num_filters)$": 4,
    r"^(num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts|topk_group)$": 2,
    r"^(index_topk_blocks|heads_per_ngram)$": 2,
    r"^(mamba_n_?groups|n_groups|split_ngram_parts)$": 2,
    r"^(n_group|num_expert_group)$": 4,
    r"rank$|^(hidden_size_per_layer_input|moe_latent_size)$": 24,
    r"state_size$|d_state$": 8,
    r"^ngram_vocab_size_base$": 256,
    r"^(num_res_blocks|num_mem_blocks)$": 1,
    # Narrow random weights never reach the published caps.
    r"softcap(ping)?$|logit_cap$|swiglu_limit|^clip_qkv$": 2.0,
}


def narrow(config: PreTrainedConfig, ranks: int = 2) -> PreTrainedConfig:
    """The narrow, unquantised copy of `config`. Its decoder's heads, experts and widths are multiples of `ranks`."""
    try:
        return _narrow(config, ranks, keeps_depth=False)
    except StrictDataclassError:  # Fields with unknown names count its layers, and its class holds them to the depth.
        return _narrow(config, ranks, keeps_depth=True)


def _narrow(config: PreTrainedConfig, ranks: int, keeps_depth: bool) -> PreTrainedConfig:
    fields = config.to_dict()
    parts = list(_parts(config, fields))
    decoder = config.get_text_config()
    widths = {_stream_width(part): min(_stream_width(part), _SMALL) for _, part in parts}
    # A Q-Former may take its number of heads from the width of the tower that it reads, at 64 each.
    widths.update({part["encoder_hidden_size"]: 64 for _, part in parts if part.get("encoder_hidden_size")})
    widths.update({_stream_width(part): 2 * ranks * HEAD_DIM for source, part in parts if source is decoder})
    widths.pop(0, None)
    fed_layers = count_fed_layers(fields)
    for source, part in parts:
        derived = _derived_numbers(source)
        part.pop("quantization_config", None)
        if source is decoder and "mrope_section" in (source.ignore_keys_at_rope_validation or ()):
            for rope in _ropes(part):
                # Without them, the model falls back on sections that fit only its published heads.
                rope.setdefault("mrope_section", [2, 3, 3])
        if not keeps_depth:
            keep_few_layers(part, at_least=max(4, fed_layers) if source is decoder else 2)
        _narrow_part(part, widths, ranks if source is decoder else 1)
        for name, value in derived.items():
            if part.get(name) == value:
                del part[name]
    return type(config).from_dict(fields)


def _parts(config: PreTrainedConfig, fields: Fields) -> Iterator[tuple[PreTrainedConfig, Fields]]:
    """A config and all its sub-configs, each with its own dictionary within `fields`.

    A tower from timm is left whole, since its sizes are in timm's code.
    """
    yield config, fields
    for name, value in vars(config).items():
        if isinstance(value, PreTrainedConfig) and "architecture" not in vars(value):
            yield from _parts(value, fields[name])


def _derived_numbers(config: PreTrainedConfig) -> Fields:
    """The numbers that a config's class works out from its fields. If passed back to it, they would stay stale."""
    fields = config.to_dict()
    declared = {field.name for field in dataclasses.fields(config)}
    others = {name: value for name, value in fields.items() if name not in declared and type(value) is int}
    if not others:
        return {}
    rebuilt = vars(type(config).from_dict({name: value for name, value in fields.items() if name not in others}))
    return {name: value for name, value in others.items() if rebuilt.get(name) == value}


def _stream_width(part: Fields) -> int:
    return next((part[name] for name in _STREAM_WIDTHS if isinstance(part.get(name), int)), 0)


def _narrow_part(part: Fields, widths: dict[int, int], ranks: int) -> None:
    old = copy.deepcopy(part)
    for name, value in part.items():
        part[name] = _narrow_field(name, value, old, widths, ranks)
    _fit_heads(part, old)
    _fit_state_space(part, old)
    _fit_rope(part)
    if old.get("hidden_size") and old.get("channel_multiplier"):  # the attention after an image tokenizer's last stage
        part["hidden_size"] = part["base_channels"] * part["channel_multiplier"][-1]
    for layer in (part.get("per_layer_config") or {}).values():
        old_layer = old | layer
        new_layer = {name: _narrow_field(name, value, old_layer, widths, ranks) for name, value in old_layer.items()}
        _fit_heads(new_layer, old_layer)
        if "qk_nope_head_dim" not in old and old_layer.get("head_dim", 0) > old.get("head_dim", 0) > 0:
            new_layer["head_dim"] = 2 * part["head_dim"]
        layer.update({name: new_layer[name] for name in layer})


def _narrow_field(name: str, value: Any, old: Fields, widths: dict[int, int], ranks: int) -> Any:
    if isinstance(value, list):
        return [_narrow_field(name, item, old, widths, ranks) for item in value]
    if isinstance(value, bool) or not isinstance(value, int | float) or value <= 0:
        return value
    for pattern, limit in _UPPER_LIMITS.items():
        if re.search(pattern, name):
            return min(value, type(value)(limit))
    if isinstance(value, float) or _NOT_WIDTHS.search(name):
        return value
    own_width = _stream_width(old)
    heads = widths.get(own_width, _SMALL) // HEAD_DIM
    if name in _EXPERTS:
        return min(value, 4 * ranks)
    if widths.get(own_width, _SMALL) < _SMALL and (_HEADS.search(name) or _HEAD_WIDTH.search(name)):
        return value  # This tower keeps its width.
    if _KEY_VALUE_HEADS.search(name):
        return _key_value_heads(name, old, heads, ranks)
    if _HEADS.search(name):
        return heads
    if _HEAD_WIDTH.search(name):
        return HEAD_DIM
    if _INNER_WIDTH.search(name):
        # A small whole ratio may be structure, such as that of a pixel shuffle.
        if own_width and value % own_width == 0 and value // own_width <= 4:
            return min(value, widths[own_width] * (value // own_width))
        if own_width in (2 * value, 4 * value):
            return min(value, widths[own_width] // (own_width // value))
        return (24 if value < own_width else 48) * ranks
    if _WIDTH.search(name) or _CHANNELS.search(name):
        return _width(int(value), own_width, widths)
    return value


def _width(value: int, own_width: int, widths: dict[int, int]) -> int:
    """A width that equals a residual stream's, or is a few of them side by side, stays so. This joins the parts."""
    if value in widths:
        return min(value, widths[value])
    for width in (own_width, *sorted(widths, reverse=True)):
        if width > _SMALL and value % width == 0 and value // width <= 16:
            return min(value, widths[width] * (value // width))
    return min(value, _SMALL)


def _key_value_heads(name: str, old: Fields, heads: int, ranks: int) -> int:
    """Grouped queries stay grouped, and others stay apart."""
    if name.startswith("index"):
        return 1
    query_names = (re.sub(r"key_value|kv", "attention", name), name.replace("key", "value"), "num_heads")
    queries = next((old[query] for query in query_names if query != name and old.get(query)), None)
    return heads if old[name] == queries else max(ranks, heads // 2)


def _fit_heads(part: Fields, old: Fields) -> None:
    """Keeps what is unusual about a head's width, and sets the fields that follow from it."""
    if "qk_nope_head_dim" in old:
        part["qk_rope_head_dim"] = min(old["qk_rope_head_dim"], HEAD_DIM // 2)
        part["qk_nope_head_dim"] = HEAD_DIM + HEAD_DIM // 2
        whole = part["qk_rope_head_dim"] + part["qk_nope_head_dim"]
        if "qk_head_dim" in old:
            part["qk_head_dim"] = whole
        if old.get("head_dim"):
            part["head_dim"] = part["qk_rope_head_dim"] if old["head_dim"] == old["qk_rope_head_dim"] else whole
        for rope in _ropes(part):
            if _turning(rope) < 1:
                rope["partial_rotary_factor"] = part["qk_rope_head_dim"] / whole
        if old.get("v_head_dim") == old["qk_rope_head_dim"] + old["qk_nope_head_dim"]:
            part["v_head_dim"] = whole
    elif old.get("head_dim") and old.get("num_attention_heads"):
        fills_the_stream = old["head_dim"] * old["num_attention_heads"] == _stream_width(old)
        # A head of which a quarter turns needs the room for a frequency on each axis of M-RoPE.
        if not fills_the_stream or any(rope.get("mrope_section") and _turning(rope) < 0.5 for rope in _ropes(old)):
            part.update(
                {name: 2 * HEAD_DIM for name in ("head_dim", "swa_head_dim", "indexer_head_dim") if old.get(name)}
            )
    for name in ("rotary_dim", "query_pre_attn_scalar"):
        if old.get(name):
            part[name] = max(2, old[name] * _head_width(part) // _head_width(old) // 2 * 2)


def _head_width(part: Fields) -> int:
    heads = next((part[name] for name in ("num_attention_heads", "num_heads", "n_head") if part.get(name)), 1)
    return part.get("head_dim") or _stream_width(part) // heads


def _fit_state_space(part: Fields, old: Fields) -> None:
    """The heads of a state-space mixer fill its expanded width."""
    expand = old.get("mamba_expand") or old.get("expand")
    if not expand:
        return
    inner = expand * _stream_width(part)
    if old.get("mamba_d_ssm"):
        part["mamba_d_ssm"] = inner
    for name in ("mamba_n_heads", "mamba_num_heads", "n_mamba_heads", "num_heads"):
        if old.get(name):
            part[name] = inner // HEAD_DIM


def _ropes(part: Fields) -> list[Fields]:
    """The settings of RoPE, of which a config has one, or one for each kind of layer."""
    rope = part.get("rope_parameters") or {}
    return [value for value in rope.values() if isinstance(value, dict)] or [rope]


def _turning(rope: Fields) -> float:
    return rope.get("partial_rotary_factor") or 1.0


def _fit_rope(part: Fields) -> None:
    for rope in _ropes(part):
        frequencies = int(_head_width(part) * _turning(rope)) // 2
        for name in ("short_factor", "long_factor"):
            if rope.get(name):
                rope[name] = rope[name][:frequencies]
        for name in ("mrope_section", "xdrope_section"):
            if sections := rope.get(name):
                shares = [max(1, section * frequencies // sum(sections)) for section in sections]
                # Some models need as many frequencies for the height as for the width, so another axis gets the rest.
                odd_one = min(range(len(sections)), key=lambda axis: sections.count(sections[axis]))
                shares[odd_one] += frequencies - sum(shares)
                rope[name] = shares
