# The image ops without weights.

cdef extern from "layers.hpp" nogil:
    void cpu_pool_forward "cpu::pool_forward"(Images, const Output&, Window, bint) except +
    void cpu_pool_backward "cpu::pool_backward"(Images, const float*, const float*, const Output&, Window, bint) except +
    void cpu_response_norm "cpu::response_norm"(const float*, const float*, const Output&, int, float, float, bint) except +
    void cpu_pointwise "cpu::pointwise"(const float*, const Output&) except +


def pool_forward(x, y, window, bint average, epilogue):
    cdef Images source = images_of(x)
    cdef Output out = output_of(y, epilogue)
    cdef Window geometry = window_of(window)
    with nogil:
        cpu_pool_forward(source, out, geometry, average)


def pool_backward(dy, x, y, dx, window, bint average, epilogue):
    cdef Images gradient = images_of(dy)
    cdef float* inputs = floats(x)
    cdef float* maxima = floats(y)
    cdef Output out = output_of(dx, epilogue)
    cdef Window geometry = window_of(window)
    with nogil:
        cpu_pool_backward(gradient, inputs, maxima, out, geometry, average)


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
