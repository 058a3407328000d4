from cudamat.matrix.storage cimport Storage

cdef bint is_real(value) except -1
cdef Storage unary(int formula, Storage x, target, float scalar=*)
cdef Storage binary(int formula, Storage x, val, target, float a=*, float keep=*, error_type=*)
cdef Storage broadcast(int formula, int spread, Storage x, Storage vec, target, float a=*, float keep=*)
cdef Storage with_matrix(int formula, Storage x, val, target)
cdef Storage with_random(int formula, int spread, Storage x, target, float a=*, float b=*, float c=*)
cdef Storage reduction(int reducer, mat, axis, target, float scale=*, float keep=*, bint wants_index=*)
cdef double total(int reducer, Storage x, Storage y=*) except? -1
cdef Storage matmul(m1, m2, target, float alpha, float beta)
cdef either(str name, value, str alias, other, default)
