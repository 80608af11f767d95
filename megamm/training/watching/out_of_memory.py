"""Turns an allocator's failure into advice on the flags that are not yet in use."""

import contextlib
import re
from collections.abc import Iterator

import torch

from megamm.config import Config
from megamm.errors import UserError
from megamm.objectives.objective import Objective
from megamm.training.joining import joins_packs
from megamm.training.setup.towers import on_all_stages

# The CPU allocator, the CUDA driver, cuBLAS and cuDNN raise plain RuntimeErrors.
_SIGNS = re.compile(r"DefaultCPUAllocator|std::bad_alloc|out of memory|_STATUS_ALLOC_FAILED")


@contextlib.contextmanager
def advising_on_memory(config: Config, objective: Objective, has_own_loss: bool = False) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if not (isinstance(error, MemoryError | torch.OutOfMemoryError) or _SIGNS.search(str(error))):
            raise
        cause = str(error).strip().partition("\n")[0] or "Python could allocate no more."
        lines = [
            f"out of memory: {cause}",
            *_advice("To hold fewer activations", _for_activations(config, objective, has_own_loss)),
            *_advice("To hold fewer weights and less optimizer state", _for_state(config, objective)),
            "`megamm plan` with these flags lists the layouts that fit.",
        ]
        raise UserError("\n".join(lines)) from None


def _advice(title: str, options: list[tuple[object, str]]) -> list[str]:
    return [f"{title}:", *(f"  {text}" for applies, text in options if applies)]


def _for_activations(config: Config, objective: Objective, has_own_loss: bool) -> list[tuple[object, str]]:
    full, tp = config.recompute.is_full, config.parallel.tp
    sees, pixels = "vision" in objective.architecture.family.components, config.processor.max_pixels
    all_stages, kept = on_all_stages(config, objective.architecture), config.towers.memory_bytes // 2**20
    at_once = (config.towers.batch or 1) if all_stages else config.towers.micro_batches
    packs, tokens = config.steps.micro_batch_size, config.data.seq_length
    return [
        (packs > 1, f"lower --micro-batch-size from {packs}; a step stays the same"),
        (joins_packs(config, objective, has_own_loss), "give --micro-batch-size 1, which keeps short packs apart"),
        (not full and not objective.architecture.is_frozen, "use --recompute-granularity full"),
        (full and config.recompute.method == "block", "use --recompute-method uniform, which recomputes every layer"),
        (tp > 1 and not config.parallel.sequence_parallel, "add --sequence-parallel"),
        *((True, advice) for advice in objective.fewer_activations),
        (config.kernels.loss_memory, f"lower --loss-memory from {config.kernels.loss_memory}"),
        (at_once != 1, "lower --tower-batch"),
        (all_stages and kept, f"lower --tower-memory from {kept}"),
        (sees, f"lower --max-pixels from {pixels}" if pixels else "set --max-pixels"),
        (True, f"lower --seq-length from {tokens}, or spread a pack with a larger --context-parallel-size"),
    ]  # fmt: skip


def _for_state(config: Config, objective: Objective) -> list[tuple[object, str]]:
    pp, ep, fsdp = config.parallel.pp, config.parallel.ep, config.sharding.fsdp
    replicated = config.world_size > config.parallel.tp * pp and not fsdp
    architecture = objective.architecture
    whole = architecture.base is architecture
    return [
        (not config.bf16, "add --bf16"),
        (replicated and whole and config.optimizer.has_adam and not config.sharding.distributed_optimizer,
         "add --use-distributed-optimizer"),
        (replicated and pp == 1, "shard the weights too, with --use-torch-fsdp2"),
        (fsdp and not config.sharding.reshard_after_forward, "remove --torch-fsdp2-no-reshard-after-forward"),
        (config.sharding.replicas > 1, "lower --num-distributed-optimizer-instances"),
        (architecture.sizes.experts > ep, "raise --expert-model-parallel-size"),
        (True, f"raise --tensor-model-parallel-size{'' if fsdp else ' or --pipeline-model-parallel-size'}, "
               "on more ranks if need be"),
        (torch.cuda.is_available() and config.sharding.distributed_optimizer and not config.kernels.offload
         and config.optimizer.name == "adam",
         "add --optimizer-cpu-offload"),
        *((True, advice) for advice in objective.fewer_weights),
        (whole, "train less of the model, with --freeze or --lora-rank"),
    ]  # fmt: skip
