"""Expert parallelism: Megatron's dispatcher takes each token to the ranks of its experts, and back."""

import copy
import functools
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from megamm.parallel.pieces import Cut, cut_parameter

from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher


def shard_experts(experts: nn.Module, group: dist.ProcessGroup) -> dict[nn.Parameter, Cut]:
    """Keeps this rank's run of whole experts, with their adapters."""
    cuts = []
    for name, whole in list(experts.named_parameters(recurse=False)):
        total, share, rank = len(whole), len(whole) // group.size(), group.rank()
        cuts.append(cut_parameter(experts, name, 0, rank, [share]))
        if (adapter := getattr(experts, f"{name}_lora", None)) is not None:
            cuts.append(cut_parameter(adapter, "A", 0, rank, [share * adapter.rank]))
            cuts.append(cut_parameter(adapter, "B", 1, rank, [share] * adapter.rank, [total] * adapter.rank))
    return dict(cuts)


def dispatch_tokens(experts: Any, config: Any, groups: ProcessGroupCollection, total: int, chosen: int) -> None:
    config = copy.copy(config)
    config.num_moe_experts, config.moe_router_topk = total, chosen
    share, rank = total // groups.ep.size(), groups.ep.rank()
    dispatcher = MoEAlltoAllTokenDispatcher(share, list(range(rank * share, (rank + 1) * share)), config, groups)
    experts.forward = functools.partial(_forward, experts, dispatcher)


def _forward(
    experts: Any, dispatcher: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
) -> torch.Tensor:
    weights = top_k_weights.new_zeros(len(hidden_states), dispatcher.num_experts)  # [S, E]
    routed = torch.zeros_like(weights, dtype=torch.bool).scatter_(1, top_k_index, True)
    sent = dispatcher.dispatch_preprocess(hidden_states, routed, weights.scatter(1, top_k_index, top_k_weights))
    rows, counts, weights = dispatcher.dispatch_postprocess(*dispatcher.token_dispatch(*sent))  # sorted by expert
    gate, up = _project(experts, "gate_up_proj", rows, counts).chunk(2, -1)
    # The router's weight is applied before the last matmul, where the rows are narrow.
    rows = _project(experts, "down_proj", experts.act_fn(gate) * up * weights[:, None].to(up.dtype), counts)
    return dispatcher.combine_postprocess(dispatcher.token_combine(dispatcher.combine_preprocess(rows)))


def _project(experts: nn.Module, name: str, rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    output, adapter = grouped_linear(rows, getattr(experts, name), counts), getattr(experts, f"{name}_lora", None)
    return output if adapter is None else output + adapter(rows, counts)


def grouped_linear(rows: torch.Tensor, weights: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """Each run of `counts[e]` rows times `weights[e].T`. An expert without rows gets a gradient of zeros."""
    aligned = all(size * weights.element_size() % 16 == 0 for size in weights.shape[1:])
    if aligned and weights.data_ptr() % 16 == 0:  # as the kernel needs
        ends = counts.cumsum(0).to(rows.device, torch.int32, non_blocking=True)
        return F.grouped_mm(rows, weights.transpose(1, 2), offs=ends)
    return torch.cat(list(map(F.linear, rows.split(counts.tolist()), weights.unbind())))
