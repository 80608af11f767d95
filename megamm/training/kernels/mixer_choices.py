"""The candidates for the kernels of linear attention and of experts, which only some models have."""

import functools
from collections.abc import Sequence

import torch

from megamm.config import Config
from megamm.errors import UserError
from megamm.kernels import machine
from megamm.kernels.machine import PACKAGES
from megamm.kernels.trial.delta_rule import DeltaShape, try_delta_rule
from megamm.kernels.trial.grouped import try_grouped_matmul
from megamm.models.architecture import Architecture
from megamm.training.kernels.fallback import Choice

_AMPERE = (8, 0)  # the first GPUs with bf16 matmuls


def delta_rule_choice(config: Config, device: torch.device, models: Sequence[Architecture]) -> Choice:
    shapes, asked = _delta_shapes(config, models), config.kernels.linear_attention
    flag = f"--linear-attention-impl {asked}"
    if asked and not shapes:
        raise UserError(f"{flag} needs a model with linear attention, such as Qwen3.5. Remove it.")
    if asked == "fla":
        PACKAGES["fla"].require(flag, device)
    if asked:
        kinds = [asked]
    elif config.kernels.deterministic:
        kinds = ["torch"]
    elif shapes and _takes_bf16(config, device) and PACKAGES["fla"].usable_on(device):  # In fp32, fla would use TF32.
        kinds = ["fla", "torch"]
    else:
        kinds = ["torch"]
    names = {kind: f"{kind}'s linear attention" for kind in kinds}
    trial = functools.partial(try_delta_rule, shapes, config.data.seq_length * config.steps.micro_batch_size)
    return Choice("delta_rule", names, trial, "Use --linear-attention-impl torch.", flag if asked else None)


def without_fla(config: Config, device: torch.device, models: Sequence[Architecture]) -> list[str]:
    """Returns a notice, if a GPU runs linear attention without `fla`, and neither a flag nor a trial says why."""
    if device.type != "cuda" or config.kernels.linear_attention or not _delta_shapes(config, models):
        return []
    slower = "linear attention runs in plain torch, which is slower than fla's kernels"
    if config.kernels.deterministic:
        return [f"{slower}. Those are tuned by timing, which --deterministic-mode rules out."]
    if not _takes_bf16(config, device):
        return [f"{slower}. Those need --bf16, and an A100 or newer."]
    if error := PACKAGES["fla"].import_error():
        return [f"{slower}. fla does not import ({error}). Install {PACKAGES['fla'].source}."]
    return []


def experts_choice(config: Config, device: torch.device, models: Sequence[Architecture]) -> Choice:
    experts = max((model.sizes.experts for model in models), default=0)
    asked = config.kernels.experts
    flag = f"--experts-impl {asked}" if asked else None
    if asked and not experts:
        raise UserError(f"{flag} needs a mixture of experts. Remove it.")
    if "--moe-grouped-gemm" in config.given:
        asked, flag = "grouped_mm", "--moe-grouped-gemm"
    grouped, in_turn = {True: "the experts' grouped matmul"}, {False: "one matmul an expert"}
    if asked:
        candidates = grouped if asked == "grouped_mm" else in_turn
    elif experts and (device.type == "cpu" or _takes_bf16(config, device)):
        candidates = grouped | in_turn
    else:  # On such a GPU, `grouped_mm` is itself a loop, and waits for the device in each call.
        candidates = in_turn
    trial = functools.partial(try_grouped_matmul, experts // config.parallel.ep)
    return Choice("grouped_matmul", candidates, trial, "Use --experts-impl eager.", flag)


def _takes_bf16(config: Config, device: torch.device) -> bool:
    return config.bf16 and machine.capability(device) >= _AMPERE


def _delta_shapes(config: Config, models: Sequence[Architecture]) -> list[DeltaShape]:
    """Returns a rank's shapes of linear attention. Tensor and context parallelism both split the key heads."""
    shapes = set()
    for model in (model for model in models if not model.family.own_forward):
        layers = model.skeleton.get_submodule(model.family.decoder).layers
        for net in filter(None, map(model.plan.linear_attention_of, layers)):
            keys = -(-net.num_k_heads // (config.parallel.tp * config.parallel.cp))
            shapes.add(DeltaShape(keys, keys * net.num_v_heads // net.num_k_heads, net.head_k_dim, net.head_v_dim))
    return sorted(shapes)
