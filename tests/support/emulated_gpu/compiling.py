"""`torch.compile`, without Inductor.

With `trace`, the real Dynamo and AOTAutograd make the graphs, so graph breaks, guards and recompilations are real. That
takes about a second a graph, and they see CPU tensors. A graph's operators then run one by one on the emulator. They
count as the kernels that `count_kernels(dynamo's graph, its example inputs)` gives for its forward and backward pass:
by default, one each. Without `trace` the function runs as it is written, and each of its operators counts.
"""

import functools
from unittest import mock

import torch
from functorch.compile import make_boxed_func
from torch._dynamo import trace_rules
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.utils import counters
from torch.nn.attention import flex_attention

from tests.support.emulated_gpu.patching import thread, unpatched
from tests.support.emulated_gpu.tally import COMPILATION, GRAPH_BREAK, REGION, launches_of_region, record

_real_compile = torch.compile


def install(trace, count_kernels):
    """Call it before torch is patched."""
    trace_rules.get_torch_obj_rule_map()  # Dynamo knows torch's functions by identity, and looks them up once.
    flex_attention._validate_device = _any_device  # It has no backward pass on a CPU, but only under Inductor.

    def emulated_compile(function=None, **options):
        if function is None:
            return functools.partial(emulated_compile, **options)
        if thread.unpatched:  # as a part of tracing
            return _real_compile(function, **options)
        name = getattr(function, "__name__", type(function).__name__)
        # torch names a backend for an operator that exists only in a graph, such as FlexAttention.
        only_as_graph = "backend" in options and function.__module__.startswith("torch.")
        if trace or count_kernels or only_as_graph:
            function = _traced(function, name, count_kernels or _one_kernel_each, options)

        @functools.wraps(function, updated=())
        def run(*args, **kwargs):
            if not torch.compiler.is_dynamo_compiling():
                record(REGION, name)
            return function(*args, **kwargs)

        return run

    torch.compile = emulated_compile


def _any_device(query, key, value):
    pass


def _one_kernel_each(graph, example_inputs):
    return 1, 1


def _traced(function, name, count_kernels, options):
    def backend(graph, example_inputs, **settings):
        record(COMPILATION, name)
        forward, backward = count_kernels(graph, example_inputs)
        compilers = {"fw_compiler": _counting(name, forward), "bw_compiler": _counting(f"{name} backward", backward)}
        lower = aot_autograd(**compilers, keep_inference_input_mutations=True)
        if not callable(own := options.get("backend")) or own.__module__.startswith("torch."):
            return lower(graph, example_inputs)
        # The caller's own backend may add guards before it calls Inductor.
        with mock.patch.object(torch._inductor, "compile", lambda graph, inputs, options=None: lower(graph, inputs)):
            return own(graph, example_inputs, **settings)

    with unpatched():
        compiled = _real_compile(function, **options | {"backend": backend})

    def run(*args, **kwargs):
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        breaks = counters["graph_break"].total()
        with unpatched():
            result = compiled(*args, **kwargs)
        if more := counters["graph_break"].total() - breaks:
            record(GRAPH_BREAK, name, more)
        return result

    return run


def _counting(name, kernels):
    def compiler(graph, example_inputs):
        def run(*inputs):
            with unpatched(), launches_of_region(f"compiled {name}", kernels):
                return graph.forward(*inputs)

        return make_boxed_func(run)

    return compiler
