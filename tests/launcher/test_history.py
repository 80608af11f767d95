"""Which failures are worth another attempt."""

import pytest

from megamm.data.loader.workers import WORKER_DIED
from megamm.launcher.history import History
from megamm.launcher.reports import Event, Report, kind_of_failure

SAVED, FULL_DISK, BUG = Report(Event.SAVED), Report(Event.OUTAGE, "full"), Report(Event.CRASH, "KeyError")


def pauses_after(*attempts, codes=(1,), most_restarts=4):
    """Each attempt is what its ranks reported before they failed. The list ends where the launcher gives up."""
    history, pauses = History(most_restarts), []
    for reports in attempts:
        history.begin_attempt()
        history.note(reports)
        history.note_failure(codes)
        if history.reason_to_give_up():
            break
        pauses.append(history.pause())
    return pauses


def test_an_outage_is_waited_out_with_growing_pauses_but_not_for_ever():
    assert pauses_after(*[[FULL_DISK]] * 9) == [0, 1, 3, 7]
    assert pauses_after(*[[FULL_DISK]] * 12, most_restarts=99)[-3:] == [300] * 3


def test_a_new_checkpoint_brings_all_restarts_back():
    assert pauses_after(*[[FULL_DISK]] * 4, [SAVED, FULL_DISK], *[[FULL_DISK]] * 9) == [0, 1, 3, 7] * 2


def test_the_first_report_of_a_failure_counts():
    refusal = Report(Event.REFUSAL, "a bad row")
    assert pauses_after([SAVED, refusal, FULL_DISK]) == []
    assert pauses_after([FULL_DISK, refusal]) == [0]


def test_a_crash_is_given_up_when_it_keeps_coming_back():
    assert pauses_after(*[[BUG]] * 9) == [0, 1]
    assert pauses_after([BUG], [BUG], [Report(Event.CRASH, "CUDA error")], [BUG]) == [0, 1, 3, 7]


def test_without_a_report_a_signal_is_an_outage_and_an_exit_a_crash():
    assert pauses_after(*[[]] * 9, codes=(-9, -15)) == [0, 1, 3, 7]
    assert pauses_after(*[[]] * 9, codes=(1, -15)) == [0, 1]


def test_a_run_that_has_ended_is_not_started_again():
    assert pauses_after([Report(Event.FINISHED)]) == pauses_after([Report(Event.STOPPED)]) == []


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("saving out/iter_0000002 failed: [Errno 28] No space left on device. Earlier checkpoints", Event.OUTAGE),
        ("--metrics-file out/m.jsonl cannot be written (Disk quota exceeded).", Event.OUTAGE),
        (WORKER_DIED, Event.OUTAGE),
        ("--metrics-file out/m.jsonl cannot be written (Permission denied).", Event.REFUSAL),
        ("--distributed-backend gloo does not work on cuda. Remove the flag.", Event.REFUSAL),
    ],
)
def test_an_outage_is_told_from_bad_input(message, kind):
    assert kind_of_failure(message, Event.REFUSAL) is kind
