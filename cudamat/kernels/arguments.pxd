# The structs that the matrix ops pass to either back end.

ctypedef long long i64
ctypedef unsigned long long u64

cdef extern from "matrix/formulas.h":
    enum Formula:
        ASSIGN, ADD, SUBTRACT, MULTIPLY, DIVIDE, ADD_MULTIPLE, ADD_SIGN
        LESS, LESS_OR_EQUAL, GREATER, GREATER_OR_EQUAL, EQUAL, MINIMUM, MAXIMUM, UPPER_BOUND, LOWER_BOUND, CLIP
        SIGN, RECIPROCAL, ABSOLUTE, ROUND_UP, ROUND_DOWN, SQUARE_ROOT, SUBTRACT_FROM, DIVIDE_INTO, SOFT_THRESHOLD
        LOGISTIC_SLOPE, TANH_SLOPE, RELU_SLOPE, CORRECT, ROOT_MEAN_SQUARE, DROP, ABOVE_DRAW, BELOW_HALF_RAISED
        POWER, EXP, LOG, SIGMOID, TANH, SINE, COSINE, SOFTPLUS, GAMMA, LOG_GAMMA, SOFTPLUS_SLOPE, SINE_SLOPE
        COSINE_SLOPE, SQUASH, CROSS_ENTROPY, BERNOULLI_CROSS_ENTROPY, ADD_GUMBEL, DIVIDE_BY_EXPONENTIAL
        NOT_EQUAL, MINIMUM_OR_NAN, MAXIMUM_OR_NAN, SIGN_OR_NAN, ROUND, TRUNCATE, FLOOR_DIVIDE, REMAINDER, LOG_1_PLUS
        EXP_MINUS_1, LOG_2, LOG_10, TAN, ARC_SINE, ARC_COSINE, ARC_TANGENT, SINH, COSH, HYPOT, IF_TRUE, IF_FALSE
        FORMULA_COUNT
    enum Spread:
        SCALAR, MATRIX, COLUMN, ROW, UNIFORM, NORMAL, SPREAD_COUNT
    struct Random:
        const u64* state
        u64 seed, draw
    struct Coefficients:
        float a, b, c
    struct Elementwise:
        const float* x
        const float* v
        float* out
        i64 rows, size
        float scalar, keep
        Coefficients coefficients
        Random random
    enum:
        MAX_BATCHED
    struct Batch:
        int count
        unsigned char formulas[MAX_BATCHED]
        unsigned char spreads[MAX_BATCHED]
        Elementwise ops[MAX_BATCHED]

cdef extern from "matrix/chain.h":
    enum:
        CHAIN_TILE, MAX_CHAIN_WARPS, MAX_SLOTS, NO_SLOT
    bint is_rare(int formula, int spread)
    struct Route:
        unsigned char x, v, old, saved, is_stored, only_forwards
    struct Chain:
        Batch batch
        Route routes[MAX_BATCHED]
        int slot_count, input_count
        unsigned broadcasts
        const float* inputs[MAX_SLOTS]
        unsigned char input_slots[MAX_SLOTS]

cdef extern from "matrix/reductions.h":
    enum Reducer:
        SUM, SUM_OF_SQUARES, SUM_OF_MAGNITUDES, SUM_OF_PRODUCTS, LARGEST, SMALLEST, LARGEST_OR_NAN, SMALLEST_OR_NAN
        REDUCER_COUNT
    enum Outcome:
        FLOAT_VALUE, FLOAT_INDEX, EXACT
    struct Reduction:
        const float* x
        const float* y
        void* out
        i64 count, length, across, along
        float scale, keep
        int outcome, team
        i64 splits, chunk
        void* partials

cdef extern from "matrix/blocks.h":
    struct Block:
        const float* source
        float* to
        i64 source_pitch, to_pitch, rows, columns
        int transpose
    struct Gemm:
        const float* a
        const float* b
        float* c
        i64 m, n, k, a_pitch, b_pitch, c_pitch, count, a_step, b_step, c_step
        float alpha, beta
        int transpose_a, transpose_b, tf32

cdef extern from "norm/local_norm.h":
    enum NormPass:
        ACROSS_FORWARD, ACROSS_BACKWARD, FORWARD, WINDOW_TERMS, BACKWARD, PASS_COUNT
    struct Source:
        const float* data
        u64 texture
    struct LocalNorm:
        Source x, m, g, known_denominators
        float* out
        float* denominators
        i64 maps, height, width, run
        int size_y, size_x, blocked, kind
        float add_scale, power, min_div

cdef extern from "routines/routine.h":
    enum:
        MAX_WORDS
    struct Call:
        i64 rows, columns, cost, team_size
        u64 words[MAX_WORDS]
