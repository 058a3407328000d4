"""Runs GEMMs with cuBLAS, which is loaded on first use because it is large and networks do not need it."""

from cudamat.kernels.arguments cimport Gemm, i64
from cudamat.runtime.work cimport Grid, Work

import ctypes

from cudamat.runtime import libraries
from cudamat.runtime.errors import DeviceError, OutOfMemoryError
from cudamat.runtime.extras import how_to_install

cdef enum:
    # NVIDIA advises this size for Hopper. Without a workspace, cuBLAS would allocate inside a graph.
    WORKSPACE_BYTES = 32 << 20
    REAL_32 = 0
    COMPUTE_32 = 68
    COMPUTE_TF32 = 77
    DEFAULT_ALGORITHM = -1

ctypedef int (*SetStream)(void*, void*) noexcept nogil
ctypedef int (*SetWorkspace)(void*, void*, size_t) noexcept nogil
ctypedef int (*GemmFunction)(
    void*, int, int, i64, i64, i64, const float*, const float*, int, i64, const float*, int, i64, const float*, float*,
    int, i64, int, int
) noexcept nogil
ctypedef int (*BatchedGemmFunction)(
    void*, int, int, i64, i64, i64, const float*, const float*, int, i64, i64, const float*, int, i64, i64,
    const float*, float*, int, i64, i64, i64, int, int
) noexcept nogil


cdef check(int status, str function):
    if status:
        raise DeviceError(f"CUBLAS error. ({function} returned {status})")


cdef void* address_of(function) except NULL:
    return <void*><size_t>ctypes.cast(function, ctypes.c_void_p).value


cdef class Cublas(Work):
    """Runs GEMMs on one GPU."""

    def __init__(self, gpu):
        try:
            library = ctypes.CDLL(path) if (path := libraries.path_of("cublas")) else None
        except (OSError, RuntimeError) as error:
            raise DeviceError(f"cuBLAS cannot be loaded: {error}") from None
        if not library:
            raise DeviceError(f"cuBLAS is missing: {how_to_install('cuda')}.")
        gpu.pool.release()  # cuBLAS allocates its own memory, and cannot take it from the pool.
        self.workspace = gpu.reserve(WORKSPACE_BYTES)
        if not self.workspace:
            raise OutOfMemoryError(
                f"Out of memory on {gpu}: {WORKSPACE_BYTES:,} bytes wanted for cuBLAS, {gpu.free_bytes():,} free."
            )
        handle = ctypes.c_void_p()
        with gpu.context:
            check(library.cublasCreate_v2(ctypes.byref(handle)), "cublasCreate")
        self.context, self.handle = gpu.context, <void*><size_t>handle.value
        self.has_tf32 = gpu.chip.capability >= 80  # An emulated GPU may lack what the real one has.
        self.gemm = address_of(library.cublasGemmEx_64)
        self.batched_gemm = address_of(library.cublasGemmStridedBatchedEx_64)
        self.set_stream = address_of(library.cublasSetStream_v2)
        self.set_workspace = address_of(library.cublasSetWorkspace_v2)

    cdef run(self, void* arguments, Grid grid, size_t stream):
        self.context.push()
        try:
            self.multiply(arguments, stream)
        finally:
            self.context.pop()

    cdef multiply(self, void* arguments, size_t stream):
        cdef Gemm* op = <Gemm*>arguments
        if stream != self.stream:  # Setting the stream resets the workspace.
            check((<SetStream>self.set_stream)(self.handle, <void*>stream), "cublasSetStream")
            check((<SetWorkspace>self.set_workspace)(self.handle, <void*>self.workspace, WORKSPACE_BYTES),
                  "cublasSetWorkspace")
            self.stream = stream
        cdef int compute = COMPUTE_TF32 if op.tf32 and self.has_tf32 else COMPUTE_32
        if op.count == 1:
            return check((<GemmFunction>self.gemm)(
                self.handle, op.transpose_a, op.transpose_b, op.m, op.n, op.k, &op.alpha, op.a, REAL_32, op.a_pitch,
                op.b, REAL_32, op.b_pitch, &op.beta, op.c, REAL_32, op.c_pitch, compute, DEFAULT_ALGORITHM
            ), "cublasGemmEx")
        check((<BatchedGemmFunction>self.batched_gemm)(
            self.handle, op.transpose_a, op.transpose_b, op.m, op.n, op.k, &op.alpha, op.a, REAL_32, op.a_pitch,
            op.a_step, op.b, REAL_32, op.b_pitch, op.b_step, &op.beta, op.c, REAL_32, op.c_pitch, op.c_step, op.count,
            compute, DEFAULT_ALGORITHM
        ), "cublasGemmStridedBatchedEx")
