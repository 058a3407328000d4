from cudamat.kernels.arguments cimport Elementwise
from cudamat.runtime.memory cimport Device
from cudamat.runtime.work cimport Grid, Work

cdef bint try_defer(Device gpu, Work single, Grid grid, int formula, int spread, Elementwise* op) except -1
