# The declarations of parallel.hpp and matrix.hpp.

from cudamat.kernels.arguments cimport Elementwise, Reduction, i64, u64

cdef extern from "parallel.hpp" nogil:
    ctypedef void* Sgemm
    int thread_count
    Sgemm sgemm

cdef extern from "matrix.hpp" namespace "cpu" nogil:
    void elementwise(int, int, const Elementwise&) except +
    void reduce(int, const Reduction&) except +
    void random_fill(bint, float*, i64, u64, u64) except +
    void copy_block(const float*, i64, float*, i64, i64, i64, bint) except +
    void gemm(bint, bint, i64, i64, i64, float, const float*, i64, const float*, i64, float, float*) except +
