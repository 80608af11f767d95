"""What the race on a GPU makes of its sides' steps."""

import json
import math
from types import SimpleNamespace

import pytest
import torch

from benchmarks.gpu import liger
from benchmarks.gpu.bench import TRUE_SIZE, Bench
from benchmarks.gpu.jobs import JobFailed
from benchmarks.gpu.packs import first_fit
from benchmarks.gpu.race import OUT_OF_MEMORY, disagreement, race
from benchmarks.gpu.report import Report
from benchmarks.gpu.runner import StageFailed
from benchmarks.gpu.steps import Step
from benchmarks.trainer_race.protocol import Task
from megamm.data.stream.packing import pack_in_order

TASK = Task("model", "data", 8, {}, True, "", True, 0)


def steps(seconds, loss=10.0, mfu=None):
    """The warm-up is slow."""
    times = [60.0] * TRUE_SIZE.warm_up + [seconds] * TRUE_SIZE.timed
    return [Step(60_000, time, loss, 2.0, 40 * 2**30, mfu) for time in times]


class ScriptedJobs:
    """`script` has the steps or the failure of each (trainer, micro-batch)."""

    def __init__(self, script):
        self._script = script

    def output(self):
        return ""

    def run(self, function, *args, on_message=None, gpu=True):
        if function.endswith(":plan"):
            return [{"total": 44 * 2**30}]
        if function.endswith(":sweep"):
            for setting in args[1]:
                result = self._script[setting[:2]]
                for news in [result] if isinstance(result, str) else result:
                    on_message((setting, news))
            return []
        result = self._script["megamm", int(args[0][args[0].index("--micro-batch-size") + 1])]
        if isinstance(result, str):
            raise JobFailed(function, result)
        for step in result:
            on_message(step)
        return []


def run_race(folder, changes=(), liger_version="0.8.7"):
    script = {
        ("megamm", 1): steps(2.0, mfu=0.47),
        ("megamm", 2): OUT_OF_MEMORY,
        ("hf", 1): steps(3.0),
        ("hf", 2): OUT_OF_MEMORY,
        ("trl", 1): steps(3.2),
        ("trl", 2): steps(2.8),
    }
    machine = {"card": "H100", "memory_bytes": 80 * 2**30, "versions": {"liger-kernel": liger_version}}
    bench = Bench(TRUE_SIZE, ScriptedJobs(script | dict(changes)), Report(folder, dry_run=False), folder, machine)
    bench.contents = {"packs": [[4000, 4000]], "media_share": 0.5}
    race(bench, TASK, (1, 2), targets=True)


def test_the_best_of_each_side_meet_and_a_setting_may_be_too_large(tmp_path):
    run_race(tmp_path)
    text = (tmp_path / "report.txt").read_text()
    assert "MFU 47.0%; targets: 45% met, 52% missed" in text
    assert "1.40 times (from 1.40 to 1.40) the best opponent (TRL SFTTrainer, micro-batch 2 " in text
    assert "targets: 1.3 met, 1.5 missed" in text
    assert "44.0 GiB, +10.0% from the true peak of 40.0" in text


@pytest.mark.parametrize(
    ("result", "reason"), [("RuntimeError: no Liger", "micro-batch 2 .* failed"), (steps(2.8, loss=10.2), "losses")]
)
def test_an_opponent_that_fails_or_trains_otherwise_voids_the_ratio(tmp_path, result, reason):
    with pytest.raises(StageFailed, match=reason):
        run_race(tmp_path, {("trl", 2): result})
    records = map(json.loads, (tmp_path / "figures.jsonl").read_text().splitlines())
    assert [record["valid"] for record in records if record["kind"] == "ratio"] == [False]
    assert "1.3 met" not in (tmp_path / "report.txt").read_text()


def test_without_liger_megamm_is_measured_and_there_is_no_ratio(tmp_path):
    with pytest.raises(StageFailed, match="make gpu-wheels"):
        run_race(tmp_path, liger_version=None)
    text = (tmp_path / "report.txt").read_text()
    assert "MFU 47.0%" in text
    assert "times" not in text


@pytest.mark.parametrize(
    ("change", "word"),
    [({"tokens": 59_999}, "tokens"), ({"grad_norm": 2.2}, "gradient norms"), ({"loss": math.nan}, "losses")],
)
def test_any_figure_that_differs_is_named(change, word):
    first, *rest = same = steps(1.0)
    assert disagreement(same, steps(2.0), bf16=True) is None
    assert word in disagreement(same, [first._replace(**change), *rest], bf16=True)


def test_megamm_packs_the_written_rows_as_the_opponents_are_given_them():
    lengths = torch.randint(1, 110, (500,), generator=torch.Generator().manual_seed(0)).tolist()
    packs = [[lengths[row] for row in pack] for pack in first_fit(lengths, 100)]
    written = [length for pack in packs for length in pack]
    assert sorted(written) == sorted(length for length in lengths if length <= 100)
    assert [[written[row] for row in pack] for pack in pack_in_order(written, 100)] == packs


def test_a_model_that_liger_has_left_alone_stops_at_its_first_call():
    class Unpatched(torch.nn.Linear):
        def forward(self, x):
            return SimpleNamespace(loss=super().forward(x).sum())

    liger.require_kernels(model := Unpatched(2, 2), "hf")
    with pytest.raises(RuntimeError, match="without LigerRMSNorm, LigerRope, LigerSiLUMul, LigerFusedLinear"):
        model(torch.ones(2))
