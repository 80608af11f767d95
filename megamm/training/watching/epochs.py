"""Calls the callbacks' `on_epoch_start` and `on_epoch_end`, which Megatron does not have.

The events follow from the position in the data alone, so a resumed run repeats none and misses none.
"""

from collections.abc import Sequence

from megamm.data.loader.loader import Loader

from megatron.training.callbacks import Callback, CallbackContext

_START = ("on_epoch_start", "on_epoch_begin")  # Megatron's way to name it, and other trainers'
_END = ("on_epoch_end",)


def with_epoch_events(callbacks: Sequence[Callback], train: Loader) -> list[Callback]:
    """Returns the callbacks, between two that announce an epoch's start before a step and its end after one."""
    epochs = _Epochs(callbacks, train)
    return [epochs, *callbacks, _AfterStep(epochs)]


class _Epochs(Callback):
    def __init__(self, listeners: Sequence[Callback], train: Loader) -> None:
        self._listeners, self._train = listeners, train

    def on_train_step_start(self, context: CallbackContext) -> None:
        context.user_state["epoch"] = self._ended() + 1
        self._ended_before = self._ended()
        if not self._has_begun():
            self._announce(_START, self._ended() + 1, context)

    def after_step(self, context: CallbackContext) -> None:
        """A step may run on into the next epoch, and on a small set through several."""
        for epoch in range(self._ended_before + 1, self._ended() + 1):
            self._announce(_END, epoch, context)
            if epoch < self._ended() or self._has_begun():
                self._announce(_START, epoch + 1, context)

    def _ended(self) -> int:
        """Returns how often all sources have been read through."""
        return min(stream.position.epoch for stream in self._train.position)

    def _has_begun(self) -> bool:
        """Says whether any source has gone beyond that."""
        ended = self._ended()
        return any(stream.position.epoch > ended or not stream.is_at_epoch_start for stream in self._train.position)

    def _announce(self, names: Sequence[str], epoch: int, context: CallbackContext) -> None:
        context.user_state["epoch"] = epoch
        for listener in self._listeners:
            if name := next((name for name in names if hasattr(listener, name)), None):
                getattr(listener, name)(context)


class _AfterStep(Callback):
    def __init__(self, epochs: _Epochs) -> None:
        self._epochs = epochs

    def on_train_step_end(self, context: CallbackContext) -> None:
        self._epochs.after_step(context)
