# Batch norm and response norm.

cdef extern from "norm/norm.hpp" nogil:
    struct BatchNormConfig:
        int kind "pass"
        bint standard
        float count, epsilon, running_decay, gradient_scale
    struct ChannelInputs:
        const float* of[4]
    struct ChannelOutputs:
        float* table
        float* first
        float* second

    void cpu_response_norm "cpu::response_norm"(
        const float*, const float*, const Output&, int, float, float, bint) except +
    void cpu_batch_norm_finalize "cpu::batch_norm_finalize"(
        BatchNormConfig, Images, const float*, ChannelInputs, ChannelOutputs) except +
    void cpu_affine "cpu::affine"(const float*, const float*, const float*, const Output&) except +


def response_norm(x, dy, result, norm, epilogue):
    cdef float* inputs = floats(x)
    cdef float* gradient = floats(dy)
    cdef Output out = output_of(result, epilogue)
    cdef int size = norm.size
    cdef float add_scale = norm.add_scale, power = norm.power
    cdef bint blocked = norm.blocked
    with nogil:
        cpu_response_norm(inputs, gradient, out, size, add_scale, power, blocked)


def batch_norm_finalize(settings, x, dy, inputs, outputs):
    cdef BatchNormConfig config
    config.kind, config.standard, config.count, config.epsilon, config.running_decay, config.gradient_scale = settings
    cdef Images source = images_of(x or outputs[0])
    source.data = floats(x)
    cdef float* gradient = floats(dy)
    cdef ChannelInputs known
    for i in range(4):
        known.of[i] = floats(inputs[i])
    cdef ChannelOutputs made
    made.table, made.first, made.second = floats(outputs[0]), floats(outputs[1]), floats(outputs[2])
    with nogil:
        cpu_batch_norm_finalize(config, source, gradient, known, made)


def affine(x, second, table, result, epilogue):
    cdef float* inputs = floats(x)
    cdef float* seconds = floats(second)
    cdef float* coefficients = floats(table)
    cdef Output out = output_of(result, epilogue)
    with nogil:
        cpu_affine(inputs, seconds, coefficients, out)
