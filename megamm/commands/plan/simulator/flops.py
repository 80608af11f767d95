"""A model's FLOPs for each unit of work, by the part of the model and the direction of the pass."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from megamm.commands.plan.workload import Workload
from megamm.data.batch import Work
from megamm.data.setup import TOWER_WORK
from megamm.families.family import COMPONENTS
from megamm.families.mixtures import is_experts
from megamm.models.architecture import Architecture
from megamm.models.flops import FlopCounter

TOKENS, ATTENDED, MEDIA_TOKENS = map(Work._fields.index, ("tokens", "attended", "media_tokens"))
_IN_TOWERS = np.isin(Work._fields, TOWER_WORK)
_IN_LAYERS = np.isin(Work._fields, ("tokens", "attended"))


class ModelFlops(NamedTuple):
    """Each array starts with the direction. `towers` and `head` go on with the fields of `Work`."""

    model: Architecture
    trains: bool  # whether its layers have a backward pass
    deepstack: int  # the further features of a media token, if the packs have media
    matmuls: np.ndarray  # of an average layer, for a token
    attention: np.ndarray  # of an average layer, for a query and a key
    towers: np.ndarray
    head: np.ndarray  # and whatever else the objective runs on the last stage
    # Shares of a layer's matmuls:
    in_attention: float
    in_experts: float
    in_shared_experts: float

    def of_a_layer(self, work: np.ndarray) -> float:
        return float(self.matmuls.sum() * work[TOKENS] + self.attention.sum() * work[ATTENDED])


def flops_of(workload: Workload) -> list[ModelFlops]:
    """Returns those of the model, and of its reference if it has one."""
    model, reference = workload.model, workload.objective.reference
    counted = workload.objective.flops(model, workload.config.optimizer.freeze)
    has_media = bool(workload.micro_batch.media)
    found = [_of_model(model, counted, has_media, trains=not model.is_frozen)]
    if reference:
        frozen = FlopCounter(reference.architecture, COMPONENTS)
        flops = _of_model(reference.architecture, frozen, has_media, trains=False)
        found.append(flops._replace(towers=0 * flops.towers) if reference.shares_inputs else flops)
    return found


def per_unit(count: Callable[[Work], float]) -> np.ndarray:
    """Returns the factor of each field in a count that is linear in the work."""
    return np.array([count(Work(*unit)) for unit in np.eye(len(Work._fields)).tolist()])


def _of_model(model: Architecture, count: Callable[[Work], float], has_media: bool, trains: bool) -> ModelFlops:
    stock, total = model.base if model.is_frozen else model, per_unit(count)
    forward = per_unit(FlopCounter(stock, COMPONENTS)) * (total != 0)
    slots = [Work._fields.index(field) for field in ("slots", "slots_attended")]
    forward[slots] = total[slots] / 3  # An objective's own layers train.
    both, depth = np.stack([forward, total - forward]), model.sizes.layers + model.added_layers
    layers = both * _IN_LAYERS * [[1], [trains]]
    sizes, towers, a_token = model.sizes, both * _IN_TOWERS, layers[0, TOKENS]
    projections = 2 * depth * sizes.hidden * sizes.head_dim * 2 * (sizes.heads + sizes.kv_heads)
    routed = shared = 0.0
    for name, module in stock.skeleton.named_modules() if sizes.experts else ():
        weights = sum(x.numel() for x in module.parameters(recurse=False))
        if is_experts(module):
            routed += 2 * weights * sizes.experts_per_token / sizes.experts
        elif ".shared_expert" in name:
            shared += 2 * weights
    shares = (min(1, part / max(1, a_token)) for part in (projections, routed, shared))
    head, deepstack = both - layers - towers, sizes.deepstack if has_media else 0
    matmuls, attention = layers[:, TOKENS] / depth, layers[:, ATTENDED] / depth
    return ModelFlops(model, trains, deepstack, matmuls, attention, towers, head, *shares)
