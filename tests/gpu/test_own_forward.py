"""A model's own `forward` gives plain Hugging Face's numbers on a GPU."""

import pytest

from tests.support import own_forward
from tests.support.layouts import FULL, ep, pp, tp
from tests.support.parity import assert_same_steps


@pytest.mark.parametrize(
    ("model_type", "flags"),
    [("gemma4", f"{pp(2)} {FULL} --seq-length 320"), ("llama4", f"{tp(2)} {ep(2)} --moe-aux-loss-coeff 0")],
    ids=["side-inputs-cross-stages", "experts"],
)
def test_fp32_matches_plain_hf(gpu, any_type, model_type, flags):
    folder = any_type(model_type)
    inputs = "--own-forward --hf-model", folder, "--train-data-path", folder / "data/train.jsonl"
    steps = "--no-shuffle --seq-length 160 --global-batch-size 2 --train-iters 1 --lr 1e-3 --clip-grad 0"
    run = gpu.start(*inputs, steps, "--num-workers 0", flags, ranks=2, record=[1]).succeeded()
    assert " x CPU" not in run.outputs[0]
    assert_same_steps(run, own_forward.train(folder, [run.steps[0]["samples"]])[0])
