"""The matmul peak, timed in a process of its own. A shared CPU has slow spells, so the best of many counts."""

import subprocess
import sys

_TRIES = 20


def matmul_peak(bf16: bool) -> float:
    return float(subprocess.check_output([sys.executable, "-m", __name__, "bfloat16" if bf16 else "float32"]))


def main() -> None:
    import torch

    from megamm.kernels.choice import Kernels, use_kernels
    from megamm.kernels.cpu_library import fastest_on_cpu, has_onednn
    from megamm.training.watching.hardware import peak_flops

    device, dtype = torch.device("cpu"), getattr(torch, sys.argv[1])
    if dtype == torch.float32 and has_onednn():
        use_kernels(Kernels(cpu_matmul=fastest_on_cpu()))
    print(max(peak_flops(device, dtype) for _ in range(_TRIES)))


if __name__ == "__main__":
    main()
