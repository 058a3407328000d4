"""Exports and imports DLPack capsules, versioned or not. See https://dmlc.github.io/dlpack."""

from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid, PyCapsule_New, PyCapsule_SetName
from cpython.ref cimport Py_DECREF, Py_INCREF
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

cdef extern from "Python.h":
    int Py_IsInitialized() nogil

CPU, CUDA, PINNED, MANAGED = 1, 2, 3, 13

cdef enum:
    FLOAT = 2
    READ_ONLY = 1
    COPIED = 2

cdef struct Tensor:
    void* data
    int32_t device_type, device_id, ndim
    uint8_t type_code, bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides
    uint64_t byte_offset

ctypedef void (*Deleter)(void*) noexcept nogil

cdef struct Managed:
    Tensor tensor
    void* context
    Deleter deleter

cdef struct Versioned:
    uint32_t major, minor
    void* context
    Deleter deleter
    uint64_t flags
    Tensor tensor


cdef class Export:
    """Holds the structs that a capsule points to. It keeps itself alive until the consumer calls the deleter."""

    cdef Managed managed
    cdef Versioned versioned
    cdef int64_t shape[2]
    cdef int64_t strides[2]
    cdef object owner


cdef void delete_managed(void* managed) noexcept nogil:
    if Py_IsInitialized():
        with gil:
            Py_DECREF(<object>(<Managed*>managed).context)


cdef void delete_versioned(void* versioned) noexcept nogil:
    if Py_IsInitialized():
        with gil:
            Py_DECREF(<object>(<Versioned*>versioned).context)


cdef void delete_if_unused(object capsule) noexcept:
    if PyCapsule_IsValid(capsule, "dltensor"):
        delete_managed(PyCapsule_GetPointer(capsule, "dltensor"))
    elif PyCapsule_IsValid(capsule, "dltensor_versioned"):
        delete_versioned(PyCapsule_GetPointer(capsule, "dltensor_versioned"))


def capsule_for(size_t address, shape, device, owner, bint versioned, bint copied):
    """Returns a capsule for a column-major float32 matrix, whose memory stays valid while `owner` lives."""
    cdef Export export = Export()
    export.owner = owner
    export.shape[0], export.shape[1], export.strides[0], export.strides[1] = shape[0], shape[1], 1, shape[0]
    cdef Tensor tensor = Tensor(
        <void*>address, device[0], device[1], 2, FLOAT, 32, 1, &export.shape[0], &export.strides[0], 0
    )
    export.managed = Managed(tensor, <void*>export, delete_managed)
    export.versioned = Versioned(1, 0, <void*>export, delete_versioned, COPIED if copied else 0, tensor)
    Py_INCREF(export)
    if versioned:
        return PyCapsule_New(&export.versioned, "dltensor_versioned", delete_if_unused)
    return PyCapsule_New(&export.managed, "dltensor", delete_if_unused)


cdef class Import:
    """Takes ownership of a capsule's tensor, and calls its deleter when freed. `strides` is None for C order."""

    cdef void* managed
    cdef Deleter deleter
    cdef readonly size_t address
    cdef readonly tuple shape, strides
    cdef readonly bint is_float32, is_read_only

    def __init__(self, capsule):
        cdef Tensor* tensor
        cdef Versioned* versioned
        if PyCapsule_IsValid(capsule, "dltensor_versioned"):
            versioned = <Versioned*>PyCapsule_GetPointer(capsule, "dltensor_versioned")
            if versioned.major != 1:
                raise BufferError(f"This is DLPack {versioned.major}, and cudamat reads version 1.")
            self.managed, self.deleter, tensor = versioned, versioned.deleter, &versioned.tensor
            self.is_read_only = versioned.flags & READ_ONLY
            PyCapsule_SetName(capsule, "used_dltensor_versioned")
        else:
            self.managed = PyCapsule_GetPointer(capsule, "dltensor")
            self.deleter, tensor = (<Managed*>self.managed).deleter, &(<Managed*>self.managed).tensor
            PyCapsule_SetName(capsule, "used_dltensor")
        self.address = <size_t>tensor.data + tensor.byte_offset
        self.shape = tuple([tensor.shape[i] for i in range(tensor.ndim)])
        self.strides = tuple([tensor.strides[i] for i in range(tensor.ndim)]) if tensor.strides else None
        self.is_float32 = (tensor.type_code, tensor.bits, tensor.lanes) == (FLOAT, 32, 1)

    def __dealloc__(self):
        if self.deleter:
            self.deleter(self.managed)
