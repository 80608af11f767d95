"""Makes modules the units whose weights FSDP gathers at once, and has each unit start the next one's gather."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from megamm.parallel.fsdp.meshes import sharded_dimension


def precision(dtype: torch.dtype, in_fp32: Collection[nn.Parameter]) -> MixedPrecisionPolicy:
    """Parameters are gathered in `dtype`, but for those of `in_fp32`. Gradients are reduced in fp32."""
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    if not in_fp32:  # torch 2.11 has no override.
        return policy
    return dataclasses.replace(policy, param_dtype_override_fn=lambda x: x.dtype if x in in_fp32 else None)


class Units:
    def __init__(
        self,
        mesh: DeviceMesh,
        experts: Collection[nn.Parameter],
        expert_mesh: DeviceMesh | None,
        policy: MixedPrecisionPolicy,
    ) -> None:
        """`experts` are sharded over `expert_mesh`, and all other parameters over `mesh`."""
        self._mesh, self._experts, self._expert_mesh = mesh, set(experts), expert_mesh
        self._policy = policy
        self._parts: dict[nn.Module, list[Any]] = {}  # FSDP's units for each module: its own, and its experts'

    def shard(self, module: nn.Module, reshard_after_forward: bool) -> None:
        """Shards what the module holds beside the units within it."""
        experts = self._experts.intersection(module.parameters())
        parts = self._parts[module] = [self._unit(module, self._mesh, experts, reshard_after_forward)]
        if not experts:
            return
        assert self._expert_mesh is not None
        inner = _WithExperts(module, experts)
        parts.append(self._unit(inner, self._expert_mesh, set(inner.parameters()) - experts, reshard_after_forward))
        module.forward = inner.__call__
        parts[1].set_modules_to_backward_prefetch(parts[1:])  # The module's own unit says what comes next.
        if hasattr(parts[1], "set_reduce_scatter_max_input_buffers"):  # not in torch 2.11
            parts[1].set_reduce_scatter_max_input_buffers(2)  # or the module's reduction would wait for its experts'

    def adopt_experts(self, root: nn.Module) -> None:
        """Puts the experts' units where FSDP looks for them, which is among the root's descendants."""
        root.add_module("expert_units", nn.ModuleList(unit for parts in self._parts.values() for unit in parts[1:]))

    def prefetch(self, module: nn.Module, forward: Iterable[nn.Module], backward: Iterable[nn.Module]) -> None:
        """Has the gathers of those modules start as this one's forward or backward pass does.

        Each list begins with the module itself, for its experts if nothing has fetched them. That also stops FSDP's own
        guess, which gathers a frozen tower for a backward pass that never comes.
        """
        unit = self._parts[module][0]
        unit.set_modules_to_forward_prefetch([part for one in (module, *forward) for part in self._parts[one]])
        unit.set_modules_to_backward_prefetch([part for one in (module, *backward) for part in self._parts[one]])

    def _unit(self, module: nn.Module, mesh: DeviceMesh, ignored: set[nn.Parameter], reshard: bool) -> Any:
        unit = fully_shard(
            module,
            mesh=mesh,
            mp_policy=self._policy,
            reshard_after_forward=reshard,
            shard_placement_fn=functools.partial(_placement, mesh.size(mesh.ndim - 1)),
            ignored_params=ignored or None,
        )
        # Megatron divides the summed gradients by the number of tokens.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        return unit


class _WithExperts(nn.Module):
    """Holds a module's experts, and runs the module's whole `forward`.

    A unit has one mesh, so experts need their own. Were that the experts' module, it would be gathered for each sample
    that a layer takes apart, and ranks differ in their number of samples.
    """

    def __init__(self, module: nn.Module, experts: set[nn.Parameter]) -> None:
        super().__init__()
        self.owners = nn.ModuleList(x for x in module.modules() if not experts.isdisjoint(x.parameters(recurse=False)))
        self._run: Callable[..., Any] = module.forward

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)


def _placement(shards: int, parameter: nn.Parameter) -> Shard:
    return Shard(sharded_dimension(parameter.shape, shards))
