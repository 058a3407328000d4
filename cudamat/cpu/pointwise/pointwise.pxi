# Ops that compute each result from the same pixel of their operands.

cdef extern from "pointwise/pointwise.hpp" nogil:
    struct GaussianDropout:
        float std_dev, limit
        u64 key, step

    void cpu_pointwise "cpu::pointwise"(const float*, const Output&) except +
    void cpu_gaussian_dropout "cpu::gaussian_dropout"(
        GaussianDropout, const float*, const float*, const Output&) except +


def pointwise(x, result, epilogue):
    cdef float* inputs = floats(x)
    cdef Output out = output_of(result, epilogue)
    with nogil:
        cpu_pointwise(inputs, out)


def gaussian_dropout(x, dy, result, dropout, epilogue):
    cdef GaussianDropout config
    config.std_dev, config.limit = dropout.std, dropout.limit
    config.key, config.step = dropout.key, counter(dropout.step)
    cdef float* inputs = floats(x)
    cdef float* gradient = floats(dy)
    cdef Output out = output_of(result, epilogue)
    with nogil:
        cpu_gaussian_dropout(config, inputs, gradient, out)
