# Convolution.

cdef extern from "conv/conv.hpp" nogil:
    struct Local:
        int samples, h, w, channels, p, q, filters, r, s, stride_y, stride_x, pad_y, pad_x, x_pitch, y_pitch, filter_pitch
    cppclass AdderCorrection:
        void correct(i64, int, float)

    void cpu_adder_forward "cpu::adder_forward"(Images, Images, const Output&, Window) except +
    void cpu_adder_input_gradient "cpu::adder_input_gradient"(
        const float*, Images, Images, const Output&, Window) except +
    void cpu_local "cpu::local"(int, Local, const float*, const float*, const Output&) except +
    void cpu_conv_forward "cpu::conv_forward"(Images, Images, const Output&, Window) except +
    void cpu_conv_input_gradient "cpu::conv_input_gradient"(Images, Images, const Output&, Window) except +
    void cpu_conv_weight_gradient "cpu::conv_weight_gradient"(Images, Images, const Output&, Window) except +
    void cpu_bias_gradient "cpu::bias_gradient"(Images, const Output&) except +

cdef extern from "conv/packed_conv.hpp" nogil:
    i64 packed_size "packed::size"(Images, int, int) except +
    void packed_pack "packed::pack"(Images, int, int, float*) except +
    cppclass Stage "packed::Stage":
        Images x
        const float* packed
        int groups, method
        Output y
        Window window
        const float* gate
        float* line_sums
    cppclass Job "packed::Job":
        void call "operator()"() except +
    Job packed_job "packed::job"(const Stage&) except +
    Job packed_chain "packed::chain"(const vector[Stage]&) except +

cdef extern from "common/vectors.hpp":
    int lane_limit
    int lanes_of_processor()

ctypedef void (*ConvPass)(Images, Images, const Output&, Window) except + nogil


def limit_vector_lanes(int lanes):
    """Limits the loops to vectors of `lanes` floats, for tests. Returns whether the processor has such vectors."""
    global lane_limit
    lane_limit = max(lanes, 1)
    return lanes <= lanes_of_processor()


cdef run_pass(ConvPass loop, first, second, result, window, epilogue):
    cdef Images a = images_of(first), b = images_of(second)
    cdef Output out = output_of(result, epilogue)
    cdef Window geometry = window_of(window)
    with nogil:
        loop(a, b, out, geometry)


def conv_forward(x, filters, y, window, epilogue):
    with serial_blas():
        run_pass(cpu_conv_forward, x, filters, y, window, epilogue)


def packed_length(filters, int groups, int method):
    cdef Images shape
    shape.count, shape.height, shape.width, shape.channels = filters.shape
    return packed_size(shape, groups, method)


def pack_filters(filters, int groups, int method, packed):
    cdef Images weights = images_of(filters)
    cdef float* panels = floats(packed)
    with nogil:
        packed_pack(weights, groups, method, panels)


cdef Stage stage_of(tuple arguments) except *:
    x, packed, groups, y, window, epilogue, gate, line_sums, method = arguments
    cdef Stage stage
    stage.x, stage.packed, stage.groups, stage.method = images_of(x), floats(packed), groups, method
    stage.y, stage.window = output_of(y, epilogue), window_of(window)
    stage.gate, stage.line_sums = floats(gate), floats(line_sums)
    return stage


cdef class PackedConvolutions:
    """Runs one convolution or a chain. It takes the same stages on every call, and plans their work on the first.

    A stage has the fields of `Stage` in ops/conv_packed.py, with shapes in place of the results between stages.
    """

    cdef Job job
    cdef bint is_planned
    cdef readonly str __name__

    def __init__(self, str name):
        self.__name__ = name

    def __call__(self, *stages):
        cdef vector[Stage] described
        if not self.is_planned:
            for stage in stages:
                described.push_back(stage_of(tuple(stage)))
            self.job = packed_chain(described) if described.size() > 1 else packed_job(described[0])
            self.is_planned = not any(stage.epilogue.dropout for stage in stages)  # Dropout changes with each step.
        with nogil:
            self.job.call()


def conv_input_gradient(dy, filters, dx, window, epilogue):
    with serial_blas():
        run_pass(cpu_conv_input_gradient, dy, filters, dx, window, epilogue)


def conv_weight_gradient(x, dy, dw, window, epilogue):
    with serial_blas():
        run_pass(cpu_conv_weight_gradient, x, dy, dw, window, epilogue)


def local(int kind, layer, first, second, result, epilogue):
    cdef Local sizes = layer._asdict()
    cdef float* firsts = floats(first)
    cdef float* seconds = floats(second)
    cdef Output out = output_of(result, epilogue)
    with nogil:
        cpu_local(kind, sizes, firsts, seconds, out)


def bias_gradient(dy, db, epilogue):
    cdef Images gradient = images_of(dy)
    cdef Output out = output_of(db, epilogue)
    with nogil:
        cpu_bias_gradient(gradient, out)


def adder_forward(x, filters, y, window, epilogue):
    run_pass(cpu_adder_forward, x, filters, y, window, epilogue)


def adder_input_gradient(x, dy, filters, dx, window, epilogue):
    cdef float* inputs = floats(x)
    cdef Images gradient = images_of(dy), weights = images_of(filters)
    cdef Output out = output_of(dx, epilogue)
    cdef Window geometry = window_of(window)
    with nogil:
        cpu_adder_input_gradient(inputs, gradient, weights, out, geometry)


def adder_correction(fields, float scale):
    cdef AdderCorrection correction
    fill_words(&correction, sizeof(correction), fields)
    cdef int filter, tap, taps = fields[-1].shape[1] * fields[-1].shape[2]
    for filter in range(fields[-1].shape[0]):
        for tap in range(taps):
            correction.correct(filter, tap, scale)
