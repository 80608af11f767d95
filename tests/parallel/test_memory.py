"""Each parallelism really divides what it should. A layout that only replicates would fail here."""

import functools

import pytest

from benchmarks.layout_memory import MemoryProbe, fullest
from tests.support.conversations import chat, noise_image, write_rows
from tests.support.launch import train


@pytest.fixture(scope="module")
def measure(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("memory")
    images = [noise_image(folder / "image.png", (30, 30))] * 6
    data = write_rows(folder / "rows.jsonl", [chat("what", "the cat sits near a tree " * 60, *images)])
    model = tiny("idefics3", num_hidden_layers=8, intermediate_size=192)
    flags = "--seq-length 512 --train-iters 1 --lr 1e-3 --num-workers 0 --no-packing --max-pixels 1024"

    @functools.cache
    def run(ranks, layout):
        reports = tmp_path_factory.mktemp("reports")
        inputs = ("--hf-model", model, "--train-data-path", data, flags, layout)
        train(folder, *inputs, ranks=ranks, callbacks=[MemoryProbe(reports)]).succeeded()
        return fullest(reports)

    return run


TP3 = "--tensor-model-parallel-size 3"


@pytest.mark.parametrize(
    ("ranks", "layout", "most"),
    [
        (3, TP3, {"parameters": 0.37, "optimizer": 0.37, "image tokens encoded": 1 / 3}),
        (3, f"{TP3} --sequence-parallel --tp-regather", {"activations": 0.38}),
        (2, "--pipeline-model-parallel-size 2 --tower-placement first-stage", {"parameters": 0.52, "optimizer": 0.52}),
        (2, "--context-parallel-size 2", {"activations": 0.6, "image tokens encoded": 0.5}),
        (3, "--context-parallel-size 3 --cp-comm-type a2a", {"activations": 0.38}),
        (2, "--use-distributed-optimizer", {"optimizer": 0.51}),
        (2, "--use-torch-fsdp2", {"parameters": 0.51, "optimizer": 0.51}),
        (1, "--recompute-granularity full", {"activations": 1 / 8}),
        (1, "--recompute-granularity selective --recompute-modules mlp", {"activations": 0.76}),
        (1, "--freeze vision language", {"optimizer": 0.02}),
    ],
)
def test_the_fullest_rank_holds_its_share(measure, ranks, layout, most):
    """Each bound is the ideal share plus what no layout cuts: the towers, RoPE tables, or gathered keys."""
    whole, part = measure(1, ""), measure(ranks, layout)
    for what, share in most.items():
        assert 0 < part[what] <= share * whole[what], (what, part[what] / whole[what])


def test_sequence_parallelism_keeps_each_blocks_gathered_input_unless_it_regathers(measure):
    kept, regathered = (measure(3, f"{TP3} --sequence-parallel {flag}".strip()) for flag in ("", "--tp-regather"))
    assert regathered["activations"] < kept["activations"] < measure(3, TP3)["activations"]
