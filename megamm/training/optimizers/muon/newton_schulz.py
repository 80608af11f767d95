"""The arithmetic of Muon on whole matrices, with the meanings that Megatron gives its flags."""

import torch

from megamm.config.optimizers import MuonFlags
from megamm.training.optimizers.muon.matrices import Matrix

_SMALLEST_NORM = 1e-7
_JORDANS = (3.4445, -4.7750, 2.0315)
# Each iteration maps a singular value s to a s + b s^3 + c s^5. These are the published (a, b, c).
_CYCLED = {
    "simple": [_JORDANS],
    "quintic": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
    "aol": [
        (4.0098, -7.0585, 2.4635),
        (3.4585, -5.5479, 2.5959),
        (2.7573, -3.2939, 1.4254),
        (2.7215, -3.0494, 1.3169),
    ],
}
_LAST_REPEATED = {
    "polar_express": [
        (8.2051, -22.9019, 16.4607),
        (4.0664, -2.8612, 0.5184),
        (3.9096, -2.8234, 0.5250),
        (3.2856, -2.4153, 0.4853),
        (2.2779, -1.6198, 0.3985),
        (1.8726, -1.2307, 0.3585),
        (1.8564, -1.2132, 0.3568),
        (1.8750, -1.2500, 0.3750),
    ],
    "cans": [
        (8.4703, -25.1081, 18.6293),
        (4.1828, -3.1087, 0.5806),
        (3.9619, -2.9541, 0.5630),
        (3.2866, -2.4647, 0.5074),
        (2.2737, -1.6447, 0.4162),
    ],
    "deepseekv4": [*[_JORDANS] * 8, (2.0, -1.5, 0.5)],
}


def iteration_dtype(flags: MuonFlags, bf16: bool) -> torch.dtype:
    return torch.bfloat16 if bf16 and flags.precision == "medium" else torch.float32


def orthogonalise(stack: torch.Tensor, flags: MuonFlags, bf16: bool) -> torch.Tensor:
    """Returns the matrices [B, M, N] with their singular values near 1, in the iteration's dtype."""
    is_tall = stack.shape[1] > stack.shape[2]
    # In two stages, since a CPU's sum over a whole large matrix is inexact.
    norms = stack.norm(dim=2, keepdim=True).norm(dim=1, keepdim=True)
    x = (stack / norms.clamp_min(_SMALLEST_NORM)).to(iteration_dtype(flags, bf16))
    x = x.mT if is_tall else x
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("high" if bf16 and flags.precision == "high" else "highest")
    try:
        for iteration in range(flags.iterations):
            a, b, c = _coefficients(flags.coefficient_type, iteration)
            gram = torch.bmm(x, x.mT)
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    finally:
        torch.set_float32_matmul_precision(before)
    return x.mT if is_tall else x


def update_scale(matrix: Matrix, flags: MuonFlags) -> float:
    """Returns what the orthogonalised matrix is multiplied by, beside the learning rate."""
    outputs, inputs = matrix.outputs_and_inputs
    squares = {
        "spectral": max(outputs, inputs),
        "unit_rms_norm": outputs / inputs,
        "shape_scaling": max(1, outputs / inputs),
    }
    return squares[flags.scale_mode] ** 0.5 * flags.extra_scale


def iteration_flops(shape: tuple[int, int]) -> int:
    short, long = sorted(shape)
    return 4 * short**2 * long + 2 * short**3


def _coefficients(kind: str, iteration: int) -> tuple[float, float, float]:
    if kind in _CYCLED:
        return _CYCLED[kind][iteration % len(_CYCLED[kind])]
    return _LAST_REPEATED[kind][min(iteration, len(_LAST_REPEATED[kind]) - 1)]
