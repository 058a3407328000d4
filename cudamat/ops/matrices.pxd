from cudamat.kernels.arguments cimport Block, Elementwise, Gemm, Random, Reduction, i64
from cudamat.runtime.memory cimport Buffer, Device

cdef Random next_draw(Device device) except *
cdef elementwise(Device device, int formula, int spread, Elementwise op, bint is_private)
cdef copy(Device device, const float* source, float* to, i64 size)
cdef reduce(Device device, int reducer, Reduction op)
cdef copy_block(Device device, Block op)
cdef gemm(Device device, Gemm op)
cpdef Buffer copy_if_overlapping(Buffer buffer, outputs)
cdef bint overlap(Buffer first, Buffer second) except -1
cdef Buffer duplicate(Buffer buffer)


cdef inline i64 ceil_div(i64 numerator, i64 denominator) noexcept:
    return (numerator + denominator - 1) // denominator
