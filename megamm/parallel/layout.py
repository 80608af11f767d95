"""Where this rank stands in the job, as plain numbers that a data worker can be sent."""

import math
from dataclasses import dataclass
from typing import NamedTuple


class Axis(NamedTuple):
    rank: int = 0
    size: int = 1


_ALONE = Axis()


@dataclass(frozen=True)
class Layout:
    tp: Axis = _ALONE
    cp: Axis = _ALONE
    pp: Axis = _ALONE
    dp: Axis = _ALONE
    ep: Axis = _ALONE  # cuts across the other axes of a pipeline stage
    sequence_parallel: bool = False
    cp_comm_type: str = "all_gather"
    fsdp: bool = False
    fsdp_replicas: int = 1  # above 1: hybrid sharding
    expert_replicas: int = 1  # the same, for experts that are sharded apart
    pad_to: int = 1  # for kernels that want few or aligned shapes

    @property
    def local_rank(self) -> int:
        """This rank's number among the tensor- and context-parallel ranks of its stage and replica."""
        return self.cp.rank * self.tp.size + self.tp.rank

    @property
    def row_multiple(self) -> int:
        """Returns the multiple to which a rank's part of a micro-batch is padded."""
        return math.lcm(self.pad_to, self.tp.size if self.sequence_parallel else 1)
