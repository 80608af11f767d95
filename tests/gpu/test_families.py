"""The families that no other test here trains. Each has stock code of its own that could mix devices."""

import pytest

from tests.support import tiny_models
from tests.support.emulated_gpu.tally import WAIT
from tests.support.emulated_gpu.training import tally_of
from tests.support.parity import BASE, assert_same_steps, expect


def assert_step_matches(gpu, model, data):
    """Compiling would take a real GPU half a minute a family."""
    flags = f"{BASE} --train-iters 1 --global-batch-size 2" + ("" if gpu.emulated else " --fused-kernels off")
    run = gpu.train("--hf-model", model, "--train-data-path", data, flags, record=[1])
    assert_same_steps(run, expect(model, data, (run.steps[0]["samples"],))[0])
    return run


@pytest.mark.parametrize(
    "family",
    ["idefics3", "internvl", "llava_onevision", "qwen2_vl", "qwen3_5_moe", "glm4v", "hunyuan_vl", "mistral3"],
)
def test_a_step_matches_plain_hf(gpu, tiny, data, family):
    assert_step_matches(gpu, tiny(family), data)


def test_dynamic_rope_does_not_wait_for_the_longest_position(emulator, tmp_path, data):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    run = assert_step_matches(emulator, tiny_models.save("llava", tmp_path / "model", rope_parameters=rope), data)
    assert not [line for line in tally_of(run).count(WAIT, by="line") if "modeling_rope_utils" in line]
