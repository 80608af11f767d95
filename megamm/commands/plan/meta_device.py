"""Lets a stage run on the meta device, where tensors have shapes and no values, among ranks that do not exist."""

import contextlib
import dataclasses
import functools
import gc
import io
import os
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # the collectives' meta kernels
import torch.nn.functional as F
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves

from megamm.compat.cpu_device import run_megatron_on_cpu
from megamm.compat.output import hidden_import_warnings
from megamm.kernels.choice import active, use_kernels

from megatron.core import parallel_state
from megatron.core.parallel_state import RankGenerator
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.training.global_vars import unset_global_variables

META = torch.device("meta")
_OBJECTS_BETWEEN_COLLECTIONS = 200_000  # A rank's modules are made and dropped without being scanned in between.
_without_a_gpu = functools.cache(run_megatron_on_cpu)


@contextlib.contextmanager
def megatron_on_meta(ranks: int) -> Iterator[None]:
    _without_a_gpu()
    patches = (
        contextlib.redirect_stdout(io.StringIO()),  # Megatron's lists of arguments
        hidden_import_warnings(),
        mock.patch.dict(os.environ, RANK="0", WORLD_SIZE=str(ranks)),
        mock.patch.object(sys, "excepthook", sys.excepthook),  # Each process group would wrap it once more.
        mock.patch.object(torch.cuda, "current_device", lambda: META),
        mock.patch.object(dist, "all_gather_object", _gather_own),
        mock.patch.object(parallel_state, "create_group", functools.partial(_own_group, parallel_state.create_group)),
        mock.patch.object(RankGenerator, "get_ranks", _remembering(RankGenerator.get_ranks)),
        mock.patch.object(torch, "zeros_like", functools.partial(_zeros_like, torch.zeros_like)),
        mock.patch.object(F, "scaled_dot_product_attention", _flash_attention),
        mock.patch.object(F, "grouped_mm", functools.partial(_grouped_mm, F.grouped_mm)),
        mock.patch.object(torch.Tensor, "__bool__", lambda x: not x.is_meta and torch._C.TensorBase.__bool__(x)),
    )
    with contextlib.ExitStack() as stack:
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        stack.callback(unset_global_variables)
        stack.callback(use_kernels, active())
        use_kernels(dataclasses.replace(active(), grouped_matmul=True))
        for patch in patches:
            stack.enter_context(patch)
        yield


@contextlib.contextmanager
def fake_rank(rank: int, ranks: int, config: Any) -> Iterator[ProcessGroupCollection]:
    """Yields Megatron's groups, as that rank has them. Their collectives return at once."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        parallel_state.initialize_model_parallel(
            config.tensor_model_parallel_size,
            config.pipeline_model_parallel_size,
            config.virtual_pipeline_model_parallel_size,
            context_parallel_size=config.context_parallel_size,
            expert_model_parallel_size=config.expert_model_parallel_size,
            expert_tensor_parallel_size=config.expert_tensor_parallel_size,
            create_gloo_process_groups=False,
        )
        yield ProcessGroupCollection.use_mpu_process_groups()
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _own_group(stock: Any, ranks: list[int] | None = None, *args: Any, **kwargs: Any) -> Any:
    """Makes only the groups that this rank is in. No other rank waits for it to take part in the rest."""
    is_member = ranks is None or dist.get_rank() in ranks
    return stock(ranks, *args, **kwargs) if is_member else dist.GroupMember.NON_GROUP_MEMBER


def _remembering(stock: Any) -> Any:
    """Has Megatron list a layout's groups once, and not again for each rank."""
    known: dict[tuple[str, str], list[list[int]]] = {}

    def get_ranks(generator: Any, token: str) -> list[list[int]]:
        if (key := (repr(vars(generator)), token)) not in known:
            known[key] = stock(generator, token)
        return [ranks.copy() for ranks in known[key]]

    return get_ranks


def _zeros_like(stock: Any, tensor: torch.Tensor, **options: Any) -> torch.Tensor:
    """Avoids torch's meta kernel, which is slow, and which each parameter of each rank would pass for nothing."""
    return tensor.detach() if tensor.is_meta and options == {"device": META} else stock(tensor, **options)


def _gather_own(gathered: list[Any], own: Any) -> None:
    gathered[:] = [own] * len(gathered)


def _flash_attention(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, **options: Any) -> torch.Tensor:
    """Runs the flash kernel. On meta, torch would choose the one that keeps the whole matrix of scores."""
    return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(query, key, value)[0]


def _grouped_mm(stock: Any, left: torch.Tensor, right: torch.Tensor, offs: torch.Tensor) -> torch.Tensor:
    """Multiplies in any dtype. torch 2.11's meta kernel takes only bf16, unlike its real ones."""
    try:
        return stock(left, right, offs=offs)
    except RuntimeError:
        if left.dtype == torch.bfloat16:
            raise
        return left @ right[0] if right.ndim == 3 else left.new_empty(len(offs), len(left), right.shape[1])
