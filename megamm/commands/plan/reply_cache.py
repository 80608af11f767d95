"""The bytes that a rank's layers remember of the rows that `--eval-generate` replies to at once."""

from typing import Any

from megamm.commands.plan.layouts import Candidate
from megamm.commands.plan.workload import Workload
from megamm.models.layers.cache import room_for
from megamm.parallel.tensor import kv_heads_of


def cached_tokens(workload: Workload) -> int:
    """Returns those of each row. A held-out prompt is taken to be as long as the longest sample that trains."""
    return room_for(workload.steps.longest + workload.config.generation.max_new_tokens)


def cache_bytes(workload: Workload, layout: Candidate, rank: int) -> int:
    """Context parallelism does not divide it, as those ranks reply to different rows."""
    model, sizes = workload.model, workload.model.sizes
    layers, tp = model.skeleton.get_submodule(model.layers), layout.tp
    heads = max(len(kv_heads_of(sizes, one, tp)) for one in range(tp))
    of_attention = cached_tokens(workload) * heads * (2 * sizes.head_dim - sizes.narrower_values) * layout.value_bytes
    own = (index for chunk in layout.chunks_of(rank) for index in layout.layers_of(chunk, sizes.layers))
    nets = (model.plan.linear_attention_of(layers[index]) for index in own)
    of_row = sum(of_attention if net is None else _state_bytes(net, layout) for net in nets)
    return workload.config.generation.rows * of_row


def _state_bytes(net: Any, layout: Candidate) -> int:
    """Linear attention keeps its convolution's inputs, and a state in fp32."""
    keys = -(-net.num_k_heads // layout.tp)
    values = keys * net.num_v_heads // net.num_k_heads
    recent = net.conv1d.weight.shape[2] * (2 * keys * net.head_k_dim + values * net.head_v_dim)
    return recent * layout.value_bytes + 4 * values * net.head_k_dim * net.head_v_dim
