from cudamat.kernels.arguments cimport Elementwise, Reduction, i64, u64

cdef elementwise(int formula, int spread, const Elementwise& op)
cdef reduce(int reducer, const Reduction& op)
cdef random_fill(bint normal, float* out, i64 size, u64 seed, u64 draw)
cdef copy_block(const float* source, i64 source_pitch, float* to, i64 to_pitch, i64 rows, i64 columns, bint transpose)
cdef gemm(bint transpose_a, bint transpose_b, i64 m, i64 n, i64 k, float alpha, const float* a, i64 lda,
          const float* b, i64 ldb, float beta, float* c)
