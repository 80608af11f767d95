"""A CPU compiles by itself where the run's counted work repays that."""

import functools

import pytest
import torch._inductor.config

import pretrain_vlm
from megamm.training.kernels import long_runs
from tests.support.launch import train
from tests.support.layouts import UNPACKED
from tests.support.parity import BASE, assert_same_steps, expect


def with_long_run_of(operations, *args, compiler=None, **kwargs):
    long_runs._LONG_RUN = operations
    if compiler:
        torch._inductor.config.cpp.cxx = (compiler,)
    pretrain_vlm.main(*args, **kwargs)


def run(tmp_path, model, data, flags, operations, ranks=1, **options):
    main = functools.partial(with_long_run_of, operations, **options)
    flags = "--hf-model", model, "--train-data-path", data, BASE, "--train-iters 2", flags
    done = train(tmp_path, *flags, main=main, ranks=ranks, record=(1, 2)).succeeded()
    assert_same_steps(done, expect(model, data, tuple(line["samples"] for line in done.steps))[0])
    return done.outputs[0]


def test_a_long_run_is_compiled(tmp_path, tiny, data):
    assert "loss: compiled" in run(tmp_path, tiny("qwen3_vl"), data, UNPACKED, 1e3)


@pytest.mark.parametrize("flags", ["", "--streaming"])
def test_short_samples_do_not_count_as_full_packs_and_measuring_them_takes_no_row(tmp_path, tiny, data, flags):
    """Eight full packs of that length would be over 1e11 operations."""
    flags = f"{flags} {UNPACKED} --seq-length 16384"
    assert "loss: eager" in run(tmp_path, tiny("qwen3_vl"), data, flags, 1e10, ranks=2)


def test_without_a_compiler_a_long_run_says_so_and_goes_on(tmp_path, tiny, data):
    output = run(tmp_path, tiny("qwen3_vl"), data, UNPACKED, 1e3, compiler=str(tmp_path / "absent"))
    assert "notice: torch.compile failed its start-up trial" in output and "loss: eager" in output
