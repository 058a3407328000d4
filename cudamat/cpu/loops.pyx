"""Passes operands to the C++ loops. The ops have already checked their shapes.

Network ops run without the GIL. Matrix ops keep it, so that no other thread can free a matrix under them.
"""

from cpython.pycapsule cimport PyCapsule_GetName, PyCapsule_GetPointer

from cudamat.cpu cimport native
from cudamat.kernels.arguments cimport Block, Call, Elementwise, LocalNorm, Gemm, Reduction, i64, u64
from cudamat.runtime.memory cimport Buffer
from cudamat.runtime.work cimport Grid, Work

import os

from cudamat.cpu import threads


def set_thread_count(int count):
    """Sets how many threads a loop may use."""
    native.thread_count = max(count, 1)


set_thread_count(threads.usable_cores())
if hasattr(os, "register_at_fork"):  # OpenMP's threads do not survive a fork, and waiting for them would hang
    os.register_at_fork(after_in_child=lambda: set_thread_count(1))


cdef void lead_team(void* context) noexcept:
    calls, errors = <tuple>context
    try:
        for call in calls:
            call()
    except BaseException as error:
        errors.append(error)


def run_with_team(calls):
    """Makes the calls in order. The loops in them share one team of threads, which spin from one loop to the next."""
    errors = []
    context = calls, errors
    native.run_team(native.thread_count, lead_team, <void*>context)
    if errors:
        raise errors.pop()


cdef serial_blas():
    """Returns the context manager that limits the BLAS to one thread, and gives the loops its SGEMM."""
    blas = threads.serial_blas()
    native.sgemm = <native.Sgemm>PyCapsule_GetPointer(blas.sgemm_capsule, PyCapsule_GetName(blas.sgemm_capsule))
    return blas


include "common/operands.pxi"
include "common/registry.pxi"
include "conv/conv.pxi"
include "data/data.pxi"
include "layout/layout.pxi"
include "loss/loss.pxi"
include "matrix/matrix.pxi"
include "norm/norm.pxi"
include "optimizer/optimizer.pxi"
include "pointwise/pointwise.pxi"
include "pool/pool.pxi"
include "recurrent/recurrent.pxi"
