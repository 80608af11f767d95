"""What Inductor and Triton make of megamm's compiled regions for an H100, at true sizes. No kernel runs."""

import ast
import collections
import functools
import itertools
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import megamm
from megamm.kernels import fusion
from megamm.kernels.fusion import fused
from tests.support import sm90
from tests.support.oldest import missed_by_torch_2_11
from tests.support.sm90 import cases

pytest.importorskip("triton")

PACK = 8192
# On both sides of 4,096 rows, where torch would change a norm's backward kernel, and with every kind of remainder.
OTHER_COUNTS = (8150, 4096, 4095, 1000, 17, 2)
MULTIPROCESSORS, SHARED_BYTES = 132, 227 * 1024
LARGE = 2**22  # elements. Smaller tensors are weights, or hold a few numbers a token.

CASES = [
    cases.qwen3_vl_layer,
    cases.gemma3_layer,
    cases.stock_layer,
    cases.qwen3_vl_tower_block,
    cases.qwen2_5_vl_tower_block,
    cases.linear_attention_net,
    cases.experts,
    cases.fp8_linear,
    cases.cross_entropy,
    cases.log_sum,
    cases.trial,
]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)

# Where `fused` is called on a function, and does not decorate one: for each call, how that function's name ends.
INDIRECT_USES = {
    "megamm.models.layers.stock_fusion.fuse_norms_and_rope": ["RMSNorm.forward"],
    "megamm.models.layers.stock_fusion._fused_rope": ["apply_rotary_pos_emb_vision", "with_tokens_first"],
    "megamm.kernels.trial.compilation.try_compilation": ["_doubled"],
}


def examine(case):
    run = case()
    with mock.patch.object(fusion, "_compiled", wraps=fusion._compiled) as compiled, sm90.traced() as trace:
        run(PACK)
    functions = [call.args[0] for call in compiled.call_args_list]
    names = {f"{one.__module__}.{getattr(one, '__qualname__', type(one).__name__)}" for one in functions}
    recompilations = {tokens: traced(run, tokens).compilations for tokens in OTHER_COUNTS}
    return SimpleNamespace(trace=trace, functions=names, recompilations=recompilations)


def traced(run, tokens):
    with sm90.traced(ptx=False) as trace:
        run(tokens)
    return trace


@functools.cache
def examined(case):
    return sm90.run(examine, case)


def large_tensors(launch):
    return [pointer for pointer, elements in launch.tensors.items() if elements >= LARGE]


def large_launches(case):
    """Those that walk over a large tensor, and do not just pick a value from each of its rows."""
    launches = [x for x in examined(case).trace.generated if large_tensors(x) and x.numels != {"xnumel": PACK}]
    assert launches
    return launches


@each_case
def test_no_region_is_broken_into_several_graphs(case):
    assert not examined(case).trace.graph_breaks


@each_case
def test_large_tensors_are_loaded_and_stored_as_vectors(case):
    for launch in large_launches(case):
        with missed_by_torch_2_11("writes narrower accesses", case in (cases.linear_attention_net, cases.fp8_linear)):
            assert all(launch.kernel.narrowest[pointer] >= 8 for pointer in large_tensors(launch)), launch


@each_case
def test_no_kernel_divides_in_64_bits_or_spills_registers(case):
    for launch in examined(case).trace.generated:
        assert not (launch.kernel.divisions or launch.kernel.spilled_bytes), launch


@each_case
def test_large_kernels_fill_the_gpu(case):
    for launch in large_launches(case):
        assert launch.blocks >= MULTIPROCESSORS, launch


@each_case
def test_another_number_of_tokens_compiles_nothing(case):
    assert examined(case).recompilations == dict.fromkeys(OTHER_COUNTS, 0)


def test_flex_attention_runs_on_the_tensor_cores_and_fits_the_shared_memory():
    found = examined(cases.flex_attention)
    templates = [launch for launch in found.trace.generated if launch.name.startswith("triton_tem")]
    assert [launch.backward for launch in templates] == [False, True] and not found.trace.graph_breaks
    for launch in templates:
        assert "wgmma" in launch.kernel.ptx and launch.kernel.shared_bytes <= SHARED_BYTES, launch
        assert launch.kernel.vector_loads and launch.blocks >= MULTIPROCESSORS, launch
    # torch has a kernel of its own for less than one block of queries.
    assert [tokens for tokens, count in found.recompilations.items() if count] == [17]


def uses_of_fused():
    """Each as the function that it decorates or stands in, and whether it decorates that."""
    root = Path(megamm.__file__).parent
    for path in root.rglob("*.py"):
        module, tree = ".".join(path.relative_to(root.parent).with_suffix("").parts), ast.parse(path.read_text())
        functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
        for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
            name = ast.unparse(call.func)
            if name.rpartition(".")[2] == "fused" or (name == "torch.compile" and module != fusion.__name__):
                around = [function for function in functions if call in ast.walk(function)]
                decorates = bool(around) and call in around[-1].decorator_list
                yield f"{module}.{around[-1].name}" if around else module, decorates


def test_each_use_of_fused_has_a_case():
    compiled = set().union(*(examined(case).functions for case in (*CASES, cases.flex_attention)))
    uses = list(uses_of_fused())
    assert not {name for name, decorates in uses if decorates} - compiled
    indirect = collections.Counter(name for name, decorates in uses if not decorates)
    assert indirect == {name: len(endings) for name, endings in INDIRECT_USES.items()}
    for ending in itertools.chain(*INDIRECT_USES.values()):
        assert any(name.endswith(ending) for name in compiled), ending


def largest(x):
    return x.abs().amax()


def after_a_small_input(compile_, restarts):
    """How many ways `largest` is split for a pack, after a first call as small as a start-up trial's."""
    function = compile_(largest)
    function(sm90.tensor(16, 1024, grad=False))
    if restarts:
        torch._dynamo.reset()  # as a later run, which finds the caches on disk
    return traced(lambda tokens: function(sm90.tensor(tokens, 1024, grad=False)), 6 * PACK).generated[0].blocks


def by_megamm(function):
    return fused(0)(function)


def by_torch(function):
    def run(x):
        torch._dynamo.maybe_mark_dynamic(x, 0)
        return torch.compile(function, dynamic=False)(x)

    return run


@pytest.mark.parametrize("restarts", [False, True], ids=["in one run", "through the caches on disk"])
def test_a_small_first_input_does_not_fix_a_reductions_split(restarts):
    assert sm90.run(after_a_small_input, by_torch, restarts) == 2
    assert sm90.run(after_a_small_input, by_megamm, restarts) == 512


def after_a_small_micro_batch(case):
    run = case()
    return [traced(run, tokens) for tokens in (100, PACK, 1000, 100)]


def test_a_small_first_micro_batch_costs_one_compilation_and_fixes_no_tiling():
    def shapes(trace):
        return [(launch.name, launch.numels, launch.blocks) for launch in trace.launches]

    small, full, *later = sm90.run(after_a_small_micro_batch, cases.qwen3_vl_layer)
    as_first = examined(cases.qwen3_vl_layer).trace
    assert shapes(full) == shapes(as_first) and full.splits == as_first.splits != small.splits
    assert full.compilations == small.compilations and not any(trace.compilations for trace in later)
    assert shapes(later[-1]) == shapes(small)  # which a recomputation relies on


def compilations_in_another_thread(widths):
    function = fused(0)(largest)
    function(sm90.tensor(2, 2, grad=False))
    inputs = [sm90.tensor(2, width, grad=False) for width in widths]
    thread = threading.Thread(target=lambda: [function(x) for x in inputs])
    with mock.patch.object(torch._inductor, "compile", lambda graph, *_: graph), sm90.traced(ptx=False) as trace:
        thread.start()
        thread.join()
    return trace.compilations


def test_the_thread_of_a_backward_pass_may_compile_more_than_eight_variants():
    assert sm90.run(compilations_in_another_thread, range(3, 13)) == 10
