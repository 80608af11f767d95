"""The candidates for each of the run's kernels: what the flags allow and this machine has, best first."""

import functools
from collections.abc import Sequence

import torch

from megamm.config import Config
from megamm.errors import UserError
from megamm.kernels import machine
from megamm.kernels.choice import Fp8
from megamm.kernels.machine import PACKAGES
from megamm.kernels.trial.adam import try_adam
from megamm.kernels.trial.compilation import try_compilation
from megamm.kernels.trial.linear import try_engine_linear, try_torch_fp8
from megamm.models.architecture import Architecture
from megamm.models.attention_shapes import attention_shapes, masked_shapes
from megamm.training.kernels.attention_choice import attention_choice, flex_choice
from megamm.training.kernels.fallback import Choice
from megamm.training.kernels.mixer_choices import delta_rule_choice, experts_choice


def kernel_choices(config: Config, device: torch.device, models: Sequence[Architecture]) -> list[Choice]:
    """Lists the same fields on every rank. A trial runs with the kernels that the choices before it have settled."""
    shapes = attention_shapes(models, config.parallel.tp)
    return [
        compilation_choice(config, device, pays=device.type == "cuda" and machine.has_triton()),
        attention_choice(config, device, shapes),
        flex_choice(config, device, masked_shapes(models, config.parallel.tp)),
        delta_rule_choice(config, device, models),
        experts_choice(config, device, models),
        _fp8(config, device),
        _linear_layers(config, device),
        _adam(config, device),
    ]


def compilation_choice(config: Config, device: torch.device, pays: bool) -> Choice:
    on_gpu, flag = device.type == "cuda", None
    compiled, eager = {True: "torch.compile"}, {False: "eager kernels"}
    if config.kernels.fused == "on":
        candidates, flag = compiled, "--fused-kernels on"
    elif config.kernels.fused == "auto" and pays:
        candidates = compiled | eager
    else:
        candidates = eager
    needs = "Triton, a C compiler and Python's headers" if on_gpu else "a C++ compiler"
    remedy = f"torch.compile needs {needs}. Install what is missing, or use --fused-kernels off."
    return Choice("compiled", candidates, try_compilation, remedy, flag)


def _fp8(config: Config, device: torch.device) -> Choice:
    """Lists torch's FP8, also beside Transformer Engine's: it takes the layers whose widths that cannot."""
    if (asked := config.kernels.fp8) and device.type == "cuda" and machine.capability(device) < (8, 9):
        raise UserError("--fp8-format needs a GPU of compute capability 8.9 or more, such as an H100. Remove it.")
    fp8 = Fp8(asked, config.kernels.fp8_recipe) if asked else None
    return Choice("fp8", {fp8: "torch's FP8 matmul"}, try_torch_fp8, "Remove --fp8-format.", f"--fp8-format {asked}")


def _linear_layers(config: Config, device: torch.device) -> Choice:
    """Prefers Transformer Engine only for FP8: in bf16 both run cuBLAS, and only torch's layers are joined."""
    engine, plain = {True: "Transformer Engine's linear layer"}, {False: "torch's linear layer"}
    flag, remedy = None, "Use --transformer-impl local."
    if config.kernels.fp8_recipe != "tensorwise":
        flag, remedy = f"--fp8-recipe {config.kernels.fp8_recipe}", "Use --fp8-recipe tensorwise."
    elif config.kernels.linear == "transformer_engine":
        flag = "--transformer-impl transformer_engine"

    if flag:
        PACKAGES["transformer_engine"].require(flag, device)
        candidates = engine
    elif config.kernels.fp8 and config.kernels.linear is None and PACKAGES["transformer_engine"].usable_on(device):
        candidates = engine | plain
    else:
        candidates = plain
    trial = functools.partial(try_engine_linear, not config.sharding.fsdp)
    return Choice("engine_linear", candidates, trial, remedy, flag)


def _adam(config: Config, device: torch.device) -> Choice:
    flag = f"--adam-impl {config.kernels.adam}"
    if config.kernels.adam in PACKAGES:
        PACKAGES[config.kernels.adam].require(flag, device)
    if config.kernels.adam:
        kinds: list[str] = [config.kernels.adam]
    elif config.optimizer.has_adam and not (config.sharding.fsdp or config.moments.are_narrow):
        kinds = [*(kind for kind in ("transformer_engine", "apex") if PACKAGES[kind].usable_on(device)), "torch"]
    else:
        kinds = ["torch"]
    names = {kind: f"{PACKAGES[kind].name if kind in PACKAGES else kind}'s Adam" for kind in kinds}
    return Choice("adam", names, try_adam, "Use --adam-impl torch.", flag if config.kernels.adam else None)
