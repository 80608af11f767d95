"""AdamW's options give the numbers of plain torch."""

import pytest
import torch

from megamm.checkpoint.megatron_checkpoint import find_checkpoint
from tests.support.launch import train
from tests.support.layouts import OVERLAPPED
from tests.support.parity import BASE, assert_same_steps, assert_same_update, expect, norm_of_all

NARROW = "--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"
GROUPS = "--decoupled-lr 3e-3 --component-lr language=5e-4 --no-weight-decay Qwen2MLP Embedding"
RECIPE = {
    "moments": torch.bfloat16,
    "rates": {"language": 5e-4, "embed_tokens": 3e-3},
    "no_decay": (*(f"layers.{number}.mlp" for number in range(4)), "embed_tokens"),
}


def test_bf16_moments_and_groups_in_two_optimizer_instances_and_after_a_resume(tmp_path, tiny, data):
    model, saved = tiny("qwen2_5_vl"), tmp_path / "saved"
    flags = ("--hf-model", model, "--train-data-path", data, BASE, NARROW, GROUPS, "--train-iters 3 --log-params-norm")
    layout = f"{OVERLAPPED} --num-distributed-optimizer-instances 2 --exit-interval 2 --save"
    first = train(tmp_path, *flags, layout, saved, ranks=4, record=(1, 2), reuse=True).succeeded()
    rest = train(tmp_path, *flags, "--load", saved, "--export-hf", tmp_path / "export").succeeded()

    samples = tuple(line["samples"] for line in first.steps + rest.steps)
    for run, steps in ((first, 2), (rest, 3)):
        expected, trained = expect(model, data, samples[:steps], **RECIPE)
        norm = norm_of_all(parameter.detach() for parameter in trained.parameters())
        assert run.steps[-1]["params_norm"] == pytest.approx(norm, rel=1e-6)
    assert_same_steps(first, expected[:2])
    assert_same_update(model, tmp_path / "export", trained)
    for moment in ("exp_avg", "exp_avg_sq"):
        assert find_checkpoint(saved).read(f"optimizer.state.{moment}.model.norm.weight").dtype == torch.bfloat16
