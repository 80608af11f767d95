"""Flags of layouts, by short names."""


def tp(size):
    return f"--tensor-model-parallel-size {size}"


def pp(size):
    return f"--pipeline-model-parallel-size {size}"


def cp(size, kind="all_gather"):
    return f"--context-parallel-size {size} --cp-comm-type {kind}"


def ep(size):
    return f"--expert-model-parallel-size {size}"


SP = "--sequence-parallel"
FSDP = "--use-torch-fsdp2"
HYBRID = f"{FSDP} --num-distributed-optimizer-instances 2"
KEPT = "--torch-fsdp2-no-reshard-after-forward"
INTERLEAVED = "--num-virtual-stages-per-pipeline-rank 2"
FIRST_STAGE, ALL_STAGES = "--tower-placement first-stage", "--tower-placement all-stages"
FULL = "--recompute-granularity full"
SELECTIVE = "--recompute-granularity selective --recompute-modules core_attn mlp"
SHARDED = "--use-distributed-optimizer"
OVERLAPPED = f"{SHARDED} --overlap-grad-reduce --overlap-param-gather --ddp-bucket-size 2000"
TP_OVERLAP = f"{SP} --tp-comm-overlap"
HALVES = "--overlap-moe-expert-parallel-comm"
EP_OVERLAP = f"{HALVES} --moe-shared-expert-overlap"
WARMUP_FLUSH = "--overlap-p2p-communication-warmup-flush"
OFFLOAD = "--cpu-offloading-num-layers 9 --min-offloaded-tensor-size 0"
UNPACKED = "--no-packing"  # makes every other micro-batch text only
