"""Chooses whose optimizer and clipping kernels Megatron runs. It would take the first that imports, even on a CPU."""

import importlib

import torch

from megamm.compat import grad_norm

import megatron.core.optimizer as optimizers
import megatron.core.optimizer.clip_grads as clip_grads
from megatron.core import utils


def use_adam_of(package: str) -> None:
    optimizers.USING_PYTORCH_OPTIMIZER = package == "torch"
    if package == "torch":
        optimizers.Adam, optimizers.SGD = torch.optim.AdamW, torch.optim.SGD
        _clip_with(utils.local_multi_tensor_applier, grad_norm.l2_norm, grad_norm.scale_in_place)
    elif package == "apex":
        kernels = importlib.import_module("amp_C")
        optimizers.Adam = importlib.import_module("apex.optimizers").FusedAdam
        applier = importlib.import_module("apex.multi_tensor_apply").multi_tensor_applier
        _clip_with(applier, kernels.multi_tensor_l2norm, kernels.multi_tensor_scale)
    # Transformer Engine's are Megatron's first choice already.


def _clip_with(applier: object, norm: object, scale: object) -> None:
    clip_grads.multi_tensor_applier, clip_grads.l2_norm_impl, clip_grads.multi_tensor_scale_impl = applier, norm, scale
    clip_grads.multi_tensor_scale_tensor_impl = None
