"""The flags of Muon, and of the precision in which AdamW keeps its state."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from megamm.config.rules import (
    ANY_MODEL,
    BELOW_ONE,
    CHECKED,
    POSITIVE,
    UNCHECKED,
    Condition,
    NoEffect,
    Range,
    needs,
)
from megamm.config.section import Section, megatron

if TYPE_CHECKING:
    from megamm.config import Config

COEFFICIENT_TYPES = ("simple", "quintic", "polar_express", "cans", "aol", "deepseekv4")
_WHOLE_MATRIX_MODES = ("duplicated", "distributed", "auto", "layer_sharded")
_MUON = needs("--optimizer muon")
_STORED = Range("{} is not supported. Use fp32 or bf16", lambda x: x in ("fp32", "bf16"))
_AWARE = Condition(
    "needs --use-precision-aware-optimizer", lambda c: c.moments.precision_aware or not c.moments.are_narrow
)
_LARGEST_BF16_BETA = 1 - 2**-8  # Beyond it, a step's decay can be less than what rounding takes back.


# fmt: off
class MuonFlags(Section, topic="optimizer", check=CHECKED, reach=ANY_MODEL):
    momentum: float = megatron("--muon-momentum X", "Default: 0.9.", BELOW_ONE, _MUON, default=0.9)
    nesterov: bool = megatron("--muon-nesterov", "Use Nesterov's momentum.", _MUON)
    scale_mode: str = megatron("--muon-scale-mode MODE",
        "spectral (the default): sqrt(max(out, in)). unit_rms_norm: sqrt(out / in). shape_scaling: that, at least 1.",
        _MUON, default="spectral")
    extra_scale: float = megatron("--muon-extra-scale-factor X", "0.2 makes updates as large as AdamW's. Default: 1.",
        POSITIVE, _MUON, default=1.0)
    coefficient_type: str = megatron("--muon-coefficient-type NAME",
        f"One of {', '.join(COEFFICIENT_TYPES)}. Default: quintic.",
        Range(f"{{}} is not supported. Use one of {', '.join(COEFFICIENT_TYPES)}", lambda x: x in COEFFICIENT_TYPES),
        _MUON, default="quintic")
    iterations: int = megatron("--muon-num-ns-steps N", "Newton-Schulz iterations. Default: 5.", POSITIVE, _MUON,
        default=5)
    precision: str = megatron("--muon-fp32-matmul-prec medium|high",
        "Under --bf16, iterate in bf16 (the default) or in TF32.",
        Range("{} is no precision of torch's. Use medium or high", lambda x: x in ("medium", "high")), _MUON,
        UNCHECKED, NoEffect("without --bf16, where Muon iterates in full fp32", lambda c: c.bf16), default="medium")
    tp_mode: str = megatron("--muon-tp-mode MODE", "Any but blockwise: one rank orthogonalises each whole matrix.",
        Range("{} would make the update depend on the layout. Remove it", lambda x: x in _WHOLE_MATRIX_MODES), _MUON,
        NoEffect("here: one rank always orthogonalises each whole matrix", lambda c: c.muon.tp_mode == "layer_sharded"),
        default="duplicated")
    scalar_optimizer: str = megatron("--muon-scalar-optimizer adam", "AdamW takes all that is not a matrix.",
        Range("{} is not supported. Use adam", lambda x: x == "adam"), _MUON, default="adam")
    skips_routers: bool = megatron("--moe-router-skip-muon", "Leave the experts' routers to AdamW.", _MUON)

    def problems(self, config: "Config") -> Iterator[str]:
        if config.optimizer.name == "muon" and config.kernels.offload:
            yield "--optimizer muon updates on the device. Remove --optimizer-cpu-offload, or use --optimizer adam."


class MomentFlags(Section, topic="optimizer", check=UNCHECKED, reach=ANY_MODEL):
    precision_aware: bool = megatron("--use-precision-aware-optimizer", "Lets AdamW store its moments in bf16.",
        needs("--optimizer adam"), CHECKED,
        NoEffect("while both moments are in fp32", lambda c: c.moments.are_narrow or c.kernels.offload))
    first_dtype: str = megatron("--exp-avg-dtype fp32|bf16", "Of the first moment. Default: fp32.", _STORED, _AWARE,
        default="fp32")
    second_dtype: str = megatron("--exp-avg-sq-dtype fp32|bf16", "Of the second. Default: fp32.", _STORED, _AWARE,
        default="fp32")

    @property
    def dtypes(self) -> tuple[str, str]:
        return self.first_dtype, self.second_dtype

    @property
    def are_narrow(self) -> bool:
        return "bf16" in self.dtypes

    def notices(self, beta2: float) -> Iterator[str]:
        if self.second_dtype == "bf16" and beta2 > _LARGEST_BF16_BETA:
            yield (
                f"under --exp-avg-sq-dtype bf16, rounding undoes the decay of --adam-beta2 {beta2}, so the second "
                "moment cannot fall. Use 0.99 or less"
            )

    def problems(self, config: "Config") -> Iterator[str]:
        if self.are_narrow and config.kernels.offload:
            yield "--optimizer-cpu-offload keeps the moments in fp32. Remove it, or the --exp-avg-*dtype flags."
        if self.are_narrow and config.kernels.adam not in (None, "torch"):
            yield f"moments in bf16 need torch's Adam. Remove --adam-impl {config.kernels.adam}."
