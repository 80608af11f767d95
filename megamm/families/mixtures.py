"""Finds the mixtures of experts in a module tree by their structure: the experts, their router and its bias."""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle
from transformers.modeling_layers import GradientCheckpointingLayer

# A balancing bias, in a model or in its files.
BIAS = re.compile(r"(^|\.)(e_score_correction_bias|expert_bias|router_bias|balancing_biases)$")
# These experts are outside transformers' interface. Their block weights the inputs, and gives every expert every row.
_WEIGHTING_INPUTS = ("Llama4TextExperts",)
_SHARED = ("shared_expert", "shared_experts", "shared_mlp")
_SCORE_FUNCTIONS = ("sqrtsoftplus", "sigmoid", "softmax")


class Mixture(NamedTuple):
    path: str  # of the experts
    experts: Any
    block: Any  # holds the experts and the router. It may be the decoder layer itself.
    router: nn.Module | None
    bias: str | None  # the path of what the router adds to its scores in choosing experts, to balance them

    @property
    def size(self) -> int:
        """The number of experts."""
        return len(self.experts.down_proj)

    @property
    def shared(self) -> nn.Module | None:
        """The block's shared experts, if they take nothing but its input."""
        found = [child for name, child in self.block.named_children() if name in _SHARED]
        if len(found) != 1 or isinstance(self.block, GradientCheckpointingLayer):
            return None
        return found[0] if len(inspect.signature(type(found[0]).forward).parameters) == 2 else None

    @property
    def score_function(self) -> str | None:
        """The name, as in Megatron, of what makes the router's scores from its logits."""
        settings = (*vars(self.router).values(), getattr(getattr(self.experts, "config", None), "scoring_func", None))
        named = [value for value in settings if isinstance(value, str) and value in _SCORE_FUNCTIONS]
        found = named[:1] or [name for name in _SCORE_FUNCTIONS if name in self._routing_code] or ["softmax"]
        return found[0] if len(found) == 1 else None

    @property
    def takes_top_logits(self) -> bool:
        """Whether the router chooses the experts with the largest logits, and heeds no bias and no groups."""
        return self.bias is None and "topk" in self._routing_code and "group" not in self._routing_code

    @property
    def can_skip(self) -> bool:
        """Whether the router has more choices than there are experts. The others leave a token as it is, or drop it."""
        return any(BIAS.search(name) and bias.shape[-1] > self.size for name, bias in self.block.named_buffers())

    def on_logits(self, note: Callable[[torch.Tensor], None]) -> RemovableHandle:
        """Calls `note` with the router's logits [S, E], each time that it runs."""
        assert self.router is not None
        place = 1 if weights_inputs(self.experts) else 0
        # A router that calls a linear layer of its own for them may return probabilities in place of logits.
        linears = [
            child
            for name, child in self.router.named_children()
            if isinstance(child, nn.Linear) and f"self.{name}(" in self._routing_code
        ]
        return (linears[-1] if linears else self.router).register_forward_hook(
            lambda module, args, output: note((output[place] if isinstance(output, tuple) else output).flatten(0, -2))
        )

    @property
    def _routing_code(self) -> str:
        kind: Any = type(self.block if type(self.router) is nn.Linear else self.router)
        return _code_of(kind)


def is_experts(module: nn.Module) -> bool:
    return hasattr(module, "is_concatenated") or weights_inputs(module)


def weights_inputs(experts: nn.Module) -> bool:
    return type(experts).__name__ in _WEIGHTING_INPUTS


def is_transposed(experts: Any) -> bool:
    """Returns whether the matrices are [E, in, out]."""
    return weights_inputs(experts) or experts.is_transposed


def find_mixtures(root: nn.Module) -> list[Mixture]:
    mixtures = []
    for path, experts in root.named_modules():
        if is_experts(experts):
            parent = path.rpartition(".")[0]
            block = root.get_submodule(parent)
            router = next((getattr(block, name) for name in ("gate", "router") if hasattr(block, name)), None)
            bias = next((name for name, _ in block.named_buffers(parent) if BIAS.search(name)), None)
            mixtures.append(Mixture(path, experts, block, router, bias))
    return mixtures


def make_biases_buffers(model: nn.Module) -> None:
    """Turns each balancing bias that is a parameter into a buffer, which nothing trains, decays or casts."""
    for name, parameter in list(model.named_parameters()):
        if BIAS.search(name):
            path, _, leaf = name.rpartition(".")
            delattr(owner := model.get_submodule(path), leaf)
            owner.register_buffer(leaf, torch.zeros(parameter.shape) if parameter.is_meta else parameter.data.float())


def why_unwatched(mixtures: Sequence[Mixture]) -> str | None:
    """Returns why the routers' losses and loads cannot be worked out, if that is so."""
    if any(one.router is None or one.score_function is None for one in mixtures):
        return "megamm cannot tell how its routers score the experts"
    if any(one.can_skip for one in mixtures):
        return "its routers may also send a token to no expert"
    layers = {re.sub(r"(\.\d+)\.\D*$", r"\1", one.path) for one in mixtures}
    if len(layers) < len(mixtures):
        return "a layer shares its tokens among several routers"
    if len({one.size for one in mixtures}) > 1:
        return "its layers differ in their number of experts"
    return None


def own_balance_coefficient(mixtures: Sequence[Mixture], text_config: Any) -> float:
    """Returns the weight of the balance loss in the model's own `forward`, or 0 if that has none."""
    has_loss = hasattr(inspect.getmodule(type(mixtures[0].experts)), "load_balancing_loss_func")
    return (getattr(text_config, "router_aux_loss_coef", None) or 0.0) if has_loss else 0.0


@functools.cache
def _code_of(kind: type) -> str:
    """Returns the source of a class without its comments and docstrings."""
    return re.sub(r'(?s)""".*?"""|#[^\n]*', "", inspect.getsource(kind))
