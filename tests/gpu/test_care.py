"""A run that looks after itself on a GPU, where the update, the clock and the reload all go through streams."""

from tests.gpu.test_training import OFFLOADED
from tests.support.faults import loss_times
from tests.training.care.test_caretaker import CARE, CHECKED, FAULTS, RUN, assert_like_plain_torch, outputs


def test_skips_and_a_rollback_reach_an_optimizer_that_is_half_on_the_host(gpu, tmp_path, tiny, data):
    model, layout = tiny("qwen3_vl"), f"{OFFLOADED} --overlap-cpu-optimizer-d2h-h2d --log-straggler"
    flags = "--hf-model", model, "--train-data-path", data, RUN, CARE, CHECKED, layout, *outputs(tmp_path)
    run = gpu.train(*flags, loss_func=loss_times(FAULTS))
    assert_like_plain_torch(run.steps, model, data, tmp_path / "export")
