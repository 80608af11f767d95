"""Turns the speed flags, and what this machine has, into the run's kernels."""

import importlib
import importlib.util
import math
from argparse import Namespace

import torch

from megamm.compat.adam import use_adam_of
from megamm.errors import UserError
from megamm.kernels.choice import Attention, Fp8, Kernels, use_kernels
from megamm.kernels.engine import FP8_MULTIPLE
from megamm.kernels.matmul import fastest_on_cpu, has_onednn
from megamm.kernels.trial import try_kernels
from megamm.training.model_setup import compute_dtype

_PACKAGES = {  # what to import, its name, and how to get it
    "transformer_engine": ("transformer_engine.pytorch", "Transformer Engine", "megamm's extra transformer-engine"),
    "flash_attn": ("flash_attn.flash_attn_interface", "flash-attn", "megamm's extra flash-attn"),
    "apex": ("amp_C", "Apex", "it from NVIDIA's repository with its CUDA extensions (PyPI's apex is another package)"),
}
_BACKENDS: dict[str, Attention] = {"fused": "transformer_engine", "flash": "flash_attn"}
_MATMULS = {"blas": "torch", "onednn": "oneDNN", "mixed": "oneDNN forward, BLAS backward"}
_NARROW = 256  # Below this width the matmuls are too small for their library to matter.


def set_up_kernels(args: Namespace, device: torch.device, hidden: int) -> None:
    use_kernels(kernels := choose_kernels(args, device, hidden))
    try_kernels(device, compute_dtype(args), args.context_parallel_size > 1)
    use_adam_of(kernels.adam)


def choose_kernels(args: Namespace, device: torch.device, hidden: int) -> Kernels:
    on_gpu = device.type == "cuda"

    def usable(package: str) -> bool:
        return on_gpu and _import_error(package) is None

    def require(flag: str, package: str) -> None:
        _, name, source = _PACKAGES[package]
        if error := _import_error(package):
            raise UserError(
                f"{flag} needs {name}, which does not import ({error}). Install {source}, or remove the flag."
            )
        if not on_gpu:
            raise UserError(f"{flag} needs a GPU. Remove the flag.")

    attention: Attention
    if (backend := args.attention_backend.name) in _BACKENDS:
        require(f"--attention-backend {backend}", attention := _BACKENDS[backend])
    elif backend == "unfused" or not (on_gpu and args.bf16 and _capability(device) >= (8, 0)):
        attention = "sdpa"
    else:
        attention = next((one for one in _BACKENDS.values() if backend == "auto" and usable(one)), "torch")

    if args.transformer_impl == "transformer_engine":
        require("--transformer-impl transformer_engine", "transformer_engine")
    if args.fp8_recipe != "tensorwise":
        require(f"--fp8-recipe {args.fp8_recipe}", "transformer_engine")
    if args.fp8 and on_gpu and _capability(device) < (8, 9):
        raise UserError("--fp8-format needs a GPU of compute capability 8.9 or more, such as an H100. Remove it.")
    if args.adam_impl not in (None, "torch"):
        require(f"--adam-impl {args.adam_impl}", args.adam_impl)
    adams = ("transformer_engine", "apex") if args.optimizer == "adam" and not args.use_torch_fsdp2 else ()
    if args.cpu_matmul and (on_gpu or (args.cpu_matmul != "blas" and not has_onednn())):
        raise UserError(f"--cpu-matmul {args.cpu_matmul} needs a run on a CPU whose torch has it. Remove the flag.")
    timed = not (args.cpu_matmul or on_gpu or args.bf16) and hidden >= _NARROW and has_onednn()

    return Kernels(
        attention=attention,
        engine_linear=args.transformer_impl != "local" and args.bf16 and usable("transformer_engine"),
        cpu_matmul=fastest_on_cpu() if timed else args.cpu_matmul or "blas",
        fp8=Fp8(args.fp8, args.fp8_recipe) if args.fp8 else None,
        compiled=args.fused_kernels == "on" or (args.fused_kernels == "auto" and on_gpu and _has_triton()),
        fixed_shapes=args.fixed_shapes,
        adam=args.adam_impl or next(filter(usable, adams), "torch"),
        loss_memory=args.loss_memory and args.loss_memory * 2**20,
    )


def padding_multiple(args: Namespace) -> int:
    """Of the tokens that a context-parallel rank holds of a micro-batch."""
    multiple = FP8_MULTIPLE * args.tensor_model_parallel_size if args.fp8 else 1  # A shared expert sees 1 / TP of them.
    if not args.fixed_shapes:
        return multiple
    multiple = math.lcm(multiple, args.tensor_model_parallel_size)
    return -(-args.seq_length * args.micro_batch_size // (args.context_parallel_size * multiple)) * multiple


def describe_kernels(kernels: Kernels, args: Namespace) -> str:
    def name(package: str) -> str:
        return _PACKAGES[package][1] if package in _PACKAGES else package

    attention = "SDPA per sample" if kernels.attention == "sdpa" else f"{name(kernels.attention)} variable-length flash"
    linear = "Transformer Engine" if kernels.engine_linear else _MATMULS[kernels.cpu_matmul]
    parts = [
        "bf16" if args.bf16 else "fp32",
        f"attention: {attention}",
        f"linear: {linear}" + (f" in FP8 ({kernels.fp8.format}, {kernels.fp8.recipe})" if kernels.fp8 else ""),
        "norms, RoPE, gating and loss: " + ("compiled" if kernels.compiled else "eager"),
        *["fixed shapes"] * kernels.fixed_shapes,
        f"{args.optimizer}: {name(kernels.adam)}"
        + f", {args.optimizer_offload_fraction:.0%} on the host" * args.optimizer_cpu_offload,
    ]
    return "; ".join(parts)


def _import_error(package: str) -> str | None:
    try:
        importlib.import_module(_PACKAGES[package][0])
    except Exception as error:  # A build for another torch or CUDA fails in many ways.
        return f"{type(error).__name__}: {error}"
    return None


def _capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None
