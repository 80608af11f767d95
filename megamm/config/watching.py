"""The flags for watching a run: its metrics, trackers and profiles."""

from collections.abc import Iterator
from pathlib import Path

from megamm.config.rules import ANY_MODEL, POSITIVE, Condition, needs
from megamm.config.section import Section, flag, megatron

_BOARD, _WANDB, _SWANLAB = needs("--tensorboard-dir"), needs("--wandb-project"), needs("--swanlab-project")
_PROFILE, _TORCH = needs("--profile"), needs("--use-pytorch-profiler", "needs --profile and --use-pytorch-profiler")


# fmt: off
class WatchingFlags(Section, topic="watching", reach=ANY_MODEL):
    log_interval: int = megatron("* --log-interval N", "Print every Nth step. Default: 1.", POSITIVE, default=1)
    tensorboard_dir: str | None = megatron("* --tensorboard-dir DIR", "Log to TensorBoard.")
    tracker_interval: int = megatron("--tensorboard-log-interval N",
        "Send every Nth step to TensorBoard, W&B and SwanLab. Default: 1.", POSITIVE,
        Condition("needs --tensorboard-dir, --wandb-project or --swanlab-project",
            lambda c: c.watching.tensorboard_dir or c.watching.wandb_project or c.watching.swanlab_project), default=1)
    tensorboard_queue: int = megatron("--tensorboard-queue-size N",
        "Events that may wait to be written. Default: 1000.", POSITIVE, _BOARD, default=1000)
    log_ppl: bool = megatron("--log-validation-ppl-to-tensorboard", "Add the validation's perplexity there.", _BOARD)
    log_world_size: bool = megatron("--log-world-size-to-tensorboard", "Add the number of ranks there.", _BOARD)
    log_params_norm: bool = megatron("--log-params-norm", "Report the parameters' L2 norm after each step.")
    wandb_project: str | None = megatron("* --wandb-project NAME", "Log to this Weights & Biases project.")
    wandb_name: str | None = megatron("--wandb-exp-name NAME", "The run's name there. Runs of one name are one run.",
        _WANDB)
    wandb_run_id: str | None = megatron("--wandb-run-id ID",
        "The run to continue. Default: from the name, or the checkpoint's.", _WANDB)
    wandb_entity: str | None = megatron("--wandb-entity NAME", "The team. Default: the user's own.", _WANDB)
    wandb_dir: str | None = megatron("--wandb-save-dir DIR", "For its local files. Default: wandb in --save.", _WANDB)
    metrics_file: Path | None = flag("--metrics-file FILE", "Append one JSON line a step.")
    megatron_log: Path | None = flag("--megatron-log FILE", "Where Megatron's own output goes.")
    swanlab_project: str | None = flag("--swanlab-project NAME", "Log to this SwanLab project.")
    swanlab_name: str | None = flag("--swanlab-exp-name NAME", "The run's name there.", _SWANLAB)
    swanlab_workspace: str | None = flag("--swanlab-workspace NAME", "Default: the user's own.", _SWANLAB)
    swanlab_dir: str | None = flag("--swanlab-save-dir DIR", "For its local files. Default: swanlab in --save.",
        _SWANLAB)
    callbacks: tuple[str, ...] = flag("--callbacks MOD:CLASS", "Your own Megatron callbacks.", default=())


class ProfilingFlags(Section, topic="profiling", reach=ANY_MODEL):
    profile: bool = megatron("* --profile", "Profile some steps: with Nsight Systems on a GPU, or with torch.")
    with_torch: bool = megatron("--use-pytorch-profiler",
        "With torch on a GPU too. It writes torch_profile/rank-N.json.gz.", _PROFILE)
    start: int = megatron("--profile-step-start N", "Start after step N. Default: 10.", _PROFILE, default=10)
    end: int = megatron("--profile-step-end N", "Stop after step N. Default: 12.", _PROFILE, default=12)
    ranks: tuple[int, ...] = megatron("--profile-ranks RANK", "Who profiles and records memory. Default: every rank.",
        Condition("needs --profile or --record-memory-history", lambda c: c.profiling.profile or c.profiling.memory),
        default=())
    shapes: bool = megatron("--pytorch-profiler-collect-shapes", "Add each operation's shapes to torch's trace.",
        _TORCH)
    callstack: bool = megatron("--pytorch-profiler-collect-callstack", "Add the Python calls.", _TORCH)
    nsight_shapes: bool = megatron("--record-shapes", "Mark each operation and its shapes for Nsight Systems.",
        _PROFILE)
    nvtx_ranges: bool = megatron("--nvtx-ranges", "Mark Megatron's own phases for Nsight Systems.", _PROFILE)
    memory: bool = megatron("* --record-memory-history", "Write a snapshot of allocations for torch's memory viewer.")
    snapshot_path: str = megatron("--memory-snapshot-path FILE",
        "The rank is added to the name. Default: snapshot.pickle.", needs("--record-memory-history"),
        default="snapshot.pickle")

    def problems(self, config: object) -> Iterator[str]:
        if not 0 <= self.start < self.end:
            yield (f"--profile-step-start is {self.start} and --profile-step-end is {self.end}. "
                "The start must be 0 or more, and the end above it.")
