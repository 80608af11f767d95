"""Loads the stock model, whole or with its decoder's layers split over the ranks."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import GenerationConfig, PreTrainedModel

from megamm.checkpoint.weights.adapter import AdapterWeights
from megamm.checkpoint.weights.on_top import RunWeights
from megamm.checkpoint.weights.whole import Weights
from megamm.compat.stock_kernels import use_torch_linear_attention
from megamm.hf.hub import fetch_weights
from megamm.hf.quantized.folder import open_folder
from megamm.hf.source import HFSource
from megamm.kernels.attention import keep_sdpa_off_cudnn
from megamm.models.attention_shapes import changes_scores
from megamm.models.own_forward.architecture import OwnForwardArchitecture, keep_score_caps
from megamm.parallel.pieces import piece_of
from megamm.parallel.transfer import fill


def open_weights(source: HFSource) -> tuple[Weights, str]:
    """Returns the model's stored weights and their fingerprint."""
    store = open_folder(fetch_weights(source.address))
    weights = Weights(store, source.architecture, seed=0)
    weights.check(allow_unexpected=True)
    return weights, store.fingerprint()


def load_model(source: HFSource, weights: RunWeights, device: torch.device, dtype: torch.dtype, sharded: bool) -> Any:
    """Returns it with any adapter merged. Only layers are `sharded`, so ranks need not agree on their rows' media."""
    keep_sdpa_off_cudnn()
    model = source.architecture.build().eval().requires_grad_(False)
    if device.type == "cpu":
        model.set_experts_implementation("eager")  # There the grouped product is no faster, and refuses odd widths.
        use_torch_linear_attention(model)
    decoder = model.get_submodule(source.family.decoder)
    in_fp32: set[torch.Tensor] = set()
    if isinstance(source.architecture, OwnForwardArchitecture):
        in_fp32 = _prepare_own_forward(model, source.architecture, dtype)
    elif changes_scores(source.architecture):  # SDPA would drop a cap on the scores.
        decoder.set_attn_implementation("eager")
    writer = model.get_submodule("thinker" if hasattr(model, "thinker") else "")  # the part that writes, not speaks
    split = set(decoder.layers.parameters()) if sharded else set()
    for parameter in model.parameters():
        if parameter in split:
            parameter.data = parameter.data.to(dtype)
        else:  # in place, which keeps a tied head tied
            placed = torch.empty_like(parameter, device=device, dtype=None if parameter in in_fp32 else dtype)
            torch.utils.swap_tensors(parameter, torch.nn.Parameter(placed, requires_grad=False))
    if sharded:
        mesh = init_device_mesh(device.type, (dist.get_world_size(),), mesh_dim_names=("shard",))
        whole = set(decoder.parameters()) - split
        for layer in decoder.layers:
            fully_shard(layer, mesh=mesh, reshard_after_forward=True)
        fully_shard(decoder, mesh=mesh, ignored_params=whole)
    model._apply(lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device))

    tensors = {tensor: name for name, tensor in reversed(model.state_dict(keep_vars=True).items())}  # first names
    pieces = {name: piece_of(tensor) for tensor, name in tensors.items()}
    if isinstance(weights, AdapterWeights):
        fill(weights.base.by_key(pieces), weights.read_merged)
    else:
        fill(weights.to_load(pieces), weights.read)
    with contextlib.suppress(OSError):  # as in from_pretrained, the config's own settings then stay
        writer.generation_config = GenerationConfig.from_pretrained(source.folder)
    return writer


def _prepare_own_forward(model: Any, architecture: OwnForwardArchitecture, dtype: torch.dtype) -> set[torch.Tensor]:
    """Does what from_pretrained would besides casting the parameters, and returns those that it leaves in fp32."""
    keep_score_caps(model)
    if dtype == torch.float32:
        return set()
    for name, buffer in model.named_buffers():
        if buffer.dtype == torch.float32 and name not in architecture.in_fp32:
            buffer.data = buffer.data.to(dtype)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.config.dtype = dtype
    return {x for name, x in model.named_parameters() if name in architecture.in_fp32 or not x.is_floating_point()}
