"""Makes torch's compiler believe in an H100. The patches cannot be undone."""

import contextlib
import functools
import sys
from types import SimpleNamespace

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, ir
from torch._inductor.graph import GraphLowering
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch.nn.attention import flex_attention
from torch.utils import _triton
from torch.utils._pytree import tree_leaves

from tests.support.sm90 import tracing

_GPU = torch.device("cuda", 0)
_FLEX_OPTIONS = 6  # among the arguments of its operator
_PROPERTIES = SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    gcnArchName="",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
)


@functools.cache
def install():
    _describe_the_gpu()
    _lower_for_the_gpu()
    _note_instead_of_launching()


def _returning(value):
    return lambda *args, **kwargs: value


def _describe_the_gpu():
    import triton
    from triton.backends.compiler import GPUTarget

    torch.cuda.get_device_properties = _returning(_PROPERTIES)
    torch.cuda.get_device_capability = _returning((9, 0))
    torch.cuda.current_device = _returning(0)
    torch.cuda.is_bf16_supported = _returning(True)
    CudaInterface.get_device_properties = staticmethod(_returning(_PROPERTIES))
    CudaInterface.Worker.get_device_properties = staticmethod(_returning(_PROPERTIES))
    CudaInterface.is_bf16_supported = staticmethod(_returning(True))
    driver = SimpleNamespace(get_current_target=_returning(GPUTarget("cuda", 90, 32)), get_current_device=_returning(0))
    triton.runtime.driver.set_active(driver)
    triton_helpers.set_driver_to_gpu = _returning(None)
    has_triton = _triton.has_triton
    for name, module in list(sys.modules.items()):  # Many import the function by name.
        if name.startswith(("torch._", "torch.utils.")) and vars(module).get("has_triton") is has_triton:
            module.has_triton = _returning(True)
    flex_attention._validate_device = _returning(None)  # It refuses a backward pass on a CPU.


def _lower_for_the_gpu():
    """Autograd needs a driver even for fake CUDA tensors. So a graph is traced on the CPU, and moved to be lowered."""
    lower, num_splits = compile_fx._compile_fx_inner, ir.Reduction.num_splits

    def lower_on_gpu(graph, inputs, **options):
        with _on_gpu(graph, inputs):
            return lower(graph, inputs, **options)

    def noted_num_splits(*args, **kwargs):
        hint, ways = num_splits(*args, **kwargs)
        if ways > 1:
            tracing.note_split(int(ways))
        return hint, ways

    compile_fx._compile_fx_inner = lower_on_gpu
    ir.Reduction.num_splits = staticmethod(noted_num_splits)
    GraphLowering.save_output_code = staticmethod(tracing.note_code)
    torch._inductor.config.compile_threads = 1


@contextlib.contextmanager
def _on_gpu(graph, inputs):
    values = [inputs]
    for module in graph.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.nodes:
                values.append(node.meta.get("val"))
                if "device" in node.kwargs:
                    node.update_kwarg("device", _GPU)
                if (
                    node.target is torch.ops.higher_order.flex_attention
                ):  # On a CPU it keeps nothing for a backward pass.
                    node.update_arg(_FLEX_OPTIONS, {**node.args[_FLEX_OPTIONS], "OUTPUT_LOGSUMEXP": True})
            module.recompile()
    tensors = [x for x in tree_leaves(values) if isinstance(x, torch.Tensor) and not _is_python_float(x)]
    for x in tensors:
        x.fake_device = _GPU
    try:
        yield
    finally:
        for x in tensors:
            x.fake_device = torch.device("cpu")


def _is_python_float(x):
    """Dynamo passes a float that may change as a tensor, which stays on the host."""
    return x.dim() == 0 and x.dtype == torch.float64


def _note_instead_of_launching():
    """Inductor's wrapper runs as it is, on fake tensors, so the operators that it calls are seen too."""
    triton_heuristics.CachingAutotuner.precompile = _returning(None)
    triton_heuristics.CachingAutotuner.run = tracing.note_launch
    triton_heuristics.StaticTritonCompileResult.can_statically_launch = staticmethod(_returning(None))
    CompiledFxGraph.__call__ = tracing.noting_region(CompiledFxGraph.__call__)
    guards = torch._C._dynamo.guards
    guards._empty_strided_cuda = lambda size, stride, dtype: torch.empty_strided(size, stride, dtype=dtype)
    guards._reinterpret_tensor = _reinterpreted
    guards.copy_if_misaligned = lambda x: x
    guards.assert_alignment = _returning(None)
    torch._C._cuda_getCurrentRawStream = _returning(0)
    torch.cuda._DeviceGuard = contextlib.nullcontext
    torch.cuda.set_device = _returning(None)


def _reinterpreted(x, size, stride, offset=0):
    with torch._C._AutoDispatchBelowADInplaceOrView():  # Autograd does not know the real one's result as a view either.
        return x.as_strided(size, stride, x.storage_offset() + offset)
