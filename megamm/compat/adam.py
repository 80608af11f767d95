"""Chooses whose optimizer and clipping kernels Megatron runs. Its own import sees none but torch's."""

import importlib

import torch

from megamm.compat import grad_norm

import megatron.core.optimizer as optimizers
import megatron.core.optimizer.clip_grads as clip_grads
from megatron.core import utils
from megatron.core.optimizer import distrib_optimizer


def use_adam_of(package: str) -> None:
    """`package` is "torch", "apex" or "transformer_engine". All can clip by a norm that stays on the device."""
    optimizers.USING_PYTORCH_OPTIMIZER = package == "torch"
    if package == "torch":
        optimizers.Adam, optimizers.SGD = torch.optim.AdamW, torch.optim.SGD
        applier, norm = utils.local_multi_tensor_applier, grad_norm.l2_norm
    elif package == "apex":
        optimizers.Adam = importlib.import_module("apex.optimizers").FusedAdam
        applier = importlib.import_module("apex.multi_tensor_apply").multi_tensor_applier
        norm = importlib.import_module("amp_C").multi_tensor_l2norm
    else:
        engine = importlib.import_module("transformer_engine.pytorch.optimizers")
        optimizers.Adam, applier, norm = engine.FusedAdam, engine.multi_tensor_applier, engine.multi_tensor_l2norm
    distrib_optimizer.Adam = optimizers.Adam  # the class that it accepts
    clip_grads.multi_tensor_applier, clip_grads.l2_norm_impl = applier, norm
    # Apex has no kernel that scales by a tensor, and torch's serves all three.
    clip_grads.multi_tensor_scale_impl = clip_grads.multi_tensor_scale_tensor_impl = grad_norm.scale_in_place
