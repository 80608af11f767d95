"""`Config`: all that the command line and the launcher say of a run."""

from collections.abc import Mapping
from dataclasses import field, replace
from typing import Any, Self

from megamm.config.batch_sizes import BatchSizes, read_schedule
from megamm.config.care import CareFlags
from megamm.config.checkpoints import CheckpointFlags
from megamm.config.data import DataFlags
from megamm.config.evaluation import BestFlags, GenerationFlags
from megamm.config.kernels import KernelFlags, TowerFlags
from megamm.config.model import LoraFlags, ModelFlags, ProcessorFlags
from megamm.config.optimizers import MomentFlags, MuonFlags
from megamm.config.overlap import OffloadFlags, OverlapFlags
from megamm.config.parallel import ParallelFlags, PipelineFlags, RecomputeFlags, ShardingFlags
from megamm.config.refusals import Refusal
from megamm.config.routers import RouterFlags
from megamm.config.rules import ANY_MODEL, POSITIVE
from megamm.config.section import Section, megatron
from megamm.config.stages import StageFlags
from megamm.config.steps import LossFlags, OptimizerFlags, StepFlags
from megamm.config.watching import ProfilingFlags, WatchingFlags


class Config(Section, topic="steps", reach=ANY_MODEL):
    model: ModelFlags = ModelFlags()
    processor: ProcessorFlags = ProcessorFlags()
    data: DataFlags = DataFlags()
    steps: StepFlags = StepFlags()
    generation: GenerationFlags = GenerationFlags()
    best: BestFlags = BestFlags()
    stages: StageFlags = StageFlags()
    optimizer: OptimizerFlags = OptimizerFlags()
    muon: MuonFlags = MuonFlags()
    moments: MomentFlags = MomentFlags()
    loss: LossFlags = LossFlags()
    routers: RouterFlags = RouterFlags()
    checkpoints: CheckpointFlags = CheckpointFlags()
    parallel: ParallelFlags = ParallelFlags()
    pipeline: PipelineFlags = PipelineFlags()
    sharding: ShardingFlags = ShardingFlags()
    overlap: OverlapFlags = OverlapFlags()
    recompute: RecomputeFlags = RecomputeFlags()
    offload: OffloadFlags = OffloadFlags()
    watching: WatchingFlags = WatchingFlags()
    profiling: ProfilingFlags = ProfilingFlags()
    lora: LoraFlags = LoraFlags()
    kernels: KernelFlags = KernelFlags()
    towers: TowerFlags = TowerFlags()
    care: CareFlags = CareFlags()
    added: tuple[Section, ...] = ()  # those of the objectives and of a command; see `of`

    bf16: bool = megatron("* --bf16", "Compute in bf16, with fp32 master weights. Default: fp32.")
    seed: int = megatron(
        "--seed N", "Of the data's order, fresh weights and dropout. Default: 1234.", POSITIVE, default=1234
    )

    rank: int = 0
    world_size: int = 1
    script_task: str | None = None  # the task of a script that has its own, in place of --task
    given: frozenset[str] = frozenset()  # the flags on the command line and in --config
    taken: Mapping[str, Any] = field(default_factory=dict)  # Megatron's flags that only restate, with their values
    refusals: tuple[Refusal, ...] = ()  # of flags that have been set aside. No run starts with any.
    argv: tuple[str, ...] = field(default=(), repr=False)  # with --config written out
    script_settings: tuple[str, ...] = ()  # the names in args of a user's own flags, whose values may be secrets
    recorded_argv: tuple[str, ...] = ()  # `argv` without those values
    command_checksum: int = 0  # of the command line, and alike in all its stages
    parsed: Mapping[str, Any] = field(default_factory=dict, repr=False)  # from which flags/ makes Megatron's args

    @property
    def task(self) -> str:
        return self.script_task or self.loss.task_flag

    @property
    def dp(self) -> int:
        return self.world_size // (self.parallel.tp * self.parallel.pp * self.parallel.cp)

    @property
    def global_batch_size(self) -> int:
        """Packs a step. Under a schedule it is the last size, which validation has too."""
        if self.steps.global_batch_size is None and self.steps.batch_size_schedule:
            return read_schedule(self.steps.batch_size_schedule)[-1][1]
        return self.steps.global_batch_size or self.steps.micro_batch_size * self.dp

    @property
    def batch_sizes(self) -> BatchSizes:
        """As in Megatron, each pack counts as --seq-length tokens."""
        if not self.steps.batch_size_schedule:
            return BatchSizes(((0, self.global_batch_size),))
        pairs = read_schedule(self.steps.batch_size_schedule)
        return BatchSizes(tuple({tokens // self.data.seq_length: packs for tokens, packs in pairs}.items()))

    def of[S: Section](self, kind: type[S]) -> S:
        """Returns the section of an objective or of a command."""
        for section in self.added:
            if isinstance(section, kind):
                return section
        raise LookupError(f"this command line has no {kind.__name__}")

    def sections(self) -> list[Section]:
        return [*super().sections(), *self.added]

    def read(self, values: Mapping[str, Any]) -> Self:
        config, added = super().read(values), tuple(section.read(values) for section in self.added)
        return config if added == self.added else replace(config, added=added)
