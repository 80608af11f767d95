"""A model in Megatron's terms, read from its config and its modules. None means that it has no such thing."""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers.pytorch_utils import Conv1D

from megamm.families.mixtures import Mixture, is_transposed, own_balance_coefficient
from megamm.families.skeleton import DecoderSizes
from megamm.models.architecture import Architecture

SEVERAL = "values that differ by layer"
_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "SiLU": F.silu,
    "GELU": F.gelu,
    "tanh GELU": functools.partial(F.gelu, approximate="tanh"),
    "quick GELU": lambda x: x * torch.sigmoid(1.702 * x),
    "squared ReLU": lambda x: F.relu(x).square(),
    "ReLU": F.relu,
}
_PROJECTIONS = (nn.Linear, Conv1D)
_GATES = re.compile(r"\b(gate_proj|gate_up_proj|w3|v1|input_linear)\b")
_QUERY_KEY_VALUE = re.compile(r"\b(q|k|v|qkv)_proj\b|query_key_value|c_attn|Wqkv")
_QUERY_KEY_NORM = re.compile(r"(?<!cross_attn\.)\b(q|k|qk|query|key|q_a|kv_a)_(layer_?)?norm\b")
_POSITION_TABLE = re.compile(r"\b(embed_positions|wpe|position_embeddings?)\.weight$")


class ModelFacts:
    def __init__(self, architecture: Architecture) -> None:
        self.architecture, self.mixtures = architecture, architecture.mixtures
        self.layers: Any = architecture.skeleton.get_submodule(architecture.layers)
        text = architecture.config.get_text_config()
        by_layer = getattr(text, "is_heterogeneous", False)
        self._configs = [text.per_layer_config[n] for n in range(text.num_hidden_layers)] if by_layer else [text]

    def size(self, name: str) -> Any:
        """Returns a field of `DecoderSizes`."""
        if self.setting("num_attention_heads") is None:  # as in a state-space model
            return {"hidden": self.setting("hidden_size"), "vocabulary": self.setting("vocab_size")}.get(name)
        return _one(getattr(DecoderSizes.of(config), name) or None for config in self._configs)

    def setting(self, *names: str, default: Any = None) -> Any:
        """Returns the first of these that the language model's config has."""
        values = (_one(getattr(config, name, None) for config in self._configs) for name in names)
        return next((value for value in values if value is not None), default)

    def of_tower(self, name: str, axis: int = 0) -> Any:
        config = self.architecture.config
        value = getattr(getattr(getattr(config, "thinker_config", config), "vision_config", None), name, None)
        return value[axis] if isinstance(value, list | tuple) else value

    def of_experts(self, read: Callable[[Mixture], Any]) -> Any:
        return _one(map(read, self.mixtures))

    def balance_coefficient(self) -> float:
        return own_balance_coefficient(self.mixtures, self.architecture.config.get_text_config())

    def rope(self, name: str, default: Any = None) -> Any:
        """Returns one of RoPE's parameters, which a model may set for each type of layer."""
        parameters = self.setting("rope_parameters")
        if not isinstance(parameters, dict) or self.setting("position_embedding_type") == "nope":
            return SEVERAL if parameters == SEVERAL else None
        by_type = [one for one in parameters.values() if isinstance(one, dict)]
        return _one(one.get(name, default) for one in by_type or [parameters])

    def has_module(self, pattern: re.Pattern[str] | str) -> bool:
        modules = self.layers.named_modules()
        return any(re.search(pattern, name) and not isinstance(module, nn.Identity) for name, module in modules)

    def layer_types(self, kind: str) -> list[int] | None:
        """Returns 1 for each layer of that type, and 0 for the others."""
        types = self.setting("layer_types")
        return [int(one == kind) for one in types] if isinstance(types, list) else None

    @property
    def expert_layers(self) -> list[int]:
        paths = [f"{self.architecture.layers}.{number}." for number in range(len(self.layers))]
        return [int(any(mixture.path.startswith(path) for mixture in self.mixtures)) for path in paths]

    @property
    def expert_width(self) -> Any:
        return self.of_experts(lambda one: one.experts.down_proj.shape[1 if is_transposed(one.experts) else 2])

    @property
    def has_query_key_norms(self) -> bool:
        return any(_QUERY_KEY_NORM.search(name) for name, _ in self.layers.named_parameters())

    @property
    def has_position_table(self) -> bool:
        names = (name for name, _ in self.architecture.skeleton.named_parameters())
        return any(_POSITION_TABLE.search(name) and self.architecture.part_of(name) == "language" for name in names)

    def biased(self, query_key_value: bool) -> list[str]:
        """Returns the names of the projections with a bias: among those of queries, keys and values, or the others."""
        modules = ((name, module) for name, module in self.layers.named_modules() if isinstance(module, _PROJECTIONS))
        names = [name for name, module in modules if module.bias is not None]
        names += [name for name, _ in self.layers.named_parameters() if name.endswith("_proj_bias")]
        chosen = (name for name in names if bool(_QUERY_KEY_VALUE.search(name)) == query_key_value)
        return sorted({name.rpartition(".")[2] for name in chosen})

    @property
    def mlp(self) -> str | None:
        """Describes the MLP by what its activation computes, since a config may name another than its code runs."""
        if self.of_experts(lambda one: getattr(one.experts, "alpha", None)) == 1.702:
            return "a gated MLP with quick GELU"
        points = torch.linspace(-3, 3, 13)
        found = []
        for name, module in self.layers.named_modules():
            is_activation = re.search(r"(mlp|experts?|feed_forward|^\d+)\.(act|act_fn|activation|activation_fn)$", name)
            if is_activation and not list(module.parameters()):
                matches = (
                    kind for kind, run in _ACTIVATIONS.items() if torch.allclose(module(points), run(points), atol=1e-5)
                )
                found.append(next(matches, type(module).__name__))
        is_gated = any(_GATES.search(name) for name, _ in self.layers.named_parameters())
        kind = _one(found)
        return kind if kind in (None, SEVERAL) else f"{'a gated' if is_gated else 'a plain'} MLP with {kind}"

    @property
    def norm_epsilon(self) -> Any:
        return next(
            (getattr(self._norm, name) for name in ("variance_epsilon", "eps") if hasattr(self._norm, name)), None
        )

    @property
    def normalization(self) -> str | None:
        if (output := self._normalized(weight=1.0)) is None:
            return None
        return "LayerNorm" if abs(output.mean()) < 1e-3 else "RMSNorm"

    @property
    def norm_scale(self) -> str | None:
        if (output := self._normalized(weight=0.0)) is None or getattr(self._norm, "weight", None) is None:
            return None
        return "norms that scale by 1 + weight" if output.any() else "norms that scale by their weight"

    @property
    def _norm(self) -> nn.Module | None:
        norms = (child for child in self.layers[0].children() if type(child).__name__.endswith("Norm"))
        return next((norm for norm in norms if not list(norm.children())), None)

    def _normalized(self, weight: float) -> torch.Tensor | None:
        """Runs the first layer's norm on positive values, with that weight and no bias."""
        if self._norm is None:
            return None
        held = {name: torch.full(x.shape, weight * (name != "bias")) for name, x in self._norm.named_parameters()}
        values = torch.linspace(1, 2, self.architecture.sizes.hidden)[None, None]
        return torch.func.functional_call(self._norm, held, (values,))


def _one(values: Iterable[Any]) -> Any:
    first, *others = list(values) or [None]
    return first if all(other == first for other in others) else SEVERAL
