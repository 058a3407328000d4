# The declarations of loops.hpp.

from cudamat.kernels.arguments cimport Elementwise, Reduction, i64, u64

cdef extern from "loops.hpp" nogil:
    ctypedef void* Sgemm
    int thread_count
    Sgemm sgemm

    cppclass Images:
        float* data
        int count, height, width, channels
    cppclass Output(Images):
        float scale, drop_scale, kept
        const float* bias
        const float* addend
        const float* gate
        i64 bias_size
        int activation, gate_activation
        unsigned drop_threshold
        u64 key, step
    struct Window:
        int height, width, stride_y, stride_x, pad_y, pad_x
    struct Cropping:
        int channels, stored_height, stored_width, height, width
        bint translate, flip
    struct Scoring:
        int units
        bint softmax, labelled
        int loss, metric
        float gradient_scale
    struct Rule:
        pass
    struct Pace:
        pass
    struct Span:
        pass
    Pace pace_at(const Rule&, i64)

cdef extern from "loops.hpp" namespace "cpu" nogil:
    struct Rows:
        const void* data
        bint are_bytes, per_channel
        const float* mean
        const float* deviation
    struct Parameters:
        const float* gradients
        float* weights
        float* velocities
        float* histories

    void conv_forward(Images, const float*, const Output&, Window) except +
    void conv_input_gradient(Images, const float*, const Output&, Window) except +
    void conv_weight_gradient(Images, Images, const Output&, Window) except +
    void bias_gradient(Images, const Output&) except +
    void pool_forward(Images, const Output&, Window, bint) except +
    void pool_backward(Images, const float*, const float*, const Output&, Window, bint) except +
    void response_norm(const float*, const float*, const Output&, int, float, float, bint) except +
    void pointwise(const float*, const Output&) except +
    void gather_batch(Rows, const int*, Cropping, u64, u64, const Output&) except +
    void score(Images, const float*, float*, float*, double*, Scoring) except +
    void update_weights(const Span*, i64, const Rule*, const Pace*, Parameters, bint) except +

    void elementwise(int, int, const Elementwise&) except +
    void reduce(int, const Reduction&) except +
    void random_fill(bint, float*, i64, u64, u64) except +
    void copy_block(const float*, i64, float*, i64, i64, i64, bint) except +
    void gemm(bint, bint, i64, i64, i64, float, const float*, i64, const float*, i64, float, float*) except +
