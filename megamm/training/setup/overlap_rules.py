"""What the flags that hide transfers need of the model, the pipeline and the machine."""

import torch

from megamm.config import Config
from megamm.errors import UserError
from megamm.models.architecture import Architecture


def check_shared_experts(config: Config, architecture: Architecture) -> None:
    is_wanted = config.overlap.shared_experts and config.parallel.ep > 1
    if is_wanted and not any(mixture.shared for mixture in architecture.mixtures):
        raise UserError(
            "--moe-shared-expert-overlap needs shared experts beside the routed ones, which take only the block's "
            "input. This model has none. Remove it, or use --overlap-moe-expert-parallel-comm."
        )


def overlap_notices(config: Config, stages: list[int]) -> list[str]:
    notices = []
    if config.overlap.warmup_flush and len(stages) == config.parallel.pp:
        notices.append("--overlap-p2p-communication-warmup-flush has no effect without an interleaved pipeline")
    if config.offload.layers and not torch.cuda.is_available():
        notices.append("--cpu-offloading-num-layers saves nothing on a CPU: it copies activations within one memory")
    return notices
