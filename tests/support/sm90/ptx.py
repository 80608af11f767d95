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
_PARAMETER = re.compile(r"\bld\.param\S*\s+(%rd\d+),\s*\[\w+_param_(\d+)\]")
_ADDRESS = re.compile(r"\[\s*(%rd\d+)")
_WIDE_REGISTER = re.compile(r"%rd\d+")
_DIVISION = re.compile(r"\b(?:div|rem)\.[su]64\b")


@dataclass(frozen=True)
class Kernel:
    """Instructions are counted in one thread's PTX, so a loop's count once."""

    name: str
    tile: dict  # block sizes and warps
    loads: dict  # by the bytes that one instruction moves
    stores: dict
    narrowest: dict  # by the name of a pointer: the bytes of its narrowest load or store
    divisions: int  # of 64-bit integers, each of which is a subroutine of dozens of instructions
    registers: int
    spilled_bytes: int
    shared_bytes: int
    source: str = field(repr=False)
    ptx: str = field(repr=False)

    @property
    def vector_loads(self):
        return sum(count for width, count in self.loads.items() if width >= _VECTOR_BYTES)

    @property
    def scalar_loads(self):
        return sum(self.loads.values()) - self.vector_loads


def widest_first(autotuner):
    """The tilings among which a GPU would choose by timing them, by the elements that they give a thread."""

    def per_thread(config):
        return math.prod(size for name, size in config.kwargs.items() if name.endswith("BLOCK")) / config.num_warps

    return sorted(autotuner.configs, key=per_thread, reverse=True)


@functools.cache
def compile_kernel(autotuner):
    """With the widest tiling that fits a thread's registers, if one does."""
    for config in widest_first(autotuner):
        kernel = _compile(autotuner, config)
        if not kernel.spilled_bytes:
            break
    return kernel


def _compile(autotuner, config):
    binary = autotuner._precompile_config(config).kernel
    ptx = binary.asm["ptx"]
    counts, narrowest = {"ld": collections.Counter(), "st": collections.Counter()}, {}
    signature = {name: kind for name, kind in autotuner.triton_meta["signature"].items() if kind != "constexpr"}
    for kind, width, pointers in _accesses(ptx, signature):
        counts[kind][width] += 1
        for pointer in pointers:
            narrowest[pointer] = min(width, narrowest.get(pointer, width))
    usage = _resource_usage(binary.asm["cubin"])
    return Kernel(
        name=autotuner.fn.__name__,
        tile={**config.kwargs, "warps": config.num_warps},
        loads=dict(counts["ld"]),
        stores=dict(counts["st"]),
        narrowest=narrowest,
        divisions=len(_DIVISION.findall(ptx)),
        registers=usage["REG"],
        spilled_bytes=usage["STACK"],
        shared_bytes=binary.metadata.shared,
        source=autotuner.fn.src,
        ptx=ptx,
    )


def _accesses(ptx, signature):
    """Each load or store of global memory: "ld" or "st", its bytes, and the pointers that its address is made from."""
    names, made_from = list(signature), collections.defaultdict(set)  # by register
    for instruction in ptx.splitlines():
        if parameter := _PARAMETER.search(instruction):
            given = names[int(parameter[2]) :][:1]  # Triton appends some of its own.
            made_from[parameter[1]] = {name for name in given if signature[name].startswith("*")}
        elif access := _ACCESS.search(instruction):
            yield access[1], int(access[2] or 1) * int(access[3]) // 8, made_from[_ADDRESS.search(instruction)[1]]
        elif copy := _ASYNC_COPY.search(instruction):
            yield "ld", int(copy[1], 0), made_from[_ADDRESS.search(instruction)[1]]
        elif registers := _WIDE_REGISTER.findall(instruction):
            made_from[registers[0]].update(*(made_from[source] for source in registers[1:]))


def _resource_usage(cubin):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        report = subprocess.check_output([knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name], text=True)
    return {name: int(value) for name, value in re.findall(r"\b(REG|STACK):(\d+)", report)}
