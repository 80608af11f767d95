"""Starts ranks on the GPUs that the tests have, real or emulated."""

import functools
import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import pretrain_vlm
from megamm.commands.main import main as megamm_main
from megamm.kernels.machine import has_cudnn_attention
from megamm.training.watching import hardware
from tests.support import emulated_gpu, launch
from tests.support.emulated_gpu.races import watch
from tests.support.emulated_gpu.tally import GRAPH_BREAK, LAUNCH
from tests.support.emulated_gpu.training import on_emulator, tally_of

_GAVE_WAY = "The run uses"  # ends each notice of a kernel that gave way to another


@dataclass
class Machine:
    """`trace` has the emulator run Dynamo, which costs ten seconds a rank. A real GPU always compiles."""

    folder: Path
    emulated: bool

    def needs(self, package):
        if package and (self.emulated or not importlib.util.find_spec(package)):
            pytest.skip(f"needs {package} and a real GPU")

    def needs_cudnn_attention(self):
        has_it = torch.__version__ >= "2.16" if self.emulated else has_cudnn_attention(torch.device("cuda", 0))
        if not has_it:
            pytest.skip("needs the variable-length attention of cuDNN 9.18, under torch 2.16")

    def start(self, *flags, ranks=1, trace=False, races=False, main=pretrain_vlm.main, **options):
        """`launch.train`, whatever comes of it. With `races`, the emulator also checks the order of streams."""
        main = functools.partial(_never_eagerly, main)
        if not self.emulated and ranks > torch.cuda.device_count():
            main = functools.partial(_as_a_node_of_its_own, main)
        if self.emulated and races:
            main = functools.partial(_watched, main)
        if self.emulated:
            main = on_emulator(functools.partial(_untimed, main), trace)
        return launch.train(self.folder, *flags, ranks=ranks, main=main, **options)

    def train(self, *flags, **options):
        """The run must succeed, on the GPU, with the kernels that it chose first."""
        run = self.start(*flags, **options).succeeded()
        assert " x CPU" not in run.outputs[0] and _GAVE_WAY not in run.outputs[0], run.outputs[0]
        assert ("loss: compiled" in run.outputs[0]) != ("--fused-kernels" in launch.words(*flags)), run.outputs[0]
        if self.emulated:
            assert not tally_of(run).count(GRAPH_BREAK)
        return run

    def assert_launched(self, run, *operators):
        """In the first step, and so not only in a trial. Only the emulator keeps count."""
        if self.emulated:
            launches = tally_of(run).count(LAUNCH, "step 1")
            assert set(operators) <= set(launches), launches

    def call(self, function, *args, trace=False):
        """`function(*args)` must succeed in a process that has a GPU."""
        target = functools.partial(_call, self.emulated, trace, function, args)
        return launch.launch(target, self.folder).succeeded()

    def command(self, *flags):
        return self.call(megamm_main, launch.words(*flags))


def use_cuda(folder):
    torch.zeros(1, device="cuda").item()


def _never_eagerly(main, *args, **kwargs):
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    main(*args, **kwargs)


def _as_a_node_of_its_own(main, *args, **kwargs):
    """Lets all ranks share the first GPU. NCCL allows that only to different hosts, between which it uses sockets."""
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", NCCL_HOSTID=f"node{os.environ['RANK']}")
    os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    main(*args, **kwargs)


def _watched(main, *args, **kwargs):
    watch()
    main(*args, **kwargs)


def _untimed(main, *args, **kwargs):
    """Each rank would spend a second timing matmuls for its MFU, which means nothing on the emulator."""
    hardware.peak_flops = lambda device, dtype: 1e12
    main(*args, **kwargs)


def _call(emulated, trace, function, args, folder):
    if emulated:
        emulated_gpu.install(trace)
    _never_eagerly(function, *args)
