"""Routed experts: each token's row goes to its experts, under expert parallelism on other ranks, and comes back."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from megamm.families.mixtures import is_transposed, weights_inputs
from megamm.kernels.fusion import fused
from megamm.kernels.grouped import Groups, grouped_linear
from megamm.kernels.permutation import Permutation
from megamm.parallel.exchange import Exchange
from megamm.parallel.pieces import Cut, cut_parameter


def shard_experts(experts: nn.Module, group: dist.ProcessGroup) -> dict[nn.Parameter, Cut]:
    """Keeps this rank's run of whole experts, with their adapters."""
    cuts, total, rank = [], len(experts.get_parameter("down_proj")), group.rank()
    share = total // group.size()
    for name, whole in list(experts.named_parameters()):
        if "_lora." in name or whole.ndim < 2:  # A vector, such as a norm's, serves all experts.
            continue
        cuts.append(cut_parameter(experts, name, 0, rank, [share]))
        if (adapter := getattr(experts, f"{name}_lora", None)) is not None:
            cuts.append(cut_parameter(adapter, "A", 0, rank, [share * adapter.rank]))
            cuts.append(cut_parameter(adapter, "B", 1, rank, [share] * adapter.rank, [total] * adapter.rank))
    return dict(cuts)


def dispatch_tokens(
    experts: Any,
    group: dist.ProcessGroup,
    in_place: bool,
    in_halves: bool = False,
    meanwhile: Callable[[], None] | None = None,
) -> None:
    """Replaces the experts' loop. With `in_place`, the weights' gradients are added to their `main_grad`.

    Across ranks, `in_halves` has one half of the tokens travel while the experts work on the other, and `meanwhile`
    is called while the tokens are on their way out.
    """
    if group.size() == 1:
        experts.forward = functools.partial(_on_this_rank, experts, in_place)
    else:
        experts.forward = functools.partial(_across_ranks, experts, group, in_place, in_halves, meanwhile)


def _on_this_rank(
    experts: Any,
    in_place: bool,
    hidden_states: torch.Tensor,  # [S, H]
    top_k_index: torch.Tensor,  # [S, k]
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    by_expert = Permutation.of(top_k_index, len(experts.down_proj))
    weights, groups = by_expert.sort(top_k_weights), Groups(by_expert.ends)
    return by_expert.collect(_run(experts, in_place, by_expert.spread(hidden_states), weights, groups))


def _across_ranks(
    experts: Any,
    group: dist.ProcessGroup,
    in_place: bool,
    in_halves: bool,
    meanwhile: Callable[[], None] | None,
    hidden_states: torch.Tensor,
    top_k_index: torch.Tensor,
    top_k_weights: torch.Tensor,
) -> torch.Tensor:
    def parts(x: torch.Tensor) -> Sequence[torch.Tensor]:
        return x.split([len(x) // 2, len(x) - len(x) // 2]) if in_halves else [x]

    orders = [Permutation.of(chosen, len(experts.down_proj) * group.size()) for chosen in parts(top_k_index)]
    # [ranks, parts, experts of a rank]
    sent = torch.stack([Groups(order.ends).counts.view(group.size(), -1) for order in orders], 1)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    routes = _rows_by_rank(sent, received, [len(order.sources) for order in orders])

    going = []
    for order, rows, weights, route in zip(orders, parts(hidden_states), parts(top_k_weights), routes, strict=True):
        going.append((Exchange(order.sort(weights), group, *route), Exchange(order.spread(rows), group, *route)))
    if meanwhile is not None:
        meanwhile()
    returning = []
    for (of_weights, of_rows), counts, (to_each, from_each) in zip(going, received.unbind(1), routes, strict=True):
        # Rows arrive rank by rank, and the grouped matmul takes them expert by expert.
        own = torch.arange(counts.shape[1], device=counts.device).repeat(group.size())
        arrived = own.repeat_interleave(counts.flatten(), output_size=sum(from_each))
        by_own_expert = Permutation.of(arrived[:, None], counts.shape[1])
        weights, rows = by_own_expert.spread(of_weights.wait()), by_own_expert.spread(of_rows.wait())
        rows = by_own_expert.collect(_run(experts, in_place, rows, weights, Groups(by_own_expert.ends)))
        returning.append(Exchange(rows, group, from_each, to_each))
    outputs = [order.collect(exchange.wait()) for order, exchange in zip(orders, returning, strict=True)]
    return torch.cat(outputs) if in_halves else outputs[0]


def _rows_by_rank(sent: torch.Tensor, received: torch.Tensor, totals: list[int]) -> list[list[list[int]]]:
    """Returns how many of each part's rows this rank sends to each rank, and gets. This is the layer's one wait."""
    if sent.is_meta:  # There are no counts to read, so `megamm plan` gets an even routing.
        return [[[(total + rank) // len(sent) for rank in range(len(sent))]] * 2 for total in totals]
    return torch.stack([sent, received]).sum(3).permute(2, 0, 1).tolist()


def _run(experts: Any, in_place: bool, rows: torch.Tensor, weights: torch.Tensor, groups: Groups) -> torch.Tensor:
    """Runs this rank's experts on rows that are sorted by them."""

    def project(name: str, x: torch.Tensor) -> torch.Tensor:
        output = grouped_linear(x, getattr(experts, name), groups, in_place, is_transposed(experts))
        if getattr(experts, "has_bias", False):  # As a matmul, its gradient is summed in a fixed order.
            output = output + grouped_linear(x.new_ones(len(x), 1), getattr(experts, f"{name}_bias")[..., None], groups)
        adapter = getattr(experts, f"{name}_lora", None)
        return output + adapter(x, groups) if adapter is not None and adapter.is_on else output

    # The router's weights go where the rows are narrow, unless the model needs them earlier or later.
    first = "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj"
    if weights_inputs(experts):
        return project("down_proj", _activate(project(first, _weighted(rows, weights)), None, experts))
    has_norm = getattr(experts, "has_post_expert_norm", False)
    if not (experts.has_bias or has_norm):
        return project("down_proj", _activate(project(first, rows), weights, experts))
    output = project("down_proj", _activate(project(first, rows), None, experts))
    if has_norm:
        expert_of = torch.searchsorted(groups.ends, torch.arange(len(rows), device=rows.device).int(), right=True)
        output = experts._apply_post_expert_norm(output, expert_of)
    return _weighted(output, weights)


@fused(0, 0)
def _activate(projected: torch.Tensor, weights: torch.Tensor | None, experts: Any) -> torch.Tensor:
    """Returns the input of the experts' second matmul, by their own gate function if they have one."""
    if not hasattr(experts, "_apply_gate"):
        gate, up = projected.chunk(2, 1)
        inner = experts.act_fn(gate) * up
    elif experts.has_gate:
        inner = experts._apply_gate(projected)
    else:
        inner = experts.act_fn(projected)
    return inner if weights is None else _weighted(inner, weights)


def _weighted(rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Multiplies in the wider of the two dtypes."""
    return (rows * weights[:, None]).to(rows.dtype)
