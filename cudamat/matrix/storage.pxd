from cudamat.kernels.arguments cimport i64
from cudamat.runtime.memory cimport Buffer, Device


cdef class Storage:
    cdef dict __dict__
    cdef object __weakref__
    cdef Device device
    cdef readonly Buffer _buffer
    cdef public Buffer _lent  # Outlives free_device_memory, for borrowers that hold only the matrix.
    cdef readonly bint _transposed
    cdef i64 rows, columns
    cdef bint host_is_transposed
    cdef public dict _host_fields  # See Fields.
    cdef public tuple _shape4d  # None until it is set, or the shape changes.
    cdef public bint _is_mask  # It is the result of a comparison, and so has NumPy's truth value.
    cdef public bint _is_vector  # It is a row or a column that would have one axis in NumPy.
    cdef float* data(self) except NULL
    cdef Storage blank(self, i64 rows, i64 columns)
    cdef Storage view(self, i64 start, i64 rows, i64 columns)
    cdef Storage duplicate(self)
    cdef Storage copy_if_overlapping(self, Storage target)
    cdef Storage as_target(self, target, i64 rows, i64 columns)
    cdef expect(self, Storage other, i64 rows, i64 columns)
    cdef refuse_transposed(self)
    cdef i64 capacity(self) noexcept
    cdef oriented(self, host)
    cdef change_shape(self, i64 rows, i64 columns)
    cdef bind(self, array, bint transpose, bint copy)


cdef class Transposition:
    cdef readonly Storage T


cdef Device current_device()
cpdef Storage matrix_on(Buffer buffer, shape)
cdef tuple prepare(Storage first, Storage second, Storage third)
