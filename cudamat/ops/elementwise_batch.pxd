from cudamat.kernels.arguments cimport Elementwise
from cudamat.runtime.memory cimport Device
from cudamat.runtime.work cimport Grid, Work

cdef bint hold_back(Device gpu, Work alone, Grid grid, int formula, int spread, Elementwise* op) except -1
