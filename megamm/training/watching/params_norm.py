"""`--log-params-norm`: the L2 norm of all the model's parameters, in which each value counts once."""

import math
from collections import defaultdict

import torch
import torch.distributed as dist

from megamm.parallel.agreement import gather_objects
from megamm.training.model_provider import ModelProvider


def params_norm(models: ModelProvider, group: dist.ProcessGroup) -> float:
    """Reads the master weights of what trains, and waits for the device. Every rank must call it."""
    names = {name for name, _ in models.architecture.skeleton.named_parameters()}
    squares = defaultdict(list)  # by device, since an offloaded optimizer has some on the host
    for name, held in models.optimizer.weights_to_save().items():
        for piece in held if name in names else ():
            rows = torch.linalg.vector_norm(piece.data, dim=-1, dtype=torch.float32)
            squares[rows.device].append(rows.double().square().sum())
    own = sum(torch.stack(sums).sum().item() for sums in squares.values())
    return math.sqrt(sum(gather_objects(own, group)))
