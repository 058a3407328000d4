from cudamat.kernels.arguments cimport Elementwise
from cudamat.runtime.memory cimport Device
from cudamat.runtime.work cimport Grid, Work

cdef Grid grid_of_one(Elementwise* op) noexcept
cdef defer(Device gpu, Work single, int formula, int spread, Elementwise* op)
