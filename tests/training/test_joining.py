"""Without --micro-batch-size, short packs share a micro-batch, and the steps stay the same."""

import random
from types import SimpleNamespace

import pytest
import torch

import pretrain_vlm
from megamm.data.stream.joining import Load, joined_runs
from megamm.flags.parser import parse_flags
from megamm.kernels import device_memory
from megamm.objectives import tasks
from megamm.training import joining
from tests.support.launch import loss_naming_media, train, words
from tests.support.layouts import FSDP, FULL, OVERLAPPED, SP, UNPACKED, cp, ep, pp, tp
from tests.support.parity import BASE, assert_same_steps, expect
from tests.support.tensors import assert_identical

from megatron.training.callbacks import Callback


class CountsPasses(Callback):
    def on_train_start(self, context):
        context.model[0].register_forward_pre_hook(lambda model, args: print("pass of", len(args[0].rows), "rows"))


def passes(output):
    return [int(line.split()[2]) for line in output.splitlines() if line.startswith("pass of")]


def objective(rewriter=None):
    return SimpleNamespace(architecture=SimpleNamespace(family=SimpleNamespace(own_forward=False)), rewriter=rewriter)


def run(tmp_path, model, data, flags="", **options):
    inputs = "--hf-model", model, "--train-data-path", data, BASE, UNPACKED, "--train-iters 2"
    return train(tmp_path, *inputs, flags, callbacks=[CountsPasses()], record=(1, 2), **options).succeeded()


@pytest.mark.parametrize(
    ("family", "ranks", "flags", "join"),
    [
        ("smolvlm", 1, "--seq-length 1024", None),
        ("qwen2_5_vl", 2, f"{FSDP} {FULL} --global-batch-size 6", 90),
        ("qwen3_vl_moe", 2, f"{ep(2)} {OVERLAPPED} --global-batch-size 6", 90),
        ("idefics3", 4, f"{tp(2)} {SP} {cp(2)}", None),
    ],
)
def test_joined_packs_give_the_numbers_of_plain_hf(tmp_path, tiny, data, family, ranks, flags, join):
    done = run(tmp_path, tiny(family), data, flags, ranks=ranks, join=join, reuse=True)
    assert_same_steps(done, expect(tiny(family), data, tuple(line["samples"] for line in done.steps))[0])
    by_rank = list(map(passes, done.outputs))
    assert len({len(sizes) for sizes in by_rank}) == 1 and max(by_rank[0]) > 1
    assert by_rank == [[4, 4]] if ranks == 1 else len(by_rank[0]) > 2
    assert "joined   packs" in done.outputs[0]


def with_little_memory(*args, **kwargs):
    joining.total_bytes = lambda device: 2**31
    pretrain_vlm.main(*args, **kwargs)


@pytest.mark.parametrize("options", [{"main": with_little_memory}, {"loss_func": loss_naming_media}])
def test_packs_stay_apart_where_memory_is_short_or_a_script_has_its_own_loss(tmp_path, tiny, data, options):
    assert passes(run(tmp_path, tiny("smolvlm"), data, join=None, **options).outputs[0]) == [1] * 8


@pytest.mark.parametrize(
    "flags",
    [
        "--micro-batch-size 1",
        "--global-batch-size 1",
        "--loss-normalization micro-batch",
        "--deterministic-mode",
        "--fixed-shapes",
        "--tower-batch 2",
        "--balance-towers",
        "--bf16 --fp8-format e4m3",
        pp(2),
    ],
)
def test_flags_that_count_micro_batches_keep_them_as_they_are(monkeypatch, flags):
    monkeypatch.setenv("WORLD_SIZE", "2" if flags == pp(2) else "1")
    base = "--hf-model m --train-data-path d", BASE
    assert joining.joins_packs(parse_flags(words(*base)), objective(), has_own_loss=False)
    assert not joining.joins_packs(parse_flags(words(*base, flags)), objective(), has_own_loss=False)


def test_rows_that_are_rewritten_and_a_task_of_the_users_keep_their_packs_apart(monkeypatch):
    monkeypatch.setitem(tasks.tasks(), "own", tasks.Task(build=lambda objective, setup: objective))
    config = parse_flags(words("--hf-model m --train-data-path d", BASE))
    assert not joining.joins_packs(config, objective(rewriter=object), has_own_loss=False)
    assert not joining.joins_packs(config.with_values(task="own"), objective(), has_own_loss=False)


def test_a_joined_run_resumes_bit_for_bit(tmp_path, tiny, data):
    def export_after(name, *parts):
        flags = (
            "--train-iters 3 --save",
            tmp_path / name,
            "--load",
            tmp_path / name,
            "--export-hf",
            tmp_path / f"{name}-hf",
        )
        inputs = "--hf-model", tiny("smolvlm"), "--train-data-path", data, BASE, UNPACKED
        for part in parts:
            train(tmp_path, *inputs, *flags, part, join=None).succeeded()
        return tmp_path / f"{name}-hf"

    assert_identical(export_after("resumed", "--exit-interval 2", ""), export_after("whole", ""))


def test_a_containers_limit_bounds_the_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(device_memory, "_CONTAINER_LIMITS", [tmp_path / "absent", limit := tmp_path / "limit"])
    limit.write_text("max\n")
    assert device_memory.total_bytes(torch.device("cpu")) > 2**30
    limit.write_text("4096\n")
    assert device_memory.total_bytes(torch.device("cpu")) == 4096


def test_runs_cover_the_packs_and_stop_only_where_some_replica_would_exceed_a_limit():
    chance, most = random.Random(0), Load(100, 50)
    for _ in range(200):
        packs, replicas = chance.randint(1, 12), chance.randint(1, 3)
        loads = [[Load(chance.randint(0, 110), chance.randint(0, 30)) for _ in range(packs)] for _ in range(replicas)]

        def fits(start, stop, loads=loads):
            return all(
                sum(x.tokens for x in own[start:stop]) <= 100 and sum(x.cost for x in own[start:stop]) <= 50
                for own in loads
            )

        runs = joined_runs(loads, most)
        assert [place for one in runs for place in range(packs)[one]] == list(range(packs))
        assert all(one.stop - one.start == 1 or fits(one.start, one.stop) for one in runs)
        assert not any(fits(one.start, one.stop + 1) for one in runs[:-1])
