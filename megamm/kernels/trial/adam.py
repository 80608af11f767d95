"""The trial of a package's fused Adam, and of the kernel that gives Megatron the gradients' norm."""

import importlib
from typing import Any

import torch

from megamm.kernels.choice import active
from megamm.kernels.trial.bench import Bench, expect_close

_SETTINGS: dict[str, Any] = {"lr": 0.1, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1, "capturable": False}
_FP32_ERROR = 1e-4


def try_adam(bench: Bench) -> None:
    if active().adam == "apex":
        modules = ("apex.optimizers", "apex.multi_tensor_apply", "amp_C")
    else:
        modules = ("transformer_engine.pytorch.optimizers",) * 3
    optimizers, applying, kernels = map(importlib.import_module, modules)
    _try_steps(optimizers.FusedAdam, bench)
    _try_norm(applying.multi_tensor_applier, kernels, bench)


def _try_steps(fused_adam: Any, bench: Bench) -> None:
    start = bench.draw(300, dtype=torch.float32)
    found, wanted = torch.nn.Parameter(start.clone()), torch.nn.Parameter(start.clone())
    optimizers = fused_adam([found], adam_w_mode=True, **_SETTINGS), torch.optim.AdamW([wanted], **_SETTINGS)
    for _ in range(2):
        wanted.grad = bench.draw(300, dtype=torch.float32)
        found.grad = wanted.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    expect_close(found - start, wanted - start, _FP32_ERROR)


def _try_norm(apply: Any, kernels: Any, bench: Bench) -> None:
    gradients = [bench.draw(size, dtype=torch.float32) for size in (300, 7)]
    whole, overflow = torch.cat(gradients), torch.zeros(1, dtype=torch.int, device=bench.device)
    norm, _ = apply(kernels.multi_tensor_l2norm, overflow, [gradients], False)
    expect_close(norm.reshape(()), whole.norm(), _FP32_ERROR)
