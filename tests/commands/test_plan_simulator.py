"""The simulated step: Megatron's order of passes, and what each way of laying a run out does to its time."""

import functools
import json

import numpy as np
import pytest
import torch.distributed as dist

from benchmarks.shapes import true_config
from megamm.commands.plan.flags import parse
from megamm.commands.plan.ranking import Planner
from megamm.commands.plan.simulator.schedule import BACKWARD, FORWARD, Schedule, passes_of
from megamm.commands.plan.workload import open_workload
from tests.support.launch import launch, train, words
from tests.support.layouts import ALL_STAGES, FIRST_STAGE, FSDP, FULL, INTERLEAVED, KEPT, SHARDED, SP, cp, ep, pp, tp

from megatron.core.utils import unwrap_model
from megatron.training.callbacks import Callback

LAYERS, HIDDEN, INNER, VOCABULARY = 8, 2048, 6144, 151936  # Qwen3-VL-2B's widths
PIPELINE, OFFLOADED = f"--gpus 4 {pp(4)} --global-batch-size 16", "--gpus 1 --cpu-offloading-num-layers 8"
REPLICAS = "--gpus 8 --samples-per-pack 1"
LONG = "--seq-length 131072 --no-packing --media-share 0 --global-batch-size 1"
CASES = {
    "text": "--gpus 1 --media-share 0 --samples-per-pack 1",
    "first stage": f"{PIPELINE} {FIRST_STAGE}",
    "all stages": f"{PIPELINE} {ALL_STAGES}",
    "all stages, kept": f"{PIPELINE} --tower-memory 99999",
    "even": f"{REPLICAS} --media-spread 0",
    "uneven": REPLICAS,
    "TP": f"--gpus 2 {tp(2)} {SP}",
    "TP overlapped": f"--gpus 2 {tp(2)} {SP} --tp-comm-overlap",
    "EP": f"--gpus 2 {ep(2)}",
    "EP overlapped": f"--gpus 2 {ep(2)} --overlap-moe-expert-parallel-comm",
    "FSDP": f"--gpus 16 {FSDP} --global-batch-size 64",
    "FSDP kept": f"--gpus 16 {FSDP} {KEPT} --global-batch-size 64",
    "gathered": f"--gpus 16 {LONG} {cp(16)}",
    "ring": f"--gpus 16 {LONG} {cp(16, 'p2p')}",
    "plain": "--gpus 1",
    "offloaded": OFFLOADED,
    "too small to offload": f"{OFFLOADED} --min-offloaded-tensor-size 1000000000",
}
FIXED = f"{tp(1)} {SHARDED} {FULL}"
SEARCHES = {
    "all": f"--gpus 8 {FIXED} --global-batch-size 32 --top 999",
    "best": f"--gpus 8 {FIXED} --global-batch-size 32 --top 3",
    "a head a rank": f"--gpus 16 {LONG} {FIXED} --context-parallel-size 16",
    # Across nodes a gather is slow, and trading heads would pad these 16 to 24.
    "odd heads": f"--gpus 12 {LONG} {FIXED} --context-parallel-size 12",
    "dropout": f"--gpus 12 {LONG} {FIXED} --context-parallel-size 12",
    "first stage": f"{PIPELINE} {FIXED} {FIRST_STAGE} --top 1",
}


def played(seconds, sending=0.0, chunks_a_rank=1, overlaps=False):
    """When each pass ends. `seconds` is [directions, chunks, micro-batches]."""
    seconds = np.array(seconds, dtype=float)[..., None]
    _, chunks, micro_batches, _ = seconds.shape
    schedule = Schedule(chunks // chunks_a_rank, chunks_a_rank, micro_batches, overlaps, overlaps)
    return (schedule.play(seconds, np.array(sending)).starts + seconds)[..., 0]


@pytest.mark.parametrize(("stages", "chunks", "count"), [(1, 1, 3), (4, 1, 2), (4, 1, 9), (2, 2, 4), (4, 3, 8)])
def test_even_passes_leave_the_published_bubble(stages, chunks, count):
    seconds = np.ones((2, stages * chunks, count)) * [[[1]], [[2]]]
    assert played(seconds, chunks_a_rank=chunks, overlaps=True).max() == 3 * (count * chunks + stages - 1)


def test_a_slow_pass_holds_up_the_other_stage():
    # Stage 0 runs F0 F1 B0 F2 B1 B2, and stage 1 F0 B0 F1 B1 F2 B2. It is stage 0's F1 that takes 9.
    ends = played([[[1, 9, 1], [1, 1, 1]], [[2, 2, 2], [2, 2, 2]]])
    assert ends.tolist() == [[[1, 10, 13], [2, 11, 14]], [[12, 15, 18], [4, 13, 16]]]


def test_a_transfer_between_stages_costs_less_where_it_is_overlapped():
    seconds = np.ones((2, 8, 16))
    free, overlapped, blocking = (played(seconds, x, 2, y).max() for x, y in ((0, True), (0.2, True), (0.2, False)))
    assert free < overlapped < free + 0.2 * 16 < blocking


class NotePasses(Callback):
    def __init__(self, folder):
        self._folder, self._passes = folder, []

    def on_train_start(self, context):
        def note(own, stage, inputs, output):
            self._passes.append([FORWARD, own])
            scored = output.losses if stage.post_process else output
            scored.register_hook(lambda _: self._passes.append([BACKWARD, own]))

        for own, stage in enumerate(unwrap_model(context.model)):
            stage.register_forward_hook(functools.partial(note, own))

    def on_train_step_end(self, context):
        (self._folder / f"passes{dist.get_rank()}.json").write_text(json.dumps(self._passes))


@pytest.mark.parametrize(("flags", "chunks"), [("", 1), (INTERLEAVED, 2)])
def test_passes_come_in_the_order_of_a_real_run(tmp_path, tiny, data, flags, chunks):
    run = "--hf-model", tiny("qwen3_vl"), "--train-data-path", data, "--seq-length 256 --train-iters 1 --lr 1e-3"
    layout = pp(2), flags, "--global-batch-size 6 --no-packing --num-workers 0"
    train(tmp_path, *run, *layout, ranks=2, callbacks=[NotePasses(tmp_path)], reuse=True).succeeded()
    for rank in range(2):
        simulated = [[one.direction, one.chunk // 2] for one in passes_of(rank, 2, chunks, 6)[0]]
        assert json.loads((tmp_path / f"passes{rank}.json").read_text()) == simulated


def estimate_all(models, folder):
    def planner(name, flags):
        model = models / ("experts" if name.startswith("EP") else "dropout" if name == "dropout" else "dense")
        common = "--hf-model", model, "--bf16 --seq-length 8192 --gpu-memory 999"
        return Planner(open_workload(parse(words(*common, flags))))

    found = {}
    for name, flags in CASES.items():
        estimate = (own := planner(name, flags)).estimate(own.as_given())
        least = own.simulator.least_seconds(estimate.layout)
        found[name] = estimate.timing._asdict() | estimate.fullest._asdict() | {"least": least}
    for name, flags in SEARCHES.items():
        found[f"search {name}"] = [" ".join(one.layout.flags) for one in planner(name, flags).plan().fitting]
    (folder / "found.json").write_text(json.dumps(found))


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("simulated")
    for name, size in (("dense", "2B"), ("experts", "30B-A3B"), ("dropout", "2B")):
        config = true_config(f"Qwen/Qwen3-VL-{size}-Instruct")
        config.text_config.update({"num_hidden_layers": LAYERS, "attention_dropout": 0.1 if name == "dropout" else 0})
        config.vision_config.update({"depth": 6, "deepstack_visual_indexes": [1, 2, 3]})
        config.save_pretrained(folder / name)
    outcome = launch(functools.partial(estimate_all, folder), folder).succeeded()
    return json.loads((outcome.folder / "found.json").read_text())


def test_one_gpu_takes_the_textbook_flops_at_its_rate(found):
    in_layer = HIDDEN * (3 * HIDDEN + 3 * INNER)  # Keys and values have half as many heads as queries.
    flops = 6 * 8192 * (LAYERS * in_layer + HIDDEN * VOCABULARY) + 6 * LAYERS * HIDDEN * 8192**2
    assert found["text"]["flops_a_second"] * found["text"]["seconds"] == pytest.approx(flops, rel=0.001)
    updated = found["text"]["gradients"] / 4
    assert found["text"]["seconds"] == pytest.approx(flops / 450e12 + updated / 80e9, rel=0.001)
    assert found["text"]["idle"] == pytest.approx(0, abs=1e-9)


def test_no_step_is_faster_than_the_time_that_the_search_prunes_by(found):
    assert [name for name in CASES if found[name]["least"] > found[name]["seconds"] * (1 + 1e-9)] == []


def test_towers_on_all_stages_leave_less_idle_and_run_again_what_does_not_fit(found):
    assert found["all stages"]["idle"] < found["first stage"]["idle"]
    assert found["all stages, kept"]["seconds"] < found["all stages"]["seconds"]
    assert found["all stages, kept"]["towers"] > found["all stages"]["towers"]


def test_replicas_wait_for_the_one_with_the_most_media(found):
    assert found["even"]["idle"] < 1e-9 and found["uneven"]["idle"] > 0.1
    assert found["uneven"]["flops_a_second"] < found["even"]["flops_a_second"]


@pytest.mark.parametrize(("plain", "hiding"), [("TP", "TP overlapped"), ("EP", "EP overlapped")])
def test_an_overlap_flag_saves_time_but_no_traffic(found, plain, hiding):
    assert found[hiding]["traffic"] == found[plain]["traffic"]
    saved = found[plain]["seconds"] - found[hiding]["seconds"]
    assert 0 < saved < sum(found[plain]["traffic"][:3]) / 300e9


def test_weights_that_stay_gathered_trade_memory_for_time(found):
    assert found["FSDP kept"]["seconds"] < found["FSDP"]["seconds"]
    assert found["FSDP kept"]["total"] > found["FSDP"]["total"]


def test_a_ring_holds_less_of_a_long_sample_than_a_gather(found):
    # Each layer keeps the keys and values of the 15 other ranks: 8 heads of 128, in bf16.
    saved = found["gathered"]["decoder"] - found["ring"]["decoder"]
    assert saved >= LAYERS * 15 * 8192 * 2 * 8 * 128 * 2


def test_offload_moves_activations_to_the_host_and_takes_time_unless_they_are_too_small(found):
    plain, offloaded = found["plain"], found["offloaded"]
    assert offloaded["decoder"] < 0.5 * plain["decoder"] and offloaded["towers"] < 0.6 * plain["towers"]
    assert offloaded["offloaded"] > plain["total"] - offloaded["total"] > 0 == plain["offloaded"]
    assert offloaded["seconds"] > plain["seconds"]
    assert found["too small to offload"]["decoder"] == plain["decoder"]


def test_the_search_finds_the_layouts_that_simulating_all_finds(found):
    assert len(found["search all"]) > 12 and found["search best"] == found["search all"][:3]


def test_it_chooses_the_placement_and_the_type_of_context_parallelism_among_those_that_run(found):
    for flags in found["search all"]:
        assert ("--tower-placement" in flags) == ("--pipeline-model" in flags)
        assert ("--cp-comm-type" in flags) == ("--context-parallel" in flags)
    assert any(ALL_STAGES in flags for flags in found["search all"])
    assert FIRST_STAGE in found["search first stage"][0]
    assert cp(16, "a2a") in found["search a head a rank"][0] and cp(12, "p2p") in found["search odd heads"][0]
    assert "p2p" not in found["search dropout"][0], "A ring has no attention dropout."
