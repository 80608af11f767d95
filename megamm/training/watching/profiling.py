"""`--profile` and `--record-memory-history`, where Megatron's own handling falls short.

Its torch profiler counts steps from the start of the process, so it writes nothing after a resume. It never starts
recording memory for a model that it did not build, and can record none on a CPU. Nsight Systems is left to it.
"""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch.cuda._memory_viz import _profile_to_snapshot

from megamm.atomic_files import check_writable
from megamm.config import Config
from megamm.errors import UserError

from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import get_run_config
from megatron.training.utils import start_memory_history_recording


def check_profiling_fits(config: Config, on_gpu: bool) -> None:
    """Checks what depends on the machine and the ranks, which only a real run knows."""
    if absent := [rank for rank in config.profiling.ranks if not 0 <= rank < config.world_size]:
        raise UserError(f"--profile-ranks {absent[0]}: the ranks are 0 to {config.world_size - 1}.")
    if (flags := config.given & {"--record-shapes", "--nvtx-ranges"}) and (config.profiling.with_torch or not on_gpu):
        raise UserError(f"{min(flags)} is for Nsight Systems, which needs a GPU and no --use-pytorch-profiler.")
    if config.profiling.memory and config.profiling.profile and not on_gpu:
        raise UserError(
            "--record-memory-history uses torch's profiler on a CPU, so it cannot run beside --profile. "
            "Take one at a time."
        )


def check_window_is_reached(config: Config, last_step: int) -> None:
    if config.profiling.profile and (start := config.profiling.start) >= last_step:
        raise UserError(
            f"--profile-step-start is {start}, and the run ends with step {last_step}. Lower it, or remove --profile."
        )


def left_to_megatron(config: Config, on_gpu: bool) -> dict[str, bool]:
    """Returns the values that Megatron is to see for the profiling flags."""
    return {
        "profile": config.profiling.profile and on_gpu and not config.profiling.with_torch,
        "use_pytorch_profiler": False,
        "record_memory_history": config.profiling.memory and on_gpu,
    }


def profilers(config: Config, on_gpu: bool, steps: range) -> list[Callback]:
    """Returns this rank's profilers. `steps` are those that the run has yet to take, numbered from 1."""
    flags = config.profiling
    window = range(flags.start + 1, flags.end + 1)
    check_window_is_reached(config, steps.stop - 1)
    if flags.profile and window.stop <= steps.start and config.rank == 0:  # No error: a requeued job keeps its flags.
        print(f"notice: nothing is profiled, as the run resumes past --profile-step-end {flags.end}.")
    callbacks: list[Callback] = []
    if flags.ranks and config.rank not in flags.ranks:
        return callbacks
    if flags.profile and not left_to_megatron(config, on_gpu)["profile"]:
        callbacks.append(_Trace(config, window))
    if flags.memory:
        path = Path(flags.snapshot_path)
        check_writable("--memory-snapshot-path", path.parent)
        second = steps[1:2] or steps  # It is the first that begins with the optimizer's state.
        callbacks.append(_GpuMemory() if on_gpu else _CpuMemory(path.with_stem(f"{path.stem}_{config.rank}"), second))
    return callbacks


class _Profiled(Callback):
    """Runs torch's profiler over some steps, or over those of them that the run takes."""

    def __init__(self, path: Path, steps: range, **options: Any) -> None:
        self._path, self._steps, self._options = path, steps, options
        self._profile: Any = None

    def write(self, profile: Any) -> None:
        raise NotImplementedError

    def on_train_step_start(self, context: CallbackContext) -> None:
        if self._profile is None and context.train_state.iteration + 1 in self._steps:
            self._profile = torch.profiler.profile(acc_events=True, **self._options)
            self._profile.start()

    def on_train_step_end(self, context: CallbackContext) -> None:
        if context.train_state.iteration + 2 not in self._steps:
            self.on_train_end(context)

    def on_train_end(self, context: CallbackContext) -> None:
        if (profile := self._profile) is not None:
            self._profile = None
            profile.stop()
            try:
                self.write(profile)
                print(f"wrote {self._path}", flush=True)
            except Exception as error:  # A profile is not worth the run.
                print(f"notice: {self._path} could not be written: {error!r}", flush=True)


class _Trace(_Profiled):
    def __init__(self, config: Config, steps: range) -> None:
        flags, board = config.profiling, config.watching.tensorboard_dir
        beside = Path(board).parent if board else Path(config.checkpoints.local_save or "")
        path = beside / "torch_profile" / f"rank-{config.rank}.json.gz"
        check_writable("--profile: its folder", path.parent)
        super().__init__(path, steps, record_shapes=flags.shapes, with_stack=flags.callstack)

    def write(self, profile: Any) -> None:
        profile.export_chrome_trace(str(self._path))


class _CpuMemory(_Profiled):
    def __init__(self, path: Path, steps: range) -> None:
        super().__init__(path, steps, profile_memory=True, record_shapes=True, with_stack=True)

    def write(self, profile: Any) -> None:
        self._path.write_bytes(pickle.dumps(_profile_to_snapshot(profile)))  # what torch's viewer reads


class _GpuMemory(Callback):
    """Starts recording a GPU's memory. Megatron writes the snapshots."""

    def on_setup_start(self, context: CallbackContext) -> None:
        start_memory_history_recording(get_run_config().profiling)
