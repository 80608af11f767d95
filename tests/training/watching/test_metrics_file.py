"""A run that goes back to its checkpoint moves the lines that will come again, and no others."""

import pytest

from megamm.training.watching.metrics_file import move_undone_lines

STEP_1, STEP_2, STEP_3 = (f'{{"iteration": {step}, "loss": 1.0}}\n' for step in (1, 2, 3))
VALID_2, CUT = '{"iteration": 2, "valid_loss": 1.0}\n', '{"iteration": 4, "lo'


def test_a_checkpoints_score_among_the_undone_lines_stays(tmp_path):
    path, aside = tmp_path / "metrics.jsonl", tmp_path / "aside"
    path.write_text(STEP_1 + STEP_2 + STEP_3 + VALID_2 + STEP_3 + VALID_2)
    assert move_undone_lines(path, aside, 2, False) == 2
    assert (path.read_text(), aside.read_text()) == (STEP_1 + STEP_2 + 2 * VALID_2, 2 * STEP_3)


@pytest.mark.parametrize(
    ("kept", "moved", "cut", "steps_done", "is_last_step"),
    [
        (STEP_1 + STEP_2 + VALID_2, STEP_3, CUT, 2, False),
        (STEP_1 + STEP_2, VALID_2, "", 2, True),
        ("", STEP_1 + STEP_2, '{"it', 0, False),
        (STEP_1 + STEP_2 + STEP_3, STEP_1 + STEP_2, "", 0, False),
        (STEP_3 + "a note\n", STEP_2, "", 1, False),
        (STEP_1 + "a note", "", "", 1, False),
    ],
)
def test_only_lines_after_the_checkpoint_move(tmp_path, kept, moved, cut, steps_done, is_last_step):
    path, aside = tmp_path / "metrics.jsonl", tmp_path / "aside"
    path.write_text(kept + moved + cut)
    aside.write_text(STEP_1)
    move_undone_lines(path, aside, steps_done, is_last_step)
    assert (path.read_text(), aside.read_text()) == (kept, STEP_1 + moved)
