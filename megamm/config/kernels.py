"""The flags that choose kernels, and where and when the towers run. training/kernels/ checks what a machine has."""

import argparse
from collections.abc import Iterator
from typing import Literal

from megamm.config.rules import (
    ANY_MODEL,
    CHECKED,
    NOT_NEGATIVE,
    POSITIVE,
    UNCHECKED,
    Condition,
    NoEffect,
    Range,
    Reach,
    excludes,
    needs,
)
from megamm.config.section import Section, flag, megatron
from megamm.config.steps import WITH_ADAM

FP8_RECIPES = ("tensorwise", "blockwise", "mxfp8")
_OFFLOAD = needs("--optimizer-cpu-offload")
_OWN_KERNELS = Reach("its layers keep transformers' own kernels")
_NO_PIPELINE = NoEffect("without pipeline parallelism", lambda c: c.parallel.pp > 1)
_OWN_TOWERS = Reach("its towers run inside that, a sample at a time")


def _micro_batches(text: str) -> int | str:
    if text != "step" and not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text} is neither a number of micro-batches above 0 nor `step`")
    return text if text == "step" else int(text)


# fmt: off
class KernelFlags(Section, topic="kernels", check=UNCHECKED, reach=_OWN_KERNELS):
    fused: Literal["auto", "on", "off"] = flag("--fused-kernels",
        "Compile norms, RoPE, gating and the loss. auto: on a GPU, or in a long run.", ANY_MODEL, default="auto")
    deterministic: bool = megatron("--deterministic-mode",
        "Use only kernels that repeat their results, and let no timing or free memory choose among them.",
        excludes("--linear-attention-impl fla", "cannot use fla, which tunes its kernels by timing them. Remove one"),
        CHECKED, ANY_MODEL)
    fixed_shapes: bool = flag("--fixed-shapes", "Pad every micro-batch to the full length.", CHECKED)
    adam: Literal["transformer_engine", "apex", "torch"] | None = flag("--adam-impl",
        "Whose fused Adam and clipping run. Default: the first that is installed.", WITH_ADAM,
        Condition("must be torch under --use-torch-fsdp2", lambda c: c.kernels.adam == "torch" or not c.sharding.fsdp),
        ANY_MODEL)
    tp_regather: bool = flag("--tp-regather",
        "Under --sequence-parallel, gather each block's input again for backward.", CHECKED,
        NoEffect("without sequence parallelism", lambda c: c.parallel.tp > 1 and c.parallel.sequence_parallel))
    linear_attention: Literal["fla", "torch"] | None = flag("--linear-attention-impl",
        "Whose gated delta rule runs. Default: fla if installed, in bf16 on a GPU.",
        Condition("fla needs --bf16", lambda c: c.bf16 or c.kernels.linear_attention != "fla"))
    experts: Literal["grouped_mm", "eager"] | None = flag("--experts-impl",
        "One matmul, or one an expert. Default: grouped_mm, but for fp32 on a GPU.", ANY_MODEL)
    cpu_matmul: Literal["blas", "onednn", "mixed"] | None = flag("--cpu-matmul",
        "For fp32 on a CPU. Default: by the CPU.", excludes("--bf16", "is for fp32. Remove it or --bf16"), CHECKED,
        ANY_MODEL)
    loss_memory: int | None = flag("--loss-memory MIB", "The most that logits take. Default: by what is free.",
        POSITIVE, CHECKED, ANY_MODEL)
    attention: str = megatron("* --attention-backend NAME",
        "fused: Transformer Engine. flash: flash-attn. local: torch's. unfused: SDPA, a sample at a time. "
        "Default: the fastest that passes its trial.",
        Condition("{} needs --bf16", lambda c: c.bf16 or c.kernels.attention not in ("flash", "fused")), default="auto")
    flash_version: int | None = megatron("--flash-attention-version {2,3}",
        "2: flash-attn's or torch's. 3: FlashAttention-3. Default: 3 on Hopper, if installed.",
        Range("takes 2 or 3", lambda x: x in (2, 3)), needs("--bf16"))
    linear: str | None = megatron("--transformer-impl {local,transformer_engine}",
        "Whose linear layers the decoder runs. Default: transformer_engine for FP8, if installed.",
        Range("takes local or transformer_engine", lambda x: x in ("local", "transformer_engine")),
        Condition("{} needs --bf16", lambda c: c.bf16 or c.kernels.linear != "transformer_engine"))
    fp8: str | None = megatron("* --fp8-format",
        "Run the decoder's linear layers in FP8. hybrid has e5m2 for gradients.", needs("--bf16"), dest="fp8")
    fp8_recipe: str = megatron(f"--fp8-recipe {{{','.join(FP8_RECIPES)}}}",
        "Default: tensorwise. blockwise and mxfp8 need Transformer Engine.", needs("--fp8-format"),
        Range(f"{{}} is not supported: no checkpoint holds its state. Use {', '.join(FP8_RECIPES)}",
            lambda x: x in FP8_RECIPES),
        Condition("{} needs --transformer-impl transformer_engine",
            lambda c: c.kernels.fp8_recipe == "tensorwise" or c.kernels.linear != "local"), default="tensorwise")
    offload: bool = megatron("* --optimizer-cpu-offload",
        "Keep the master weights and Adam's state on the host, and update them there.",
        needs("--use-distributed-optimizer"), CHECKED, ANY_MODEL)
    offload_fraction: float = megatron("--optimizer-offload-fraction X", "The share that is offloaded. Default: 1.",
        Range("is {}. Give up to 1, above 0", lambda x: 0 < x <= 1), _OFFLOAD, CHECKED, ANY_MODEL, default=1.0)
    overlap_offload: bool = megatron("--overlap-cpu-optimizer-d2h-h2d",
        "Update one offloaded tensor while others are copied.", _OFFLOAD, CHECKED, ANY_MODEL)

    def problems(self, config: object) -> Iterator[str]:
        backend, version = self.attention, self.flash_version
        if version and backend not in ("auto", "flash") and (backend, version) != ("local", 2):
            yield f"--flash-attention-version {version} contradicts --attention-backend {backend}. Remove one."


class TowerFlags(Section, topic="towers", check=CHECKED, reach=_OWN_TOWERS):
    placement: Literal["first-stage", "all-stages"] | None = flag("--tower-placement",
        "Default: all-stages, unless the first stage is given fewer layers.",
        _NO_PIPELINE, ANY_MODEL)
    memory: int | None = flag("--tower-memory MIB",
        "What a rank may keep for towers on all stages. Default: 2048.",
        NOT_NEGATIVE, _NO_PIPELINE, excludes("--tower-placement first-stage"))
    balance: bool | None = flag("--balance-towers",
        "Share media among data-parallel ranks. Default: only with --tower-cache-gib.")
    batch: int | Literal["step"] | None = flag("--tower-batch N|step",
        "Micro-batches that the towers take at once. Default: 1, or step if balanced.",
        parse=_micro_batches)
    cache_gib: float | None = flag("--tower-cache-gib GIB",
        "Keep a frozen tower's results for later epochs, in so much disk a rank.", POSITIVE,
        Condition("sends each item to the rank that has kept it. Remove --no-balance-towers",
            lambda c: c.towers.balance is not False))

    @property
    def are_balanced(self) -> bool:
        return bool(self.balance or self.cache_gib)

    @property
    def asks_for_all_stages(self) -> bool:
        return self.placement == "all-stages" or self.memory is not None

    @property
    def memory_bytes(self) -> int:
        return (2048 if self.memory is None else self.memory) * 2**20

    @property
    def micro_batches(self) -> int | None:
        """How many micro-batches' media the towers take at once: None for a whole step's."""
        if self.batch is None:
            return None if self.are_balanced else 1
        return None if self.batch == "step" else self.batch
