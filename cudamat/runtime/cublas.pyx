"""cuBLAS, loaded on first use: it is large, and networks do not need it."""

from cudamat.runtime.function cimport Context

import ctypes

from cudamat.runtime.errors import DeviceError

ctypedef int (*Sgemm)(void*, int, int, long long, long long, long long, const float*, const float*, long long,
                      const float*, long long, const float*, float*, long long) noexcept nogil


cdef check(int status, str function):
    if status:
        raise DeviceError(f"CUBLAS error. ({function} returned {status})")


cdef class Cublas:
    """A handle on one GPU's stream. Its default math mode is true float32."""

    def __init__(self, Context context):
        from cuda.pathfinder import load_nvidia_dynamic_lib

        try:
            library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        except (OSError, RuntimeError) as error:
            raise DeviceError("cuBLAS is missing: run `pip install '.[cuda]'` in the project's folder.") from error
        handle = ctypes.c_void_p()
        context.activate()
        check(library.cublasCreate_v2(ctypes.byref(handle)), "cublasCreate")
        check(library.cublasSetStream_v2(handle, ctypes.c_void_p(context.stream)), "cublasSetStream")
        self.context, self.handle = context, <void*><size_t>handle.value
        self.sgemm = <void*><size_t>ctypes.cast(library.cublasSgemm_v2_64, ctypes.c_void_p).value

    cdef gemm(self, bint transpose_a, bint transpose_b, long long m, long long n, long long k, float alpha,
              const float* a, long long lda, const float* b, long long ldb, float beta, float* c):
        self.context.activate()
        check((<Sgemm>self.sgemm)(self.handle, transpose_a, transpose_b, m, n, k, &alpha, a, lda, b, ldb, &beta, c, m),
              "cublasSgemm")
