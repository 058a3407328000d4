# Convolution.

cdef extern from "conv.hpp" nogil:
    void cpu_conv_forward "cpu::conv_forward"(Images, Images, const Output&, Window) except +
    void cpu_conv_input_gradient "cpu::conv_input_gradient"(Images, Images, const Output&, Window) except +
    void cpu_conv_weight_gradient "cpu::conv_weight_gradient"(Images, Images, const Output&, Window) except +
    void cpu_bias_gradient "cpu::bias_gradient"(Images, const Output&) except +


def conv_forward(x, filters, y, window, epilogue):
    cdef Images source = images_of(x), weights = images_of(filters)
    cdef Output out = output_of(y, epilogue)
    cdef Window geometry = window_of(window)
    with serial_blas(), nogil:
        cpu_conv_forward(source, weights, out, geometry)


def conv_input_gradient(dy, filters, dx, window, epilogue):
    cdef Images source = images_of(dy), weights = images_of(filters)
    cdef Output out = output_of(dx, epilogue)
    cdef Window geometry = window_of(window)
    with serial_blas(), nogil:
        cpu_conv_input_gradient(source, weights, out, geometry)


def conv_weight_gradient(x, dy, dw, window, epilogue):
    cdef Images source = images_of(x), gradient = images_of(dy)
    cdef Output out = output_of(dw, epilogue)
    cdef Window geometry = window_of(window)
    with serial_blas(), nogil:
        cpu_conv_weight_gradient(source, gradient, out, geometry)


def bias_gradient(dy, db, epilogue):
    cdef Images gradient = images_of(dy)
    cdef Output out = output_of(db, epilogue)
    with nogil:
        cpu_bias_gradient(gradient, out)
