"""cuBLAS, loaded on first use: it is large, and networks do not need it."""

from cudamat.kernels.arguments cimport Product, i64
from cudamat.runtime.work cimport Grid, Work

import ctypes

from cudamat.runtime.errors import DeviceError, OutOfMemoryError
from cudamat.runtime.extras import how_to_install

cdef enum:
    WORKSPACE_BYTES = 32 << 20  # what NVIDIA advises for Hopper. Without one, cuBLAS would allocate inside a graph
    REAL_32 = 0
    COMPUTE_32 = 68
    COMPUTE_TF32 = 77
    DEFAULT_ALGORITHM = -1

ctypedef int (*SetStream)(void*, void*) noexcept nogil
ctypedef int (*SetWorkspace)(void*, void*, size_t) noexcept nogil
ctypedef int (*Multiply)(void*, int, int, i64, i64, i64, const float*, const float*, int, i64, const float*, int, i64,
                         const float*, float*, int, i64, int, int) noexcept nogil
ctypedef int (*MultiplyMany)(void*, int, int, i64, i64, i64, const float*, const float*, int, i64, i64, const float*,
                             int, i64, i64, const float*, float*, int, i64, i64, i64, int, int) noexcept nogil


cdef check(int status, str function):
    if status:
        raise DeviceError(f"CUBLAS error. ({function} returned {status})")


cdef void* address_of(function) except NULL:
    return <void*><size_t>ctypes.cast(function, ctypes.c_void_p).value


cdef class Cublas(Work):
    """Runs a Product on one GPU."""

    def __init__(self, gpu):
        from cuda.pathfinder import load_nvidia_dynamic_lib

        try:
            library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        except (OSError, RuntimeError) as error:
            raise DeviceError(f"cuBLAS is missing: {how_to_install('cuda')}.") from error
        gpu.pool.release()  # cuBLAS takes memory of its own, and cannot ask the pool for it
        self.workspace = gpu.reserve(WORKSPACE_BYTES)
        if not self.workspace:
            raise OutOfMemoryError(
                f"Out of memory on {gpu}: {WORKSPACE_BYTES:,} bytes wanted for cuBLAS, {gpu.free_bytes():,} free."
            )
        handle = ctypes.c_void_p()
        check(library.cublasCreate_v2(ctypes.byref(handle)), "cublasCreate")
        self.context, self.handle = gpu.context, <void*><size_t>handle.value
        self.multiply = address_of(library.cublasGemmEx_64)
        self.multiply_many = address_of(library.cublasGemmStridedBatchedEx_64)
        self.set_stream = address_of(library.cublasSetStream_v2)
        self.set_workspace = address_of(library.cublasSetWorkspace_v2)

    cdef run(self, void* arguments, Grid grid, size_t stream):
        cdef Product* op = <Product*>arguments
        self.context.activate()
        if stream != self.stream:  # setting the stream resets the workspace
            check((<SetStream>self.set_stream)(self.handle, <void*>stream), "cublasSetStream")
            check((<SetWorkspace>self.set_workspace)(self.handle, <void*>self.workspace, WORKSPACE_BYTES),
                  "cublasSetWorkspace")
            self.stream = stream
        cdef int compute = COMPUTE_TF32 if op.tf32 else COMPUTE_32
        if op.count == 1:
            return check((<Multiply>self.multiply)(
                self.handle, op.transpose_a, op.transpose_b, op.m, op.n, op.k, &op.alpha, op.a, REAL_32, op.a_pitch,
                op.b, REAL_32, op.b_pitch, &op.beta, op.c, REAL_32, op.c_pitch, compute, DEFAULT_ALGORITHM
            ), "cublasGemmEx")
        check((<MultiplyMany>self.multiply_many)(
            self.handle, op.transpose_a, op.transpose_b, op.m, op.n, op.k, &op.alpha, op.a, REAL_32, op.a_pitch,
            op.a_step, op.b, REAL_32, op.b_pitch, op.b_step, &op.beta, op.c, REAL_32, op.c_pitch, op.c_step, op.count,
            compute, DEFAULT_ALGORITHM
        ), "cublasGemmStridedBatchedEx")
