"""Where the best step's weights wait for the end of training: in `--save`, in an earlier `--save`, or in memory."""

import torch

from megamm.checkpoint.bucket_series import series_at
from megamm.checkpoint.manifest import is_checkpoint
from megamm.checkpoint.megatron_checkpoint import Checkpoint
from megamm.parallel.agreement import errors_end_the_run
from megamm.storage import as_path
from megamm.training.saved_state import RunState
from megamm.training.saving import Saver


class BestWeights:
    def __init__(self, state: RunState, saver: Saver, are_needed: bool) -> None:
        """They `are_needed` if a test or an export will take them."""
        self._state, self._saver, self._are_needed, save = state, saver, are_needed, state.config.checkpoints.save
        self.series = series_at(as_path(save)) if save else None
        self._in_memory: list[torch.Tensor] | None = None  # this rank's part, if there is no --save

    def keep(self) -> None:
        """Keeps those of this step. Every rank must call it."""
        if self.series:
            self._saver.save(self._saver.steps_done)
        elif self._are_needed:
            self._in_memory = None  # or there would be two copies at once
            self._in_memory = [tensor.to("cpu", copy=True) for tensor in self._changing()]

    def are_in_save(self, step: int) -> bool:
        return self.series is not None and is_checkpoint(self.series.folder(step))

    def restore(self, step: int, elsewhere: str | None) -> None:
        """Gives them to the model, once training is over. Every rank must call it."""
        state = self._state
        if self.series:  # so that a signal has nothing left to save
            self._saver.save(self._saver.steps_done)
            self._saver.wait()
        if self._in_memory is not None:
            for tensor, kept in zip(self._changing(), self._in_memory, strict=True):
                tensor.copy_(kept)
            return
        if elsewhere:
            folder = as_path(elsewhere)
        else:
            assert self.series is not None
            folder = self.series.folder(step)
        with errors_end_the_run(state.group):
            checkpoint = Checkpoint(folder)
            checkpoint.verify(state.job.rank, state.job.size)
        with errors_end_the_run(state.group):
            state.take_weights_from(checkpoint)

    def _changing(self) -> list[torch.Tensor]:
        """Returns this rank's tensors that training changes: parameters, their masters, and buffers."""
        models, stages = self._state.models, self._state.models.stages
        frozen = {name for stage in stages for name, x in stage.hf.named_parameters() if not x.requires_grad}
        held = [*(stage.pieces() for stage in stages), models.optimizer.masters_to_load()]
        return [piece.data for pieces in held for name in pieces if name not in frozen for piece in pieces[name]]


def find_elsewhere(resumed: Checkpoint, step: int, last_seen: str | None) -> str | None:
    """Returns the folder of that step's checkpoint, for a run that has since moved to another `--save`."""
    beside = resumed.folder if resumed.iteration == step else series_at(resumed.folder.parent).folder(step)
    folders = [beside, *([as_path(last_seen)] if last_seen else [])]
    return next((str(folder.resolve()) for folder in folders if is_checkpoint(folder)), None)
