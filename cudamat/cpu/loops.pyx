"""Hands operands to the C++ loops. The ops have checked their shapes already.

Network ops run without the GIL. Matrix ops keep it, so that no other thread can free a matrix under them.
"""

from cpython.pycapsule cimport PyCapsule_GetName, PyCapsule_GetPointer

from cudamat.cpu cimport native
from cudamat.cpu.native cimport Images, Output, Window
from cudamat.kernels.arguments cimport Elementwise, Reduction, i64, u64
from cudamat.runtime.memory cimport Buffer

import os

from cudamat.cpu import threads


def set_thread_count(int count):
    native.thread_count = max(count, 1)


set_thread_count(threads.usable_cores())
if hasattr(os, "register_at_fork"):  # OpenMP's threads do not survive a fork, and waiting for them would hang
    os.register_at_fork(after_in_child=lambda: set_thread_count(1))


cdef serial_blas():
    blas = threads.serial_blas()
    native.sgemm = <native.Sgemm>PyCapsule_GetPointer(blas.sgemm_capsule, PyCapsule_GetName(blas.sgemm_capsule))
    return blas


cdef float* floats(Buffer buffer) except? NULL:
    return <float*>(NULL if buffer is None else buffer.pointer())


cdef u64 counter(Buffer step) except? 0:
    return (<u64*>step.pointer())[0]


cdef describe(Images* images, Buffer buffer):
    images.data = floats(buffer)
    images.count, images.height, images.width, images.channels = buffer.shape


cdef Images images_of(Buffer buffer) except *:
    cdef Images images
    describe(&images, buffer)
    return images


cdef Output output_of(Buffer buffer, epilogue) except *:
    cdef Output out
    describe(&out, buffer)
    out.scale, bias, addend, out.activation, dropout, gate = epilogue
    out.bias, out.bias_size, out.addend = floats(bias), bias.length if bias else 0, floats(addend)
    out.drop_threshold, out.gate_activation = 0, 0
    if dropout:
        out.drop_threshold, out.drop_scale = dropout.threshold, 1 / (1 - dropout.probability)
        out.key, out.step = dropout.key, counter(dropout.step)
    if gate:
        out.gate_activation, out.gate, out.kept = gate.activation, floats(gate.output), gate.kept
    return out


cdef Window window_of(window) except *:
    cdef Window result
    (result.height, result.width), (result.stride_y, result.stride_x), (result.pad_y, result.pad_x) = window
    return result


def conv_forward(x, filters, y, window, epilogue):
    cdef Images source = images_of(x), weights = images_of(filters)
    cdef Output out = output_of(y, epilogue)
    cdef Window geometry = window_of(window)
    with serial_blas(), nogil:
        native.conv_forward(source, weights.data, out, geometry)


def conv_input_gradient(dy, filters, dx, window, epilogue):
    cdef Images source = images_of(dy), weights = images_of(filters)
    cdef Output out = output_of(dx, epilogue)
    cdef Window geometry = window_of(window)
    with serial_blas(), nogil:
        native.conv_input_gradient(source, weights.data, out, geometry)


def conv_weight_gradient(x, dy, dw, window, epilogue):
    cdef Images source = images_of(x), gradient = images_of(dy)
    cdef Output out = output_of(dw, epilogue)
    cdef Window geometry = window_of(window)
    with serial_blas(), nogil:
        native.conv_weight_gradient(source, gradient, out, geometry)


def bias_gradient(dy, db, epilogue):
    cdef Images gradient = images_of(dy)
    cdef Output out = output_of(db, epilogue)
    with nogil:
        native.bias_gradient(gradient, out)


def pool_forward(x, y, window, bint average, epilogue):
    cdef Images source = images_of(x)
    cdef Output out = output_of(y, epilogue)
    cdef Window geometry = window_of(window)
    with nogil:
        native.pool_forward(source, out, geometry, average)


def pool_backward(dy, x, y, dx, window, bint average, epilogue):
    cdef Images gradient = images_of(dy)
    cdef float* inputs = floats(x)
    cdef float* maxima = floats(y)
    cdef Output out = output_of(dx, epilogue)
    cdef Window geometry = window_of(window)
    with nogil:
        native.pool_backward(gradient, inputs, maxima, out, geometry, average)


def response_norm(x, dy, result, norm, epilogue):
    cdef float* inputs = floats(x)
    cdef float* gradient = floats(dy)
    cdef Output out = output_of(result, epilogue)
    cdef int size = norm.size
    cdef float add_scale = norm.add_scale, power = norm.power
    cdef bint blocked = norm.blocked
    with nogil:
        native.response_norm(inputs, gradient, out, size, add_scale, power, blocked)


def pointwise(x, result, epilogue):
    cdef float* inputs = floats(x)
    cdef Output out = output_of(result, epilogue)
    with nogil:
        native.pointwise(inputs, out)


def gather_batch(source, bint per_channel, result, epilogue):
    cdef Output out = output_of(result, epilogue)
    cdef u64 key = source.key, step = counter(source.step)
    cdef const int* order = <int*>floats(source.order) + <i64>(step % source.order.shape[0]) * out.count
    cdef native.Rows rows
    rows.data, rows.are_bytes, rows.per_channel = floats(source.rows), source.rows.dtype.itemsize == 1, per_channel
    rows.mean, rows.deviation = floats(source.mean), floats(source.deviation)
    cdef native.Cropping how
    how.channels, how.stored_height, how.stored_width, how.height, how.width, how.translate, how.flip = source.cropping
    with nogil:
        native.gather_batch(rows, order, how, key, step, out)


def count_step(Buffer step):
    (<i64*>step.pointer())[0] += 1


def score(x, targets, y, gradient, totals, scoring):
    cdef Images cases = images_of(x)
    cdef native.Scoring how
    how.units = cases.height * cases.width * cases.channels
    how.softmax, how.labelled, how.loss, how.metric, how.gradient_scale = scoring
    native.score(cases, floats(targets), floats(y), floats(gradient), <double*>floats(totals), how)


def advance_schedules(Buffer rules, int count, Buffer steps, Buffer paces):
    cdef i64* counters = <i64*>steps.pointer()
    cdef int tensor
    for tensor in range(count):
        (<native.Pace*>paces.pointer())[tensor] = native.pace_at(
            (<native.Rule*>rules.pointer())[tensor], counters[tensor]
        )
        counters[tensor] += 1


def update_weights(
    Buffer spans, Buffer rules, Buffer paces, gradients, weights, velocities, histories, bint look_ahead
):
    cdef native.Parameters state
    state.gradients, state.weights = floats(gradients), floats(weights)
    state.velocities, state.histories = floats(velocities), floats(histories)
    native.update_weights(<native.Span*>spans.pointer(), spans.shape[0], <native.Rule*>rules.pointer(),
                          <native.Pace*>paces.pointer(), state, look_ahead)


cdef elementwise(int formula, int spread, const Elementwise& op):
    native.elementwise(formula, spread, op)


cdef reduce(int reducer, const Reduction& op):
    native.reduce(reducer, op)


cdef random_fill(bint normal, float* out, i64 size, u64 seed, u64 draw):
    native.random_fill(normal, out, size, seed, draw)


cdef copy_block(const float* source, i64 source_pitch, float* to, i64 to_pitch, i64 rows, i64 columns, bint transpose):
    native.copy_block(source, source_pitch, to, to_pitch, rows, columns, transpose)


cdef gemm(bint transpose_a, bint transpose_b, i64 m, i64 n, i64 k, float alpha, const float* a, i64 lda,
          const float* b, i64 ldb, float beta, float* c):
    if max(m, n, k, lda, ldb) >> 31:
        raise ValueError("On the CPU, each side of a product's matrices must be under 2^31.")
    with serial_blas():
        native.gemm(transpose_a, transpose_b, m, n, k, alpha, a, lda, b, ldb, beta, c)
