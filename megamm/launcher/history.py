"""What a node's ranks have been through, and whether they should start again."""

from collections.abc import Collection, Iterable

from megamm.launcher.reports import Event, Report

_FAILURES = (Event.REFUSAL, Event.OUTAGE, Event.CRASH)
_ENDS = (Event.STOPPED, Event.FINISHED)
_MOST_EQUAL_CRASHES = 3
_LONGEST_PAUSE = 300  # seconds


class History:
    def __init__(self, most_restarts: int) -> None:
        """`most_restarts` counts those in a row, without a new checkpoint between them."""
        self._most_restarts = most_restarts
        self.has_saved = False  # in any attempt
        self.failures: list[Report] = []  # of the attempts since the last checkpoint
        self.phase: Event | None = None  # of this attempt: None, STARTING, TRAINING, STOPPED or FINISHED
        self._reported_failure: Report | None = None  # this attempt's first

    @property
    def has_ended(self) -> bool:
        return self.phase in _ENDS

    @property
    def was_refused(self) -> bool:
        return self._reported_failure is not None and self._reported_failure.event is Event.REFUSAL

    def begin_attempt(self) -> None:
        self.phase = self._reported_failure = None

    def note(self, reports: Iterable[Report]) -> None:
        for report in reports:
            if report.event is Event.SAVED:
                self.has_saved, self.failures = True, []
            elif report.event in _FAILURES:
                self._reported_failure = self._reported_failure or report
            else:
                self.phase = report.event

    def note_failure(self, exit_codes: Collection[int]) -> None:
        """Takes the codes of the ranks that have failed. torchrun has ended the others by a signal."""
        if own_codes := sorted({code for code in exit_codes if code > 0}):
            unexplained = Report(Event.CRASH, f"exit codes {own_codes}")
        else:
            unexplained = Report(Event.OUTAGE)
        self.failures.append(self._reported_failure or unexplained)

    def reason_to_give_up(self) -> str | None:
        """Call it after `note_failure`."""
        last = self.failures[-1]
        if self.has_ended:
            return "a rank failed after the run had ended"
        if last.event is Event.REFUSAL:
            return "another attempt would meet the same error"
        if last.event is Event.CRASH and self.failures[-_MOST_EQUAL_CRASHES:] == [last] * _MOST_EQUAL_CRASHES:
            return f"{_MOST_EQUAL_CRASHES} attempts in a row have ended with the same error"
        if len(self.failures) > self._most_restarts:
            return f"MAX_RESTARTS is {self._most_restarts}, and so many restarts have brought no new checkpoint"
        return None

    def pause(self) -> int:
        """Returns the seconds before the next attempt. They double, so that the attempts outlast an outage."""
        return min(2 ** (len(self.failures) - 1) - 1, _LONGEST_PAUSE)
