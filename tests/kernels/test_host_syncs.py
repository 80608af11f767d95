"""Counts, on the emulated GPU, where the host waits for the device and for other hosts."""

from collections import Counter

import pytest

import pretrain_draft
import pretrain_vlm
from tests.support.conversations import write_conversations
from tests.support.emulated_gpu import tally
from tests.support.emulated_gpu.tally import GLOO, LAUNCH, MEMORY_QUERY, PAGEABLE_COPY, WAIT
from tests.support.emulated_gpu.training import tally_of, train
from tests.support.layouts import INTERLEAVED, OVERLAPPED, SP, pp, tp
from tests.support.parity import BASE
from tests.support.preferences import write_pairs

from megatron.core.pipeline_parallel import schedules
from megatron.training.callbacks import Callback

SHORT = f"{BASE} --bf16 --global-batch-size 2 --train-iters 3"
JOBS = {"": "", "teacher": "--teacher-model {}", "draft": "--draft-layers 1 --draft-taps 2"}
JOBS["pairs"] = "--task preference --preference-loss mpo --lora-rank 2 --seq-length 260"
ONCE_IN_A_RUN = Counter(
    {
        "megamm/kernels/matmul.py": 1,  # tries whether torch adds a bf16 product to an fp32 gradient
        "transformers/models/smolvlm/modeling_smolvlm.py": 2,  # finds a tile's positions, in transformers 5.17
    }
)


class MicroBatches(Callback):
    """Labels the forward and backward passes."""

    def on_train_start(self, context):
        for name in ("forward_step", "backward_step"):
            setattr(schedules, name, tally.label("micro-batch")(getattr(schedules, name)))


def by_file(counts):
    return sorted(line.partition(":")[0] for line in counts.elements())


def assert_one_wait(events):
    """In the second step, up to the start of the third. Megatron's first has some more, as it sets things up."""
    assert by_file(events.count(WAIT, "step 2", by="line")) == ["megamm/training/watching/hardware.py"]
    assert not events.count(PAGEABLE_COPY, "step 2", by="line")
    assert events.count(MEMORY_QUERY, "step 2").total() <= 1


@pytest.mark.parametrize(
    ("family", "job"),
    [("smolvlm", ""), ("qwen3_vl_moe", ""), *(("qwen3_vl", job) for job in JOBS)],
)
def test_no_micro_batch_waits_for_the_device_and_a_step_waits_once(tmp_path, tiny, data, family, job):
    model = tiny(family, moe_intermediate_size=16) if "moe" in family else tiny(family)
    data = write_pairs(tmp_path / "pairs.jsonl") if job == "pairs" else data
    flags = "--hf-model", model, "--train-data-path", data, SHORT, "--overlap-grad-reduce", JOBS[job].format(model)
    main = pretrain_draft.main if job == "draft" else pretrain_vlm.main
    run = train(tmp_path, *flags, main=main, callbacks=[MicroBatches()]).succeeded()
    events = tally_of(run)
    assert "megamm/models/towers/towers.py" in by_file(events.count(LAUNCH, "step 2", "micro-batch", by="line"))
    assert_one_wait(events)
    assert events.count(MEMORY_QUERY, "step 2").total() == 1, "other users of the GPU's memory would go unseen"
    assert not Counter(by_file(events.count(WAIT, "step 1", "micro-batch", by="line"))) - ONCE_IN_A_RUN


@pytest.mark.parametrize(
    ("layout", "collectives"),
    [  # One ends the step, and one starts the next. Ranks that share rows take two more; signals or media take one.
        (f"{pp(2)} {INTERLEAVED}", 4),
        (f"{tp(2)} {SP} --exit-signal-handler --optimizer muon", 5),
        (f"{OVERLAPPED} --balance-towers", 3),
        (f"{OVERLAPPED} --grad-norm-skip-factor 10 --log-straggler", 3),  # One more decides on the update.
    ],
    ids=["pp2", "tp2", "dp2", "guarded"],
)
def test_a_parallel_step_waits_once_whatever_it_reports(tmp_path, tiny, data, layout, collectives):
    second_source = write_conversations(tmp_path / "second.jsonl", (1, 0))
    outputs = "--save", tmp_path / "saved", "--async-save --no-save-optim --tensorboard-dir", tmp_path / "board"
    flags = "--hf-model", tiny("qwen3_vl"), "--train-data-path", data, second_source, SHORT, layout, *outputs
    run = train(tmp_path, *flags, ranks=2).succeeded()
    for rank in range(2):
        assert_one_wait(events := tally_of(run, rank))
        files = by_file(events.count(GLOO, "step 2", by="line"))
        assert len([file for file in files if file != "megamm/compat/pipeline_shapes.py"]) == collectives
