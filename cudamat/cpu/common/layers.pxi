# The image ops without weights.

from libcpp.vector cimport vector

cdef extern from "common/layers.hpp" nogil:
    struct Normalisation:
        int kind "pass"
        bint standard
        float count, epsilon, kept, gradient_scale
    struct ChannelInputs:
        const float* of[4]
    struct ChannelOutputs:
        float* table
        float* first
        float* second
    struct Piece "cpu::Piece":
        const float* source
        int source_channels, first, count
    struct Rearrangement:
        int move, h, w, pitch, p, q, run, frames, stacks, size, stride, padding
    struct GaussianDropout:
        float deviation, limit
        u64 key, step

    void cpu_rearrange "cpu::rearrange"(Rearrangement, const float*, const Output&) except +
    void cpu_gaussian_dropout "cpu::gaussian_dropout"(GaussianDropout, const float*, const float*, const Output&) except +
    void cpu_batch_norm_finalize "cpu::batch_norm_finalize"(
        Normalisation, Images, const float*, ChannelInputs, ChannelOutputs) except +
    void cpu_affine "cpu::affine"(const float*, const float*, const float*, const Output&) except +
    void cpu_assemble "cpu::assemble"(const vector[Piece]&, const Output&) except +
    void cpu_pool_forward "cpu::pool_forward"(Images, const Output&, Window, int) except +
    void cpu_pool_backward "cpu::pool_backward"(Images, const float*, const float*, const Output&, Window, int) except +
    void cpu_response_norm "cpu::response_norm"(const float*, const float*, const Output&, int, float, float, bint) except +
    void cpu_pointwise "cpu::pointwise"(const float*, const Output&) except +


def pool_forward(x, y, window, int kind, epilogue):
    cdef Images source = images_of(x)
    cdef Output out = output_of(y, epilogue)
    cdef Window geometry = window_of(window)
    with nogil:
        cpu_pool_forward(source, out, geometry, kind)


def pool_backward(dy, x, y, dx, window, int kind, epilogue):
    cdef Images gradient = images_of(dy)
    cdef float* inputs = floats(x)
    cdef float* maxima = floats(y)
    cdef Output out = output_of(dx, epilogue)
    cdef Window geometry = window_of(window)
    with nogil:
        cpu_pool_backward(gradient, inputs, maxima, out, geometry, kind)


def response_norm(x, dy, result, norm, epilogue):
    cdef float* inputs = floats(x)
    cdef float* gradient = floats(dy)
    cdef Output out = output_of(result, epilogue)
    cdef int size = norm.size
    cdef float add_scale = norm.add_scale, power = norm.power
    cdef bint blocked = norm.blocked
    with nogil:
        cpu_response_norm(inputs, gradient, out, size, add_scale, power, blocked)


def pointwise(x, result, epilogue):
    cdef float* inputs = floats(x)
    cdef Output out = output_of(result, epilogue)
    with nogil:
        cpu_pointwise(inputs, out)


def batch_norm_finalize(normalisation, x, dy, inputs, outputs):
    cdef Normalisation how
    how.kind, how.standard, how.count, how.epsilon, how.kept, how.gradient_scale = normalisation
    cdef Images source = images_of(x or outputs[0])
    source.data = floats(x)
    cdef float* gradient = floats(dy)
    cdef ChannelInputs known
    for i in range(4):
        known.of[i] = floats(inputs[i])
    cdef ChannelOutputs made
    made.table, made.first, made.second = floats(outputs[0]), floats(outputs[1]), floats(outputs[2])
    with nogil:
        cpu_batch_norm_finalize(how, source, gradient, known, made)


def affine(x, second, table, result, epilogue):
    cdef float* inputs = floats(x)
    cdef float* seconds = floats(second)
    cdef float* coefficients = floats(table)
    cdef Output out = output_of(result, epilogue)
    with nogil:
        cpu_affine(inputs, seconds, coefficients, out)


def assemble(pieces, result, epilogue):
    cdef vector[Piece] runs
    cdef Piece run
    for source, first, count in pieces:
        run.source, run.source_channels = floats(source), source.pitch if source else 0
        run.first, run.count = first, count
        runs.push_back(run)
    cdef Output out = output_of(result, epilogue)
    with nogil:
        cpu_assemble(runs, out)


def rearrange(Rearrangement how, x, result, epilogue):
    cdef float* inputs = floats(x)
    cdef Output out = output_of(result, epilogue)
    with nogil:
        cpu_rearrange(how, inputs, out)


def gaussian_dropout(x, dy, result, dropout, epilogue):
    cdef GaussianDropout how
    how.deviation, how.limit, how.key, how.step = dropout.deviation, dropout.limit, dropout.key, counter(dropout.step)
    cdef float* inputs = floats(x)
    cdef float* gradient = floats(dy)
    cdef Output out = output_of(result, epilogue)
    with nogil:
        cpu_gaussian_dropout(how, inputs, gradient, out)
