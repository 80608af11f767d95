"""Compiles one of Inductor's Triton kernels for sm_90, and reads the result."""

import collections
import functools
import math
import re
import subprocess
import tempfile
from dataclasses import dataclass, field

_VECTOR_BYTES = 8
_ACCESS = re.compile(r"\b(ld|st)\.global\S*?(?:\.v(\d))?\.[bfsu](\d+)\s")
_ASYNC_COPY = re.compile(r"\bcp\.async\.c[ag]\.shared\.global\S*\s+\[.*?\],\s*\[.*?\],\s*(\w+)")
_DIVISION = re.compile(r"\b(?:div|rem)\.[su]64\b")


@dataclass(frozen=True)
class Kernel:
    """Instructions are counted in one thread's PTX, so a loop's count once."""

    name: str
    tile: dict  # block sizes and warps
    loads: dict  # by the bytes that one instruction moves
    stores: dict
    divisions: int  # of 64-bit integers, each of which is a subroutine of dozens of instructions
    registers: int
    spilled_bytes: int
    source: str = field(repr=False)
    ptx: str = field(repr=False)

    @property
    def vector_loads(self):
        return sum(count for width, count in self.loads.items() if width >= _VECTOR_BYTES)

    @property
    def scalar_loads(self):
        return sum(self.loads.values()) - self.vector_loads


def widest_config(autotuner):
    """A GPU times the candidates and keeps the fastest. This is the one that gives a thread most elements."""

    def per_thread(config):
        return math.prod(size for name, size in config.kwargs.items() if name.endswith("BLOCK")) / config.num_warps

    return max(autotuner.configs, key=per_thread)


@functools.cache
def compile_kernel(autotuner):
    config = widest_config(autotuner)
    binary = autotuner._precompile_config(config).kernel
    ptx = binary.asm["ptx"]
    accesses = {"ld": collections.Counter(), "st": collections.Counter()}
    for kind, elements, bits in _ACCESS.findall(ptx):
        accesses[kind][int(elements or 1) * int(bits) // 8] += 1
    accesses["ld"].update(int(width, 0) for width in _ASYNC_COPY.findall(ptx))
    usage = _resource_usage(binary.asm["cubin"])
    return Kernel(
        name=autotuner.fn.__name__,
        tile={**config.kwargs, "warps": config.num_warps},
        loads=dict(accesses["ld"]),
        stores=dict(accesses["st"]),
        divisions=len(_DIVISION.findall(ptx)),
        registers=usage["REG"],
        spilled_bytes=usage["STACK"],
        source=autotuner.fn.src,
        ptx=ptx,
    )


def _resource_usage(cubin):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        report = subprocess.check_output([knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name], text=True)
    return {name: int(value) for name, value in re.findall(r"\b(REG|STACK):(\d+)", report)}
