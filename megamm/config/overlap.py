"""The flags that hide transfers behind compute: between ranks, and to the host. All are Megatron's."""

import itertools
from collections.abc import Sequence

from megamm.config.parallel import RecomputeFlags
from megamm.config.rules import ANY_MODEL, CHECKED, IGNORED, NOT_NEGATIVE, Condition, NoEffect, Reach, needs
from megamm.config.section import Section, megatron

_NEEDS_EP = NoEffect("without expert parallelism", lambda c: c.parallel.ep > 1)


# fmt: off
class OverlapFlags(Section, topic="model parallelism", check=CHECKED, reach=ANY_MODEL):
    tp: bool = megatron("--tp-comm-overlap", "Run the layers' gathers and scatters behind their matmuls.",
        Condition("needs --sequence-parallel", lambda c: c.parallel.sequence_parallel or c.parallel.tp == 1),
        NoEffect("without tensor parallelism", lambda c: c.parallel.tp > 1),
        Reach("every tensor-parallel rank holds all tokens"))
    experts: bool = megatron("--overlap-moe-expert-parallel-comm",
        "Send one half of a layer's tokens while the experts work on the other.", _NEEDS_EP)
    shared_experts: bool = megatron("--moe-shared-expert-overlap",
        "Run the shared experts while the tokens travel to the others.", _NEEDS_EP)
    pipeline: bool = megatron("--no-overlap-p2p-communication",
        "Make an interleaved pipeline wait for each transfer at once.", dest="overlap_p2p_comm", default=True)
    warmup_flush: bool = megatron("--overlap-p2p-communication-warmup-flush",
        "Overlap an interleaved pipeline's transfers also while it fills and drains.",
        Condition("contradicts --no-overlap-p2p-communication. Remove one", lambda c: c.overlap.pipeline),
        dest="overlap_p2p_comm_warmup_flush")


class OffloadFlags(Section, topic="recomputation", check=CHECKED, reach=ANY_MODEL):
    layers: int = megatron("--cpu-offloading-num-layers N",
        "Keep the activations of each stage's first N layers, and of the towers, on the host.", NOT_NEGATIVE, default=0)
    least_values: int = megatron("--min-offloaded-tensor-size N",
        "A tensor with fewer values stays on the device. Default: 1,048,576.", NOT_NEGATIVE, IGNORED,
        needs("--cpu-offloading-num-layers"), default=2**20)

    def divide[T](
        self, layers: Sequence[T], recompute: RecomputeFlags, is_last_stage: bool
    ) -> tuple[list[Sequence[T]], list[Sequence[T]]]:
        """Returns the runs of a stage's layers that are offloaded, and the others. What is recomputed as one is a run.

        The model's last run stays, as its backward pass follows at once.
        """
        runs = recompute.runs(layers)
        runs += [layers[index : index + 1] for index in range(sum(map(len, runs)), len(layers))]
        starts = itertools.accumulate(map(len, runs), initial=0)
        count = min(sum(start < self.layers for start in starts), max(len(runs) - is_last_stage, 0))
        return runs[:count], runs[count:]
