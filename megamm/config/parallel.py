"""The flags that lay a run out over its ranks, and that trade its memory for recomputation."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from megamm.config import rules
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
from megamm.config.section import Section, megatron

if TYPE_CHECKING:
    from megamm.config import Config

_NO_FSDP = excludes(
    "--use-torch-fsdp2", "does not apply under --use-torch-fsdp2, which shards and overlaps by itself. Remove one"
)
_OVERLAP, _FULL = needs("--overlap-grad-reduce"), needs("--recompute-granularity full")


# fmt: off
class ParallelFlags(Section, topic="model parallelism", check=CHECKED):
    tp: int = megatron("* --tensor-model-parallel-size N", "Split each decoder layer and the vocabulary over N ranks.",
        POSITIVE, ANY_MODEL, default=1)
    sequence_parallel: bool = megatron("* --sequence-parallel", "Split the activations between those layers too.",
        NoEffect("without tensor parallelism", lambda c: c.parallel.tp > 1),
        Reach("every tensor-parallel rank holds all tokens"))
    pp: int = megatron("* --pipeline-model-parallel-size N",
        "Split the decoder's layers into N stages.", POSITIVE, ANY_MODEL, default=1)
    cp: int = megatron("* --context-parallel-size N", "Split each micro-batch's tokens over N ranks.", POSITIVE,
        ANY_MODEL, default=1)
    ep: int = megatron("* --expert-model-parallel-size N", "Split each layer's experts over N ranks.", POSITIVE,
        ANY_MODEL, default=1)
    cp_comm_types: tuple[str, ...] = megatron("--cp-comm-type all_gather|a2a|p2p",
        "Gather keys and values (the default), trade tokens for heads, or pass keys and values round a ring.",
        Range("{} is not supported. Use p2p, a2a or all_gather", lambda x: x in (("p2p",), ("a2a",), ("all_gather",))),
        NoEffect("without context parallelism", lambda c: c.parallel.cp > 1),
        Reach("a mixer gets all tokens, and the ranks share its heads"), default=("all_gather",))
    expert_tp: int = megatron("--expert-tensor-parallel-size 1", "Always 1: an expert stays whole.", rules.IGNORED,
        Range("must be 1: experts stay whole. Raise --expert-model-parallel-size instead", lambda x: x == 1),
        ANY_MODEL, default=1)
    dispatcher: str = megatron("--moe-token-dispatcher-type alltoall", "The only dispatcher.", rules.IGNORED,
        Range("{} is not supported. Use alltoall", lambda x: x == "alltoall"), ANY_MODEL, default="alltoall")
    grouped_gemm: bool = megatron("--moe-grouped-gemm", "The same as --experts-impl grouped_mm.", UNCHECKED,
        excludes("--experts-impl eager", "contradicts --experts-impl eager. Remove one"), ANY_MODEL)

    @property
    def cp_comm_type(self) -> str:
        """The one type of all layers. Megatron's flag takes one for each."""
        return self.cp_comm_types[0]

    @property
    def has_ring(self) -> bool:
        return self.cp > 1 and self.cp_comm_type == "p2p"


class PipelineFlags(Section, topic="model parallelism"):
    """Which layers each stage gets. `megamm check` works the same layout out for its miniature."""

    chunks_a_rank: int | None = megatron("--num-virtual-stages-per-pipeline-rank N",
        "Interleave N chunks of layers on each stage.", POSITIVE, ANY_MODEL)
    layers_a_chunk: int | None = megatron("--num-layers-per-virtual-pipeline-stage N",
        "The same, by the size of a chunk.", POSITIVE, ANY_MODEL)
    first_layers: int | None = megatron("--decoder-first-pipeline-num-layers N",
        "Layers on the first stage, which may be 0. Default: an even share.", NOT_NEGATIVE, ANY_MODEL)
    last_layers: int | None = megatron("--decoder-last-pipeline-num-layers N",
        "Layers on the last stage. Default: an even share.", NOT_NEGATIVE, ANY_MODEL)
    layout: str | None = megatron("--pipeline-model-parallel-layout TEXT",
        """Each chunk's layers, such as "Et|ttt|ttt|tL".""", ANY_MODEL)
    count_embedding: bool = megatron("--account-for-embedding-in-pipeline-split",
        "Count the embedding as one layer of the first stage.", ANY_MODEL)
    count_loss: bool = megatron("--account-for-loss-in-pipeline-split",
        "Count the loss as one layer of the last stage.", ANY_MODEL)


class ShardingFlags(Section, topic="data parallelism"):
    distributed_optimizer: bool = megatron("* --use-distributed-optimizer",
        "Shard the optimizer's state over the data-parallel ranks.", _NO_FSDP, CHECKED, ANY_MODEL)
    fsdp: bool = megatron("* --use-torch-fsdp2", "Shard the weights and gradients too.", CHECKED, ANY_MODEL)
    overlap_grad_reduce: bool = megatron("* --overlap-grad-reduce", "Reduce gradients during the backward pass.",
        _NO_FSDP, CHECKED, ANY_MODEL)
    overlap_param_gather: bool = megatron("--overlap-param-gather",
        "Gather the updated weights during the forward pass.", _NO_FSDP, CHECKED,
        Condition("needs --use-distributed-optimizer and --overlap-grad-reduce",
            lambda c: c.sharding.distributed_optimizer and c.sharding.overlap_grad_reduce),
        Reach("its code may read a weight that has not yet arrived"))
    bucket_size: int | None = megatron("--ddp-bucket-size N",
        "Values in one overlapped reduction. Default: 40 million or more.", POSITIVE, _OVERLAP, ANY_MODEL)
    num_buckets: int | None = megatron("--ddp-num-buckets N", "The same, by the number of reductions.", POSITIVE,
        _OVERLAP, excludes("--ddp-bucket-size"), ANY_MODEL)
    pad_buckets: bool = megatron("--ddp-pad-buckets-for-high-nccl-busbw",
        "Pad the distributed optimizer's buckets to multiples of 65,536.", needs("--use-distributed-optimizer"),
        ANY_MODEL)
    reduce_in_bf16: bool = megatron("--grad-reduce-in-bf16", "Add up and reduce gradients in bf16. Default: fp32.",
        needs("--bf16"), _NO_FSDP, ANY_MODEL)
    reduce_in_fp32: bool = megatron("--accumulate-allreduce-grads-in-fp32", "The default.",
        NoEffect("beside --grad-reduce-in-bf16", lambda c: not c.sharding.reduce_in_bf16), ANY_MODEL)
    reshard_after_forward: bool = megatron("--torch-fsdp2-no-reshard-after-forward",
        "Gather the weights once a step, and keep them.", needs("--use-torch-fsdp2"), CHECKED, ANY_MODEL,
        dest="torch_fsdp2_reshard_after_forward", default=True)
    replicas: int = megatron("--num-distributed-optimizer-instances N",
        "Keep N sharded copies of the optimizer's state, or under FSDP of the model.", POSITIVE, CHECKED,
        Condition("needs --use-distributed-optimizer or --use-torch-fsdp2",
            lambda c: c.sharding.distributed_optimizer or c.sharding.fsdp or c.sharding.replicas == 1),
        ANY_MODEL, default=1)
    given_expert_replicas: int | None = megatron("--expert-num-distributed-optimizer-instances N",
        "The same for the experts. Default: as many.", POSITIVE, CHECKED, ANY_MODEL,
        Condition("needs --use-torch-fsdp2 and --expert-model-parallel-size above 1",
            lambda c: c.sharding.fsdp and c.parallel.ep > 1))
    timeout_minutes: int = megatron("--distributed-timeout-minutes N",
        "How long a rank waits for the others. Default: 10.", POSITIVE, ANY_MODEL, default=10)
    backend: str | None = megatron("--distributed-backend nccl|gloo",
        "Follows from the machine: nccl with GPUs, gloo without.", ANY_MODEL)

    @property
    def expert_replicas(self) -> int:
        return self.given_expert_replicas or self.replicas

    def problems(self, config: "Config") -> Iterator[str]:
        if self.distributed_optimizer and config.optimizer.name == "sgd":
            yield "Megatron's distributed optimizer supports only Adam. Remove --use-distributed-optimizer."


class RecomputeFlags(Section, topic="recomputation", check=CHECKED):
    granularity: str | None = megatron("* --recompute-granularity full|selective",
        "Run whole layers, or some modules, again in the backward pass.", ANY_MODEL)
    method: str | None = megatron("--recompute-method uniform|block",
        "Under full: all layers (the default), or only a stage's first.", _FULL, ANY_MODEL)
    num_layers: int | None = megatron("--recompute-num-layers N",
        "The size of a group under uniform, their count under block. Default: 1.", POSITIVE, _FULL, ANY_MODEL)
    modules: tuple[str, ...] | None = megatron("--recompute-modules NAME",
        "Under selective: core_attn (the default) and mlp.",
        Condition("needs --recompute-granularity selective", lambda c: c.recompute.selected))
    activations: bool = megatron("--recompute-activations", "The same as --recompute-granularity selective.", excludes(
        "--recompute-granularity full", "means selective recomputation. Remove it or --recompute-granularity full"))

    @property
    def is_full(self) -> bool:
        return self.granularity == "full"

    @property
    def selected(self) -> tuple[str, ...]:
        """The modules that selective recomputation runs again in every layer. Empty without it."""
        if self.granularity == "selective" or self.activations:
            return self.modules or ("core_attn",)
        return ()

    def runs[T](self, layers: Sequence[T]) -> list[Sequence[T]]:
        """Returns the runs of a stage's layers that keep only their input."""
        size = self.num_layers or 1
        if not self.is_full:
            return []
        if self.method == "block":
            return [[layer] for layer in layers[:size]]
        return [layers[start : start + size] for start in range(0, len(layers), size)]

    def problems(self, config: "Config") -> Iterator[str]:
        if unknown := set(self.modules or ()) - {"core_attn", "mlp"}:
            yield f"--recompute-modules {min(unknown)} is not supported. Use core_attn or mlp."
        if config.sharding.fsdp and self.method != "block" and (self.num_layers or 1) > 1:
            yield "FSDP gathers one layer at a time. Use --recompute-num-layers 1, or --recompute-method block."
