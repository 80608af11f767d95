"""The flags of Muon, and of the precision in which AdamW keeps its state."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from megamm.config.rules import ANY_MODEL, BELOW_ONE, CHECKED, POSITIVE, UNCHECKED, NoEffect, Range, needs
from megamm.config.section import Section, megatron

if TYPE_CHECKING:
    from megamm.config import Config

COEFFICIENT_TYPES = ("simple", "quintic", "polar_express", "cans", "aol", "deepseekv4")
_WHOLE_MATRIX_MODES = ("duplicated", "distributed", "auto", "layer_sharded")
_MUON = needs("--optimizer muon")


# fmt: off
class MuonFlags(Section, topic="optimizer", check=CHECKED, reach=ANY_MODEL):
    momentum: float = megatron("--muon-momentum X", "Default: 0.9.", BELOW_ONE, _MUON, default=0.9)
    nesterov: bool = megatron("--muon-nesterov", "Use Nesterov's momentum.", _MUON)
    scale_mode: str = megatron("--muon-scale-mode MODE", "spectral (the default), unit_rms_norm or shape_scaling.",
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
