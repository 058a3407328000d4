from cudamat.runtime.function cimport Context


cdef class Cublas:
    cdef Context context
    cdef void* handle
    cdef void* sgemm
    cdef gemm(self, bint transpose_a, bint transpose_b, long long m, long long n, long long k, float alpha,
              const float* a, long long lda, const float* b, long long ldb, float beta, float* c)
