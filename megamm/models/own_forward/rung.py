"""What the trial has shown of a model's own `forward`, and so the layouts that the model can take."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import nn

from megamm.data.encoding.whole_sample import Callings, ModelInputs

type Kind = tuple[str, str]  # of a module in a layer: its path there, and its class. A narrow copy has each kind.


def kind_of(path: str, module: nn.Module) -> Kind:
    return path, type(module).__name__


@dataclass(frozen=True)
class LogitRule:
    """The model's logits are `cap * tanh(scale * head(hidden) / cap)`, for the ids below `width` but the `barred`."""

    scale: float
    cap: float | None
    width: int
    barred: tuple[int, ...] = ()


@dataclass(frozen=True)
class TokenCuts:
    """How a layer runs on some of a sample's tokens."""

    axis: int  # of the tokens, in the residual stream
    mixers: frozenset[Kind]  # the layer's children that need all tokens
    # By the class of a layer: the axis of each other argument that is cut too, by its place or its name.
    side_inputs: Mapping[str, Mapping[int | str, int]]


@dataclass(frozen=True)
class Rung:
    """Where a field is a text, that is why the model does not allow it."""

    callings: Callings
    logits: LogitRule
    changing: frozenset[str]  # the classes of modules whose buffers training would change
    rewrites_weights: bool  # In evaluation its `forward` writes to its parameters, as RWKV's does to rescale them.
    tuples: Mapping[str, int] | str  # for `trace_forward`
    shared_blocks: frozenset[Kind]  # whose output is the sum of what ranks make of their shares of its heads or width
    token_cuts: TokenCuts | str
    dispatches_experts: bool  # megamm's loop over the experts may take the place of the model's.
    uneven_experts: str | None  # why ranks with other samples would not call their experts alike
    unread_token: int | None  # an added one that the model's code does not take for text
    filler: ModelInputs  # a short sample, for a rank that must keep others company

    @property
    def defers_layers(self) -> bool:
        return not isinstance(self.tuples, str)
