"""Sequence parallelism's gathers and scatters, each in one pass with the matmul beside it.

The rows are TP shards. While one shard travels, another is multiplied. A weight's gradient stays one matmul.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from megamm.kernels.choice import Fp8
from megamm.kernels.fp8 import fp8_product
from megamm.kernels.linear import Keep, gradient_times, one_matrix, weight_gradients
from megamm.kernels.matmul import write_product

from megatron.core.tensor_parallel import mappings


class Matmuls(NamedTuple):
    """Where and how they run. `in_place` and `fp8` are those of `linear`."""

    group: dist.ProcessGroup
    in_place: bool
    fp8: Fp8 | None


class Operands(NamedTuple):
    """Of one matmul. Either all of the weights train or none does."""

    weights: Sequence[torch.Tensor]
    bias: torch.Tensor | None


def gather_and_project(rows: torch.Tensor, projections: Sequence[Operands], how: Matmuls) -> Sequence[torch.Tensor]:
    """Returns all ranks' rows [S, H], from [S / TP, H], and then each of their projections [S, N]."""
    counts = [len(one.weights) for one in projections]
    weights = [weight for one in projections for weight in one.weights]
    return _GatherAndProject.apply(rows, how, counts, *(one.bias for one in projections), *weights)


def project_and_scatter(
    rows: torch.Tensor, operands: Operands, addend: torch.Tensor | None, how: Matmuls, regather: "Regather | None"
) -> torch.Tensor:
    """Returns this rank's rows [S / TP, H] of the sum of all ranks' projections of [S, N], and their `addend`s."""
    (weight,) = operands.weights
    kept = Keep.apply(rows, weight)
    return _ProjectAndScatter.apply(
        kept, weight, operands.bias, addend, kept.grad_fn, rows.requires_grad, how, regather
    )


class Regather:
    """Frees a block's gathered input. Its last projection gathers it again, behind its own weight's gradient."""

    def __init__(self, whole: torch.Tensor, group: dist.ProcessGroup) -> None:
        self._whole, self._group = whole.data, group
        self.rows: torch.Tensor | None = None  # this rank's, once the backward pass has begun

    def free(self, output: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        self._whole.untyped_storage().resize_(0)
        return _KeepRows.apply(output, rows.detach(), self)

    def start(self) -> Any:
        assert self.rows is not None
        self._whole.untyped_storage().resize_(self._whole.numel() * self._whole.element_size())
        return mappings.dist_all_gather_func(self._whole, self.rows.contiguous(), group=self._group, async_op=True)


class _KeepRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, rows: torch.Tensor, regather: Regather) -> torch.Tensor:
        ctx.save_for_backward(rows)
        ctx.regather = regather
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        (ctx.regather.rows,) = ctx.saved_tensors
        del ctx.regather
        return grad, None, None


class _GatherAndProject(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, how: Matmuls, counts: list[int], *operands: Any) -> tuple[Any, ...]:
        biases, weights = operands[: len(counts)], operands[len(counts) :]
        matrices = [one_matrix(joined) for joined in _by_projection(weights, counts)]
        outputs = [rows.new_empty(how.group.size() * len(rows), len(matrix)) for matrix in matrices]

        def project(span: slice, shard: torch.Tensor) -> None:
            for output, matrix, bias in zip(outputs, matrices, biases, strict=True):
                _write(output[span], shard, matrix, bias, how.fp8)

        whole = _gather_during(project, rows.contiguous(), how.group)
        ctx.set_materialize_grads(False)
        if not ctx.needs_input_grad[0]:
            ctx.mark_non_differentiable(whole)
        ctx.save_for_backward(whole if any(weight.requires_grad for weight in weights) else None, *weights)
        ctx.how, ctx.shard, ctx.owners = how, len(rows), _by_projection(weights, counts)
        return whole, *outputs

    @staticmethod
    def backward(ctx: Any, of_whole: torch.Tensor | None, *grads: torch.Tensor | None) -> tuple[Any, ...]:
        (whole, *weights), how, of_rows = ctx.saved_tensors, ctx.how, None
        if ctx.needs_input_grad[0]:
            joined = _by_projection(weights, [len(owners) for owners in ctx.owners])
            used = [(grad, one_matrix(one)) for grad, one in zip(grads, joined, strict=True) if grad is not None]

            def part(span: slice) -> torch.Tensor:
                terms = [gradient_times(grad[span], matrix.T, how.fp8) for grad, matrix in used]
                if of_whole is not None:  # from whatever else reads the input, such as adapters
                    terms.append(of_whole[span])
                return functools.reduce(torch.add, terms)

            of_rows = _scatter_during(part, ctx.shard, how.group)
        of_biases: list[torch.Tensor | None] = []
        of_weights: list[torch.Tensor | None] = []
        for grad, owners, bias_trains in zip(grads, ctx.owners, ctx.needs_input_grad[3:], strict=False):
            of_biases.append(grad.sum(0) if grad is not None and bias_trains else None)
            if grad is None or not owners[0].requires_grad:
                of_weights += [None] * len(owners)
            else:
                widths = [len(owner) for owner in owners]
                of_weights += weight_gradients(grad, whole, widths, owners if how.in_place else None, how.fp8)
        return of_rows, None, None, *of_biases, *of_weights


class _ProjectAndScatter(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        addend: torch.Tensor | None,
        keeper: Any,
        passes_back: bool,
        how: Matmuls,
        regather: Regather | None,
    ) -> torch.Tensor:
        ctx.keeper, ctx.passes_back, ctx.how, ctx.regather = keeper, passes_back, how, regather
        ctx.owners = [weight] if how.in_place else None

        def part(span: slice) -> torch.Tensor:
            output = rows.new_empty(span.stop - span.start, len(weight))
            _write(output, rows[span], weight, bias, how.fp8)
            return output if addend is None else output.add_(addend[span])

        return _scatter_during(part, len(rows) // how.group.size(), how.group)

    @staticmethod
    def backward(ctx: Any, own: torch.Tensor) -> tuple[Any, ...]:
        saved: Any = ctx.keeper.saved_tensors if ctx.keeper else [None, None]
        (rows, weight), how, regather, ctx.regather = saved, ctx.how, ctx.regather, None
        of_rows: Any = own.new_empty(how.group.size() * len(own), weight.shape[1]) if ctx.passes_back else None

        def pass_back(span: slice, shard: torch.Tensor) -> None:
            if ctx.passes_back and how.fp8:
                of_rows[span].copy_(gradient_times(shard, weight.T, how.fp8))
            elif ctx.passes_back:
                write_product(of_rows[span], shard, weight.T)

        grad = _gather_during(pass_back, own.contiguous(), how.group)
        arriving = None if regather is None else regather.start()
        (of_weight,) = weight_gradients(grad, rows, [grad.shape[1]], ctx.owners, how.fp8)
        if arriving is not None:
            arriving.wait()
        of_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        return of_rows, of_weight, of_bias, grad if ctx.needs_input_grad[3] else None, None, None, None, None


def _by_projection(weights: Sequence[Any], counts: list[int]) -> list[Sequence[Any]]:
    return [weights[start:stop] for start, stop in itertools.pairwise(itertools.accumulate(counts, initial=0))]


def _write(
    output: torch.Tensor, rows: torch.Tensor, matrix: torch.Tensor, bias: torch.Tensor | None, fp8: Fp8 | None
) -> None:
    if fp8 is None:
        write_product(output, rows, matrix, bias)
    elif bias is None:
        output.copy_(fp8_product(rows, matrix))
    else:
        torch.add(fp8_product(rows, matrix), bias, out=output)


def _gather_during(
    use: Callable[[slice, torch.Tensor], None], rows: torch.Tensor, group: dist.ProcessGroup
) -> torch.Tensor:
    """Returns all ranks' rows. `use` gets each rank's place and rows in turn, while the next rank's arrive."""
    whole = rows.new_empty(group.size() * len(rows), rows.shape[1])
    spans = [_span(-distance, len(rows), group) for distance in range(group.size())]
    whole[spans[0]].copy_(rows)
    for distance, (here, coming) in enumerate(itertools.pairwise(spans), 1):
        arriving = _shift(rows, whole[coming], distance, group)
        use(here, whole[here])
        arriving.wait()
    use(spans[-1], whole[spans[-1]])
    return whole


def _scatter_during(part: Callable[[slice], torch.Tensor], rows: int, group: dist.ProcessGroup) -> torch.Tensor:
    """Returns the sum of all ranks' parts of this rank's `rows`. Each part travels while the next is made."""
    under_way = []
    for distance in range(1, group.size()):
        leaving = part(_span(distance, rows, group)).contiguous()
        arriving = torch.empty_like(leaving)
        under_way.append((_shift(leaving, arriving, distance, group), arriving))
    total = part(_span(0, rows, group))
    for work, arrived in under_way:
        work.wait()
        total = arrived.add_(total)
    return total


def _span(distance: int, rows: int, group: dist.ProcessGroup) -> slice:
    """Returns the place of the rows of the rank that is so far ahead of this one."""
    start = (group.rank() + distance) % group.size() * rows
    return slice(start, start + rows)


def _shift(leaving: torch.Tensor, arriving: torch.Tensor, distance: int, group: dist.ProcessGroup) -> Any:
    """Starts sending to the rank that is so far ahead, and receiving from the one that is so far behind."""
    sent, received = [0] * group.size(), [0] * group.size()
    sent[(group.rank() + distance) % group.size()] = len(leaving)
    received[(group.rank() - distance) % group.size()] = len(arriving)
    return dist.all_to_all_single(arriving, leaving, received, sent, group, async_op=True)
