"""Holds what `benchmarks.kernel_launches` counts, on small layers. It says there how a launch is counted."""

import shutil
from pathlib import Path

import pytest

import megamm
from benchmarks.kernel_launches.runs import FEW_TOKENS, MORE_TOKENS, Runs

pytest.importorskip("triton")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("runs"))


def test_a_dense_layer_launches_a_quarter_less_than_the_61_kernels_of_the_first_release(runs):
    counts = runs.dense_layer(None, true_widths=False)
    assert counts.forward["mm"] == 4 and any("triton_" in kernel for kernel in counts.backward), counts
    assert counts.launches <= 45, counts


def test_a_step_waits_once_and_never_inside_a_micro_batch(runs):
    counts = runs.step(None)
    assert not counts.waits_in_micro_batches
    assert sum(counts.waits_at_end.values()) == 1, counts.waits_at_end
    assert sum(counts.gloo_at_end.values()) == 2, counts.gloo_at_end  # for the metrics, and for the loader's next rows


def test_a_wait_in_another_tree_is_counted(runs, tmp_path):
    root = Path(megamm.__file__).parents[1]
    shutil.copytree(root / "megamm", tmp_path / "megamm")
    shutil.copy(root / "pretrain_vlm.py", tmp_path)
    with (tmp_path / "megamm/losses/head_slices.py").open("a") as source:
        source.write("\n_plain = _in_vectors\n_in_vectors = lambda x: (x[0, 0].item(), _plain(x))[1]\n")
    waits = runs.step(tmp_path).waits_in_micro_batches
    assert [line.partition(":")[0] for line in waits] == ["megamm/losses/head_slices.py"]


def test_more_tokens_add_no_launch_to_a_linear_attention_layer(runs):
    few, more = (
        runs.linear_attention_layer(None, tokens, with_fla=True, generates_kernels=False)
        for tokens in (FEW_TOKENS, MORE_TOKENS)
    )
    assert "fla forward" in few.forward and (few.forward, few.backward) == (more.forward, more.backward)


def test_more_experts_add_no_launch_to_their_layer(runs):
    few, more = (runs.expert_layer(None, experts, per_token=2, generates_kernels=False) for experts in (4, 16))
    assert "_grouped_mm" in few.forward and (few.forward, few.backward) == (more.forward, more.backward)
