# Max and average pooling.

cdef extern from "pool/pool.hpp" nogil:
    void cpu_pool_forward "cpu::pool_forward"(Images, const Output&, Window, int) except +
    void cpu_pool_backward "cpu::pool_backward"(Images, const float*, const float*, const Output&, Window, int) except +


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
