from cudamat.kernels.arguments cimport Elementwise, Reduction, i64
from cudamat.runtime.memory cimport Device

cdef elementwise(Device device, int formula, int spread, Elementwise op)
cdef reduce(Device device, int reducer, Reduction op)
cdef random_fill(Device device, bint normal, float* out, i64 size)
cdef copy_block(Device device, const float* source, i64 source_pitch, float* to, i64 to_pitch, i64 rows, i64 columns,
                bint transpose)
cdef gemm(Device device, bint transpose_a, bint transpose_b, i64 m, i64 n, i64 k, float alpha, const float* a,
          const float* b, float beta, float* c)
