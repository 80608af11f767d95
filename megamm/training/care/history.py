"""What a run remembers of its recent steps, to tell a spike or a lasting rise from its usual noise."""

from dataclasses import dataclass, field

from numpy.lib.stride_tricks import sliding_window_view

_FEWEST_NORMS, _MOST_NORMS = 5, 50
_STRETCHES = 10  # of --max-bad-steps steps each, that the losses reach back


@dataclass
class History:
    """Each checkpoint holds it, so a resumed run judges as one that never stopped."""

    norms: list[float] = field(default_factory=list)  # of the steps that were taken
    losses: list[float] = field(default_factory=list)
    bad_steps: int = 0  # less the good ones since, so that one lucky batch does not hide a rise
    # Only checkpoints that every run of these flags saves. One after a signal would make the weights depend on it.
    newest_checkpoint: int | None = None
    good_checkpoint: int | None = None  # the newest that an ordinary step has followed

    def usual_norm(self) -> float | None:
        """Returns the norm that nine in ten of the recent steps have stayed within."""
        if len(self.norms) < _FEWEST_NORMS:
            return None
        return sorted(self.norms)[len(self.norms) * 9 // 10] or None

    def usual_loss(self, stretch: int) -> float | None:
        """Returns the lowest loss that `stretch` steps in a row have lately stayed within."""
        if len(self.losses) < stretch:
            return None
        return float(sliding_window_view(self.losses, stretch).max(1).min())

    def add_skipped(self) -> None:
        self.bad_steps += 1

    def add_spike(self, norm: float, loss: float, stretch: int, rise: float) -> None:
        """High norms that last beside an ordinary loss become the usual ones: no skip or rollback would end them."""
        self.add_skipped()
        if self.losses and self.bad_steps > stretch / 4 and loss <= max(self.losses[-stretch:]) + rise:
            self.norms = [*self.norms, norm][-_MOST_NORMS:]

    def add_taken(self, norm: float, loss: float, stretch: int, rise: float) -> None:
        """A step is bad if its loss is more than `rise` above the usual one."""
        usual = self.usual_loss(stretch)
        excess = 0 if usual is None else loss - usual
        self.bad_steps = self.bad_steps + 1 if excess > rise else max(self.bad_steps - 1, 0)
        if excess <= 0 and not self.bad_steps:
            self.good_checkpoint = self.newest_checkpoint
        self.norms = [*self.norms, norm][-_MOST_NORMS:]
        self.losses = [*self.losses, loss][-_STRETCHES * stretch :]

    def start_from(self, checkpoint: int | None) -> None:
        """Takes that checkpoint for good, and never goes back beyond it."""
        self.bad_steps, self.newest_checkpoint, self.good_checkpoint = 0, checkpoint, checkpoint
