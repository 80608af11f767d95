"""CUDA's matmuls, with their limits. They take bf16 and add in fp32, which on a CPU is also far faster."""

import itertools

import torch

from tests.support.emulated_gpu.places import tensors_in
from tests.support.emulated_gpu.tally import caller

_ALIGNMENT = 16  # bytes
_MOST_GROUPS = 1023


def require(condition, message):
    if not condition:
        raise RuntimeError(f"{message}: {caller()}")


def _widened(value):
    return value.float() if isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16 else value


def _in_fp32(op, *args, **kwargs):
    if {tensor.dtype for tensor in tensors_in(args)} != {torch.bfloat16}:
        return op(*args, **kwargs)
    results = op(*map(_widened, args), **kwargs)
    if isinstance(results, torch.Tensor):
        return results.bfloat16()
    return tuple(None if result is None else result.bfloat16() for result in results)


def _matmul(op, *args, out=None, **kwargs):
    """mm, addmm, bmm and baddbmm: in place, with `out`, and with an `out_dtype`."""
    operands, name = tensors_in(args), op.overloadpacket.__name__
    *_, left, right = operands
    require(left.is_floating_point(), f"{name} is not implemented on CUDA for {left.dtype}")
    out_dtype = next((value for value in args if isinstance(value, torch.dtype)), None)
    require(left.dtype == right.dtype, f"{name} expects one dtype, not {left.dtype} and {right.dtype}")
    require(operands[0].dtype in (left.dtype, out_dtype), f"{name} cannot add {left.dtype} to {operands[0].dtype}")
    require(out_dtype in (None, left.dtype, torch.float32), f"{name} cannot make {out_dtype} of {left.dtype}")
    result = getattr(torch, name.rstrip("_"))(*map(_widened, operands), **kwargs).to(out_dtype or left.dtype)
    if name.endswith("_"):
        return operands[0].copy_(result)
    if out is None:
        return result
    require(out.dtype == result.dtype, f"{name} expects an out of {result.dtype}, not {out.dtype}")
    return out.resize_(result.shape).copy_(result) if out.shape != result.shape else out.copy_(result)


def _scaled_mm(op, left, right, *args, **kwargs):
    require(left.stride(1) == 1 and right.stride(0) == 1, "cuBLASLt multiplies only row-major by column-major")
    require(not any(size % _ALIGNMENT for size in right.shape), f"16 must divide both sizes of {right.shape}")
    require(not left.dtype == right.dtype == torch.float8_e5m2, "cuBLASLt cannot multiply two e5m2 matrices")
    return op(left, right, *args, **kwargs)


def _grouped_mm(op, left, right, offs=None, bias=None, out_dtype=None):
    """What the kernel may leave unwritten is NaN: rows past the last offset, and an empty group's product."""
    for matrix in (left, right):
        steps = sorted(matrix.stride()[-2:])
        require(steps[0] == 1, f"grouped_mm got invalid strides {matrix.stride()}")
        for step in (steps[1], *matrix.stride()[:-2], matrix.storage_offset()):
            require(step * matrix.itemsize % _ALIGNMENT == 0, "grouped_mm's strides must be multiples of 16 bytes")
    require(left.dtype == right.dtype and out_dtype in (None, left.dtype), "grouped_mm expects one dtype")
    require(bias is None, "grouped_mm takes no bias")
    require((offs is None) == (left.dim() == right.dim() == 3), "grouped_mm takes offsets for a 2-D operand, only")
    if offs is None:
        return (left.float() @ right.float()).to(left.dtype)
    require(offs.dtype == torch.int32 and offs.dim() == 1, "grouped_mm's offsets must be a vector of int32")
    require(left.dtype == torch.bfloat16, "grouped_mm is a loop that waits for the device, except in bf16")
    require(len(offs) <= _MOST_GROUPS, f"grouped_mm takes at most {_MOST_GROUPS} groups")
    groups = [slice(*ends) for ends in itertools.pairwise([0, *offs.tolist()])]
    a, b = left.float(), right.float()
    if a.dim() == b.dim() == 2:
        products = torch.stack([a[:, group] @ b[group] for group in groups]).to(left.dtype)
        products[[group.start == group.stop for group in groups]] = torch.nan
        return products
    require(len(a if a.dim() == 3 else b) == len(groups), "grouped_mm expects an offset for each matrix")
    result = left.new_full((a.shape[-2], b.shape[-1]), torch.nan)
    for index, group in enumerate(groups):
        if a.dim() == 2:
            result[group] = a[group] @ b[index]
        else:
            result[:, group] = a[index] @ b[:, group]
    return result


KERNELS = {
    **dict.fromkeys(("mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_"), _matmul),
    **dict.fromkeys(("convolution", "convolution_backward"), _in_fp32),
    "_scaled_mm": _scaled_mm,
    "_grouped_mm": _grouped_mm,
}
