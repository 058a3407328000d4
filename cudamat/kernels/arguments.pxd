# What the matrix ops pass to either back end.

ctypedef long long i64
ctypedef unsigned long long u64

cdef extern from "formulas.h":
    enum Formula:
        ASSIGN, ADD, SUBTRACT, MULTIPLY, DIVIDE, ADD_MULTIPLE, ADD_SIGN, POWER
        LESS, LESS_OR_EQUAL, GREATER, GREATER_OR_EQUAL, EQUAL, MINIMUM, MAXIMUM, UPPER_BOUND, LOWER_BOUND, CLIP
        SIGN, RECIPROCAL, ABSOLUTE, ROUND_UP, ROUND_DOWN, SQUARE_ROOT, EXP, LOG, SIGMOID, TANH, SINE, COSINE, SOFTPLUS
        FORMULA_COUNT
    enum Spread:
        SCALAR, MATRIX, COLUMN, ROW, SPREAD_COUNT
    struct Elementwise:
        const float* x
        const float* v
        float* out
        i64 rows, size
        float scalar, a, keep

cdef extern from "reductions.h":
    enum Reducer:
        SUM, SUM_OF_SQUARES, SUM_OF_MAGNITUDES, SUM_OF_PRODUCTS, LARGEST, SMALLEST, REDUCER_COUNT
    struct Reduction:
        const float* x
        const float* y
        float* out
        i64 count, length, across, along
        float scale, keep
        int wants_index
