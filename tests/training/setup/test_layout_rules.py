import dataclasses

import pytest

from megamm import UserError
from megamm.families.skeleton import DecoderSizes
from megamm.flags.parser import parse_flags
from megamm.training.setup.layout_rules import plan_stages
from tests.support.launch import train, words
from tests.support.layouts import INTERLEAVED

SMOLVLM = DecoderSizes(layers=30, hidden=576, intermediate=1536, heads=9, kv_heads=3, head_dim=64, vocabulary=49280)
PP = "--pipeline-model-parallel-size"


def plan(flags, ranks):
    return plan_stages(dataclasses.replace(parse_flags(words(flags)), world_size=ranks), SMOLVLM)[1]


@pytest.mark.parametrize(
    ("flags", "stages"),
    [
        (f"{PP} 4", [7, 7, 8, 8]),
        (f"{PP} 4 --decoder-first-pipeline-num-layers 3", [3, 9, 9, 9]),
        (f"{PP} 4 --account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split", [7, 8, 8, 7]),
        (f"{PP} 2 --num-layers-per-virtual-pipeline-stage 5 --global-batch-size 4", [5] * 6),
        (f"{PP} 2 --pipeline-model-parallel-layout Et*10|t*20L", [10, 20]),
    ],
)
def test_layers_are_placed_by_megatrons_flags(flags, stages):
    assert plan(flags, ranks=4) == stages


@pytest.mark.parametrize(
    ("flags", "ranks", "message"),
    [
        ("--tensor-model-parallel-size 3", 8, "does not divide the 8 rank"),
        ("--tensor-model-parallel-size 16", 16, "more than the model's 9 heads"),
        (f"{PP} 32", 32, "cannot place the model's 30 layers"),
        (f"{PP} 2 --use-torch-fsdp2", 2, "cannot combine"),
        (f"{PP} 2 --num-virtual-stages-per-pipeline-rank 2 --global-batch-size 3", 2, "multiple of 2 micro-batches"),
        (f"{PP} 2 {INTERLEAVED} --global-batch-size 4 --no-overlap-p2p-communication", 2, "cannot interleave 2"),
        (f"{PP} 2 --pipeline-model-parallel-layout Et|tL", 2, "is not valid"),
        ("--decoder-first-pipeline-num-layers 3", 1, f"needs {PP}"),
    ],
)
def test_an_impossible_layout_is_refused_with_ones_that_work(flags, ranks, message):
    with pytest.raises(UserError, match=message) as refusal:
        plan(flags, ranks)
    suggested = str(refusal.value).splitlines()[2:]
    assert suggested
    for layout in suggested:
        assert sum(plan(layout, ranks)) == 30


@pytest.mark.parametrize(
    ("experts", "flags", "message"),
    [
        (0, "2", "has none"),
        (6, "4", "must divide the model's 6"),
        (8, f"4 {PP} 2", "the 2 rank"),
        (8, "4 --use-torch-fsdp2 --num-distributed-optimizer-instances 2", "cannot keep 2 copies"),
    ],
)
def test_impossible_expert_parallelism_is_refused_with_what_works(experts, flags, message):
    args = dataclasses.replace(parse_flags(words("--expert-model-parallel-size", flags)), world_size=4)
    with pytest.raises(UserError, match=f"(?s){message}.*nearest layouts.*--expert-model-parallel-size"):
        plan_stages(args, dataclasses.replace(SMOLVLM, experts=experts))


def test_the_refusal_comes_before_the_weights_are_opened(tmp_path, tiny, data):
    (tmp_path / "config.json").write_bytes((tiny("llava") / "config.json").read_bytes())
    flags = "--seq-length 140 --train-iters 1 --lr 1e-3 --tensor-model-parallel-size 3"
    run = train(tmp_path, "--hf-model", tmp_path, "--train-data-path", data, flags, ranks=2)
    run.refused("does not divide the 2 rank(s)", "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 1")
