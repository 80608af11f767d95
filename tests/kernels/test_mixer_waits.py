"""On the emulated GPU, a layer of linear attention and experts waits for the device only under expert parallelism."""

import torch

import pretrain_vlm
from tests.support import fla_stand_in
from tests.support.emulated_gpu.tally import LAUNCH, PAGEABLE_COPY, WAIT
from tests.support.emulated_gpu.training import tally_of, train
from tests.support.layouts import ep
from tests.support.parity import BASE, expect, norm_of_all

FORWARD, BACKWARD = ("step 1", "layer 0 forward"), ("step 1", "layer 0 backward")


def trained(tmp_path, tiny, data, *flags, **options):
    """One step, whose gradients must be as exact as plain Hugging Face's in bf16."""
    model = tiny("qwen3_5_moe", dtype=torch.bfloat16, moe_intermediate_size=16)
    inputs = ("--hf-model", model, "--train-data-path", data, BASE, "--train-iters 1 --bf16 --clip-grad 0")
    run = train(tmp_path, *inputs, *flags, record=[1], **options).succeeded()
    counts = (run.steps[0]["samples"],)
    (truth,), (plain,) = (expect(model, data, counts, clip=0, dtype=x)[0] for x in (torch.float32, torch.bfloat16))
    ours, theirs = (
        norm_of_all(found[name].float() - wanted for name, wanted in truth.gradients.items())
        for found in (run.gradients(1), plain.gradients)
    )
    assert 0 < ours <= 1.5 * theirs
    return run


def with_fla(*args, **hooks):
    with fla_stand_in.installed():
        pretrain_vlm.main(*args, **hooks)


def test_on_one_rank_a_layer_never_waits_even_without_fla(tmp_path, tiny, data):
    tally = tally_of(trained(tmp_path, tiny, data, "--linear-attention-impl torch"))
    assert tally.count(LAUNCH, *FORWARD)["_grouped_mm"]
    assert not any(tally.count(kind, *labels) for kind in (WAIT, PAGEABLE_COPY) for labels in (FORWARD, BACKWARD))


def test_under_expert_parallelism_a_layer_waits_once(tmp_path, tiny, data):
    run = trained(tmp_path, tiny, data, ep(2), ranks=2, main=with_fla)
    tally, micro_batches = tally_of(run), 2
    assert "linear attention: fla; experts: grouped matmul" in run.outputs[0]
    ((line, waits),) = tally.count(WAIT, *FORWARD, by="line").items()
    assert line.startswith("megamm/parallel/experts.py") and waits == micro_batches
    assert not tally.count(WAIT, *BACKWARD) and not tally.count(PAGEABLE_COPY, *FORWARD)
