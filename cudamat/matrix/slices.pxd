from cudamat.kernels.arguments cimport i64
from cudamat.matrix.storage cimport Storage
from cudamat.runtime.memory cimport Buffer


cdef class Slice:
    cdef readonly Buffer source
    cdef readonly i64 rows, columns, first, down, across
    cdef Buffer mirror
    cdef bint is_contiguous(self) noexcept
    cdef Storage matrix(self, bint is_mirrored)
    cpdef Slice part(self, rows, columns)
    cpdef Storage view(self, Storage whole, bint is_mirrored=*)
    cpdef bint coincides(self, other) except -1
    cpdef bint try_apply(self, int formula, value) except -1


cpdef Slice slice_of(matrix)
cdef Slice try_slices(Storage x, key)
