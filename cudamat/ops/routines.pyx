"""Runs the routines of `kernels/routines`, packing their arguments by their C++ types. See `routine.h` there."""

from libc.string cimport memcpy, memset

from cudamat.kernels.arguments cimport Call, Random, i64, u64
from cudamat.ops.matrices cimport ceil_div, duplicate, next_draw, overlap
from cudamat.runtime.memory cimport Buffer, Device
from cudamat.runtime.work cimport Grid, Work, submit

import functools
import operator
import re

from cudamat.cpu import loops
from cudamat.runtime.kernel import Kernel

cdef enum:
    THREADS = 256
    WARP = 32
    SECTOR = 8  # Floats in a memory sector.
    ROWS_AT_ONCE = 4


def kernel(name):
    lines = '#include "common/types.cuh"', f'#include "{describe(name)[0].header}"', f"#define CHOSEN routines::{name}"
    return Kernel("routine", "\n".join((*lines, '#include "routine.cu"\n')), 0)


@functools.cache
def describe(name):
    """Returns a routine's CPU loop, the kinds of the parameters that a caller passes, and whether a Random follows."""
    loop = loops.RoutineLoop(name)
    kinds = re.findall(r"\(i+\)|.", loop.signature.decode())
    return loop, [kind for kind in kinds if kind != "n"], "n" in kinds


cpdef Work load(Device device, str name):
    """Returns the routine's kernel or loop, which it compiles on first use."""
    if name not in device.matrix_kernels:
        device.matrix_kernels[name] = device.function(kernel(name)) if device.is_gpu else describe(name)[0]
    return device.matrix_kernels[name]


def run(str name, shape, *arguments, i64 cost=4):
    """Runs a routine for each cell of `shape` or, if it takes a Team, for each column.

    Pass a pointer as a Buffer or None, and a struct as a tuple. A Random comes last, and the caller does not pass it.
    """
    cdef Call call
    cdef Buffer buffer, output
    cdef Random random
    cdef float number
    cdef int i, at = 0
    cdef str kind
    cdef list kinds
    loop, kinds, is_random = describe(name)
    if len(arguments) != len(kinds):
        raise ValueError(f"The routine {name} takes {len(kinds)} arguments, not {len(arguments)}.")
    cdef list outputs = [arguments[i] for i in range(len(kinds)) if kinds[i] == "w" and arguments[i] is not None]
    cdef list held = []
    cdef Device device = outputs[0].device
    memset(&call, 0, sizeof(call))
    call.rows, call.columns = shape
    call.cost, call.team_size = cost, 1
    while call.team_size < WARP and call.rows > call.team_size * (1 if call.team_size < SECTOR else ROWS_AT_ONCE):
        call.team_size *= 2
    for i in range(len(kinds)):
        kind, value = kinds[i], arguments[i]
        if kind == "f":
            number = value
            memcpy(&call.words[at], &number, sizeof(number))
        elif kind == "i":
            call.words[at] = <i64>operator.index(value)
        elif kind[0] == "(":
            if len(value) != len(kind) - 2:
                raise ValueError(f"The routine {name} takes a struct of {len(kind) - 2} integers, not {value}.")
            for member in value:
                call.words[at] = <i64>operator.index(member)
                at += 1
            continue
        elif value is not None:
            buffer = value
            buffer.refresh()
            for output in outputs if kind != "w" else ():
                if overlap(buffer, output) and (kind == "r" or buffer.pointer() != output.pointer()):
                    buffer = duplicate(buffer)
                    held.append(buffer)
            call.words[at] = <u64>buffer.pointer()
        at += 1
    if is_random:
        random = next_draw(device)
        memcpy(&call.words[at], &random, sizeof(random))
    cdef i64 threads = call.columns * (call.team_size if loop.by_teams else call.rows)
    if threads:
        submit(device, load(device, name), &call, sizeof(call), Grid(ceil_div(threads, THREADS), 1, THREADS, 0))
        for output in outputs:
            output.write_back()
