"""--reduced-decoding changes the model's inputs, so a run must keep to it, and a model must be able to take it."""

from tests.support.conversations import chat, noise_image, write_rows
from tests.support.launch import train
from tests.support.parity import BASE


def test_a_resume_with_the_other_setting_and_a_models_own_forward_are_refused(tiny, tmp_path):
    noise_image(tmp_path / "a.jpg", (640, 480))
    rows = write_rows(tmp_path / "rows.jsonl", [chat("what", "a cat", "a.jpg")] * 4)
    flags = ("--hf-model", tiny("llava"), "--train-data-path", rows, BASE)
    train(tmp_path, *flags, "--reduced-decoding --own-forward").refused("--reduced-decoding")
    flags += ("--save", tmp_path / "saved", "--load", tmp_path / "saved")
    train(tmp_path, *flags, "--reduced-decoding --exit-interval 1", reuse=True).succeeded()
    train(tmp_path, *flags).refused("reduced_decoding was True and is False", "--on-changed-data")
