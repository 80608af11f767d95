"""Notes what a piece of code launches: Inductor's kernels, and ATen's operators between and inside them."""

import contextlib
from dataclasses import dataclass, field

import torch
from torch._dynamo.utils import counters
from torch._inductor.runtime.triton_heuristics import GridExpr
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

from tests.support.sm90.ptx import Kernel, compile_kernel, widest_first

_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "lift_fresh"}
_open = []  # traces, each with the autotuner of each generated launch
_regions = []  # that are running


@dataclass
class Launch:
    name: str
    backward: bool
    in_region: bool  # launched by Inductor's module, and not around it
    generated: bool = False  # by Inductor; otherwise an operator of ATen, which counts as one kernel
    numels: dict = field(default_factory=dict)  # xnumel results, each reduced from r0_numel values
    blocks: int | None = None  # of threads, under the widest tiling
    tensors: dict = field(default_factory=dict)  # how many elements, by the name of the pointer
    kernel: Kernel | None = None

    def __str__(self):
        line = f"{'backward' if self.backward else 'forward '} {self.name}"
        if self.generated:
            line += f"\n{'':12}{self.numels}, {self.blocks} blocks"
        if kernel := self.kernel:
            line += (
                f", tiled {kernel.tile}\n{'':12}loads {kernel.loads}, stores {kernel.stores},"
                f" {kernel.divisions} divisions, {kernel.registers} registers, {kernel.spilled_bytes} bytes spilled"
            )
        return line


@dataclass
class Trace:
    launches: list = field(default_factory=list)
    compilations: int = 0  # graphs that Dynamo made, each with its backward pass
    graph_breaks: int = 0
    splits: list = field(default_factory=list)  # ways, of each reduction that was split while compiling
    code: list = field(default_factory=list, repr=False)  # Inductor's module, of each graph that it lowered

    @property
    def forward(self):
        return [launch for launch in self.launches if not launch.backward]

    @property
    def backward(self):
        return [launch for launch in self.launches if launch.backward]

    @property
    def generated(self):
        return [launch for launch in self.launches if launch.generated]

    def __str__(self):
        totals = f"{len(self.forward)} launches forward and {len(self.backward)} backward"
        return "\n".join(
            [*map(str, self.launches), f"{totals}, {self.compilations} compilations, splits {self.splits}"]
        )


@contextlib.contextmanager
def traced(ptx=True):
    """Gives a `Trace`, which is complete when the block ends. Without `ptx` no launch has its `kernel`."""
    trace, autotuners = Trace(), []
    graphs, breaks = counters["stats"]["unique_graphs"], counters["graph_break"].total()
    _open.append((trace, autotuners))
    try:
        yield trace
    finally:
        _open.pop()
    trace.compilations = counters["stats"]["unique_graphs"] - graphs
    trace.graph_breaks = counters["graph_break"].total() - breaks
    if ptx:
        for launch, autotuner in zip(trace.generated, autotuners, strict=True):
            launch.kernel = compile_kernel(autotuner)


def tensor(*shape, dtype=torch.bfloat16, grad=True):
    return torch.empty(shape, dtype=dtype, requires_grad=grad)


def forward_and_backward(function, *args, **kwargs):
    """Each output gets a gradient of its own layout. No leaf keeps one, so nothing is launched to add to it."""
    outputs = [x for x in tree_leaves(function(*args, **kwargs)) if isinstance(x, torch.Tensor) and x.requires_grad]
    if outputs:
        torch.autograd.grad(outputs, _leaves_of(outputs), [torch.empty_like(x) for x in outputs], allow_unused=True)


def _leaves_of(outputs):
    seen, waiting = set(), [x.grad_fn for x in outputs]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]


def note_launch(autotuner, *args, stream, **_):
    """Stands in for `CachingAutotuner.run`."""
    names = [name for name in autotuner.triton_meta["signature"] if not name.isupper()]  # The others are the tile's.
    names += autotuner.inductor_meta.get("extra_launcher_args", ())
    arguments = dict(zip(names, args, strict=False))
    numbers = {name: value for name, value in arguments.items() if isinstance(value, int)}
    tensors = {name: value.numel() for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    numels = {name: value for name, value in numbers.items() if name.endswith("numel")}
    x, y, z = GridExpr.from_meta(autotuner.inductor_meta, widest_first(autotuner)[0]).eval_slow(numbers)
    for trace, autotuners in _open:
        trace.launches.append(Launch(autotuner.fn.__name__, _in_backward(), True, True, numels, x * y * z, tensors))
        autotuners.append(autotuner)


def noting_region(call):
    """Wraps the method that runs a compiled graph."""

    def run(graph, inputs):
        _regions.append(graph)
        try:
            return call(graph, inputs)
        finally:
            _regions.pop()

    return run


def note_split(ways):
    for trace, _ in _open:
        trace.splits.append(ways)


def note_code(code):
    for trace, _ in _open:
        trace.code.append(code)


def _in_backward():
    return torch._C._current_graph_task_id() != -1


class NotingFakeMode(FakeTensorMode):
    """Dynamo compiles under a fake mode, and under no other."""

    inside = False  # an operator, whose shapes may be worked out by other operators

    def dispatch(self, op, types, args=(), kwargs=None):
        if self.inside:
            return super().dispatch(op, types, args, kwargs)
        self.inside = True
        try:
            result = super().dispatch(op, types, args, kwargs)
        finally:
            self.inside = False
        name = op.overloadpacket.__name__
        writes = any(isinstance(x, torch.Tensor) and x.numel() for x in tree_leaves(result))
        only_shape = op.is_view or torch.Tag.inplace_view in op.tags or name in _NO_KERNEL
        if writes and not only_shape and not torch.compiler.is_compiling():
            for trace, _ in _open:
                trace.launches.append(Launch(name, _in_backward(), bool(_regions)))
        return result
