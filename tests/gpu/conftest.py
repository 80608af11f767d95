"""With --gpu these tests run on a real GPU, and without it on an emulated one."""

import multiprocessing

import pytest
import torch

from tests.gpu.machine import Machine, use_cuda
from tests.support import launch


@pytest.fixture(scope="session")
def real_gpu_context(tmp_path_factory):
    """Ranks fork from the server that has done the imports, unless one of those has started CUDA."""
    if not torch.cuda.is_available():
        pytest.fail("--gpu was given, and torch finds no GPU")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # or merely asking for a GPU would start CUDA
        patch.setenv("NVIDIA_TF32_OVERRIDE", "0")
        patch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")  # A pool would import torch again for a few small kernels.
        forks = launch.launch(use_cuda, tmp_path_factory.mktemp("fork")).codes == [0]
        yield launch.CONTEXT if forks else multiprocessing.get_context("spawn")


@pytest.fixture
def gpu(request, monkeypatch, tmp_path):
    emulated = not request.config.getoption("--gpu")
    if not emulated:
        monkeypatch.setattr(launch, "CONTEXT", request.getfixturevalue("real_gpu_context"))
    return Machine(tmp_path, emulated)


@pytest.fixture
def emulator(request, tmp_path):
    """For what only the emulator can show."""
    if request.config.getoption("--gpu"):
        pytest.skip("tests the emulator, which runs without --gpu")
    return Machine(tmp_path, emulated=True)
