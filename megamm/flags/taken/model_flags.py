"""Megatron's flags that describe a model, each with what the model itself says. A flag that is absent says nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from megamm.config import Config

if TYPE_CHECKING:
    from megamm.flags.taken.model_facts import ModelFacts


class Compared(NamedTuple):
    read: Callable[[ModelFacts], Any]
    asks_for: str | None = None  # what a switch means, in the words of `read`
    also: Callable[[Any, ModelFacts, Config], object] = lambda value, model, config: False  # other true values


def _size(name: str) -> Compared:
    return Compared(lambda m: m.size(name))


def _setting(*names: str, default: Any = None) -> Compared:
    return Compared(lambda m: m.setting(*names, default=default))


def _rope(name: str, default: Any = None) -> Compared:
    return Compared(lambda m: m.rope(name, default))


def _switch(asks_for: str, holds: Callable[[ModelFacts], object], otherwise: str = "none") -> Compared:
    return Compared(lambda m: asks_for if holds(m) else otherwise, asks_for)


def _pattern(read: Callable[[ModelFacts], Any], is_one: Callable[[int, int], object]) -> Compared:
    """A 0 or a 1 for each layer, or a period N. `is_one` takes that and a layer's index."""

    def as_period(period: Any, model: ModelFacts, config: Config) -> bool:
        is_period = isinstance(period, int) and period > 0
        return is_period and read(model) == [int(bool(is_one(period, index))) for index in range(len(model.layers))]

    return Compared(read, also=as_period)


def _positions(model: ModelFacts) -> str | None:
    if (kind := model.rope("rope_type", "default")) is None:
        return "learned_absolute" if model.has_position_table else None
    return "mrope" if model.rope("mrope_section") else "yarn" if kind == "yarn" else "rope"


def _biases(model: ModelFacts) -> str:
    names = model.biased(query_key_value=False) + model.biased(query_key_value=True)
    return f"biases in {', '.join(names)}" if names else "no biases"


def _window(model: ModelFacts) -> tuple[int, int] | None:
    """Megatron counts the tokens to the left and to the right of a query, and Hugging Face the query too."""
    size, layers = model.setting("sliding_window"), model.layer_types("sliding_attention")
    return (size - 1, 0) if isinstance(size, int) and size and (layers is None or any(layers)) else None


def _shared_width(model: ModelFacts) -> Any:
    return model.of_experts(lambda one: getattr(getattr(one.shared, "down_proj", None), "in_features", None))


def _weighs_before_choosing(model: ModelFacts) -> bool:
    """Megatron applies any other function than softmax before it chooses, whatever the flag says."""
    function = model.of_experts(lambda one: one.score_function)
    return function is not None and (function != "softmax" or model.setting("norm_topk_prob") is False)


def _is_the_balance_loss(kinds: list[str], model: ModelFacts, config: Config) -> bool:
    """In a micro-batch of one sequence, Megatron's aux_loss is its seq_aux_loss."""
    if not model.mixtures:
        return False
    given = config.loss.balance_coefficient
    coefficient = given[0] if given else model.balance_coefficient()
    if not coefficient:
        return len(kinds) == 1 and kinds[0] in ("none", "aux_loss", "global_aux_loss")
    return kinds == ["aux_loss"] and config.steps.micro_batch_size == 1


_LAYERS, _VOCABULARY = Compared(lambda m: len(m.layers)), _size("vocabulary")
_FACTOR, _FIRST_LENGTH = _rope("factor", 1.0), _rope("original_max_position_embeddings")

MODEL_FLAGS = {
    # Sizes
    "--num-layers": _LAYERS,
    "--encoder-num-layers": _LAYERS,
    "--hidden-size": _size("hidden"),
    "--ffn-hidden-size": _size("intermediate")._replace(
        also=lambda n, m, c: all(m.expert_layers) and n == m.expert_width
    ),
    "--num-attention-heads": _size("heads"),
    "--num-query-groups": _size("kv_heads"),
    "--group-query-attention": _switch(
        "heads that share keys and values", lambda m: m.size("kv_heads") != m.size("heads")
    )._replace(also=lambda _, m, c: c.taken.get("--num-query-groups") == m.size("kv_heads")),
    "--kv-channels": _size("head_dim")._replace(also=lambda n, m, c: n == m.setting("qk_nope_head_dim")),
    "--vocab-size": _VOCABULARY,
    "--padded-vocab-size": _VOCABULARY,
    "--make-vocab-size-divisible-by": Compared(
        lambda m: f"a vocabulary of {m.size('vocabulary')}",
        also=lambda n, m, c: n > 0 and m.size("vocabulary") % n == 0,
    ),
    "--untie-embeddings-and-output-weights": _switch(
        "a head of its own", lambda m: not m.architecture.is_tied, "a head that is tied to the embedding"
    ),
    "--init-method-std": _setting("initializer_range", "init_std"),
    # Layers
    "--attention-dropout": _setting("attention_dropout", "attn_pdrop", "attention_probs_dropout_prob", default=0.0),
    "--hidden-dropout": _setting(
        "hidden_dropout", "hidden_dropout_prob", "resid_pdrop", "residual_dropout", "dropout", default=0.0
    ),
    "--swiglu": Compared(lambda m: m.mlp, "a gated MLP with SiLU"),
    "--quick-geglu": Compared(lambda m: m.mlp, "a gated MLP with quick GELU"),
    "--squared-relu": Compared(lambda m: m.mlp, "a plain MLP with squared ReLU"),
    "--openai-gelu": Compared(lambda m: m.mlp, "a plain MLP with tanh GELU"),
    "--activation-func-clamp-value": Compared(lambda m: m.of_experts(lambda one: getattr(one.experts, "limit", None))),
    "--glu-linear-offset": Compared(lambda m: float(m.mlp == "a gated MLP with quick GELU")),
    "--normalization": Compared(lambda m: m.normalization),
    "--norm-epsilon": Compared(lambda m: m.norm_epsilon),
    "--apply-layernorm-1p": Compared(lambda m: m.norm_scale, "norms that scale by 1 + weight"),
    "--disable-bias-linear": Compared(
        _biases, "no biases", lambda _, m, c: "--add-qkv-bias" in c.taken and not m.biased(query_key_value=False)
    ),
    "--add-qkv-bias": _switch("biases in queries, keys and values", lambda m: m.biased(query_key_value=True)),
    # Attention
    "--qk-layernorm": _switch("norms on queries and keys", lambda m: m.has_query_key_norms),
    "--attention-output-gate": _switch("a gate on attention's output", lambda m: m.architecture.plan.gated_query),
    "--attn-logit-softcapping": _setting("attn_logit_softcapping"),
    "--softmax-type": Compared(
        lambda m: "learnable" if any(name.endswith(".sinks") for name, _ in m.layers.named_parameters()) else "vanilla"
    ),
    "--window-size": Compared(_window),
    "--window-attn-skip-freq": _pattern(lambda m: m.layer_types("sliding_attention"), lambda n, i: (i + 1) % n),
    "--multi-latent-attention": _switch("latent attention", lambda m: m.setting("kv_lora_rank")),
    "--q-lora-rank": _setting("q_lora_rank"),
    "--kv-lora-rank": _setting("kv_lora_rank"),
    "--qk-head-dim": _setting("qk_nope_head_dim"),
    "--qk-pos-emb-head-dim": _setting("qk_rope_head_dim"),
    "--v-head-dim": _setting("v_head_dim"),
    "--experimental-attention-variant": Compared(
        lambda m: "gdn" if m.architecture.plan.linear_attention else None,
        also=lambda name, m, c: name == "gated_delta_net" and m.architecture.plan.linear_attention,
    ),
    "--linear-attention-freq": _pattern(lambda m: m.layer_types("linear_attention"), lambda n, i: (i + 1) % n),
    "--linear-conv-kernel-dim": _setting("linear_conv_kernel_dim"),
    "--linear-key-head-dim": _setting("linear_key_head_dim"),
    "--linear-value-head-dim": _setting("linear_value_head_dim"),
    "--linear-num-key-heads": _setting("linear_num_key_heads"),
    "--linear-num-value-heads": _setting("linear_num_value_heads"),
    # Positions. M-RoPE and YaRN are kinds of RoPE.
    "--max-position-embeddings": _setting("max_position_embeddings"),
    "--position-embedding-type": Compared(
        _positions, also=lambda kind, m, c: kind == "rope" and _positions(m) in ("mrope", "yarn")
    ),
    "--use-rotary-position-embeddings": _switch("RoPE", lambda m: m.rope("rope_theta")),
    "--no-position-embedding": _switch("no table of positions", lambda m: not m.has_position_table, "one"),
    "--rotary-base": _rope("rope_theta"),
    "--rotary-percent": _rope("partial_rotary_factor", 1.0),
    "--mrope-section": _rope("mrope_section"),
    "--no-rope-freq": _pattern(
        lambda m: [1 - has_rope for has_rope in m.setting("no_rope_layers", default=())] or None,
        lambda n, i: (i + 1) % n == 0,
    ),
    "--rope-type": Compared(lambda m: {"default": "rope"}.get(kind := m.rope("rope_type", "default"), kind)),
    "--use-rope-scaling": _switch("Llama 3's scaling of RoPE", lambda m: m.rope("rope_type") == "llama3"),
    "--rope-scaling-factor": _FACTOR,
    "--rotary-scaling-factor": _FACTOR,
    "--rotary-seq-len-interpolation-factor": Compared(
        lambda m: m.rope("factor") if m.rope("rope_type") == "linear" else 1
    ),
    "--original-max-position-embeddings": _FIRST_LENGTH,
    "--yarn-original-max-position-embeddings": _FIRST_LENGTH,
    "--yarn-beta-fast": _rope("beta_fast"),
    "--yarn-beta-slow": _rope("beta_slow"),
    "--mscale": _rope("mscale"),
    "--mscale-all-dim": _rope("mscale_all_dim"),
    # Experts
    "--num-experts": Compared(lambda m: m.of_experts(lambda one: one.size)),
    "--moe-router-topk": _size("experts_per_token"),
    "--moe-layer-freq": _pattern(lambda m: m.expert_layers if m.mixtures else None, lambda n, i: i % n == 0),
    "--moe-ffn-hidden-size": Compared(lambda m: m.expert_width),
    "--moe-shared-expert-intermediate-size": Compared(_shared_width),
    "--moe-shared-expert-gate": _switch("a gate on the shared experts", lambda m: m.has_module("shared_expert_gate$")),
    "--moe-router-score-function": Compared(lambda m: m.of_experts(lambda one: one.score_function)),
    "--moe-router-pre-softmax": _switch(
        "a softmax over all experts that is not normalised again", _weighs_before_choosing
    ),
    "--moe-router-num-groups": _setting("n_group"),
    "--moe-router-group-topk": _setting("topk_group"),
    "--moe-router-topk-scaling-factor": Compared(
        lambda m: m.setting("routed_scaling_factor", default=1.0) if m.mixtures else None
    ),
    "--moe-router-load-balancing-type": Compared(
        lambda m: ["seq_aux_loss"] if m.mixtures else None, also=_is_the_balance_loss
    ),
    # The vision tower
    "--patch-dim": Compared(lambda m: m.of_tower("patch_size")),
    "--img-h": Compared(lambda m: m.of_tower("image_size", 0)),
    "--img-w": Compared(lambda m: m.of_tower("image_size", 1)),
}
# Whose value it is, where that is not config.json's.
SAYS = {"--moe-router-load-balancing-type": "megamm's balance loss for this model, taken over each sample, is"}
