"""Hands operands to the C++ loops. The ops have checked their shapes already.

Network ops run without the GIL. Matrix ops keep it, so that no other thread can free a matrix under them.
"""

from cpython.pycapsule cimport PyCapsule_GetName, PyCapsule_GetPointer

from cudamat.cpu cimport native
from cudamat.kernels.arguments cimport Elementwise, Reduction, i64, u64
from cudamat.runtime.memory cimport Buffer

import os

from cudamat.cpu import threads


def set_thread_count(int count):
    native.thread_count = max(count, 1)


set_thread_count(threads.usable_cores())
if hasattr(os, "register_at_fork"):  # OpenMP's threads do not survive a fork, and waiting for them would hang
    os.register_at_fork(after_in_child=lambda: set_thread_count(1))


cdef serial_blas():
    blas = threads.serial_blas()
    native.sgemm = <native.Sgemm>PyCapsule_GetPointer(blas.sgemm_capsule, PyCapsule_GetName(blas.sgemm_capsule))
    return blas


include "operands.pxi"
include "conv.pxi"
include "layers.pxi"
include "step.pxi"


cdef elementwise(int formula, int spread, const Elementwise& op):
    native.elementwise(formula, spread, op)


cdef reduce(int reducer, const Reduction& op):
    native.reduce(reducer, op)


cdef random_fill(bint normal, float* out, i64 size, u64 seed, u64 draw):
    native.random_fill(normal, out, size, seed, draw)


cdef copy_block(const float* source, i64 source_pitch, float* to, i64 to_pitch, i64 rows, i64 columns, bint transpose):
    native.copy_block(source, source_pitch, to, to_pitch, rows, columns, transpose)


cdef gemm(bint transpose_a, bint transpose_b, i64 m, i64 n, i64 k, float alpha, const float* a, i64 lda,
          const float* b, i64 ldb, float beta, float* c):
    if max(m, n, k, lda, ldb) >> 31:
        raise ValueError("On the CPU, each side of a product's matrices must be under 2^31.")
    with serial_blas():
        native.gemm(transpose_a, transpose_b, m, n, k, alpha, a, lda, b, ldb, beta, c)
