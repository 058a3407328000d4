# Builds the operands of images.hpp from buffers, epilogues and windows.

cdef extern from "common/images.hpp" nogil:
    cppclass Images:
        float* data
        int count, height, width, channels
        i64 pixels()
    cppclass Output(Images):
        float scale, slope, drop_scale, keep_prob, backward_slope
        const float* bias
        const float* addend
        const float* residual
        const float* saved
        const float* saved_table
        Images multiplier, broadcast_addend
        i64 bias_size
        int activation, backward_activation
        unsigned drop_threshold
        u64 key, step
    struct Window:
        int height, width, stride_y, stride_x, pad_y, pad_x, pad_bottom, pad_right, dilation_y, dilation_x


cdef float* floats(Buffer buffer) except? NULL:
    return <float*>(NULL if buffer is None else buffer.pointer())


cdef u64 counter(Buffer step) except? 0:
    return (<u64*>step.pointer())[0]


cdef describe(Images* images, buffer):
    """Takes a buffer, or just the shape of images that are not stored."""
    cdef bint is_stored = isinstance(buffer, Buffer)
    images.data = floats(buffer if is_stored else None)
    images.count, images.height, images.width, images.channels = buffer.shape if is_stored else buffer


cdef Images images_of(buffer) except *:
    cdef Images images
    describe(&images, buffer)
    return images


cdef Output output_of(buffer, epilogue) except *:
    cdef Output out
    describe(&out, buffer)
    out.scale, bias, multiplier, addend, out.activation, out.slope, dropout, residual, backward = epilogue[:9]
    out.bias, out.bias_size, out.residual = floats(bias), bias.length if bias else 0, floats(residual)
    out.addend = out.multiplier.data = out.broadcast_addend.data = NULL
    if multiplier:
        describe(&out.multiplier, multiplier)
    if addend and addend.length < out.pixels() * out.channels:
        describe(&out.broadcast_addend, addend)
    elif addend:
        out.addend = floats(addend)
    out.drop_threshold, out.backward_activation = 0, 0
    if dropout:
        out.drop_threshold, out.drop_scale = dropout.threshold, 1 / (1 - dropout.probability)
        out.key, out.step = dropout.key, counter(dropout.step)
    if backward:
        out.backward_activation, out.saved, out.keep_prob = backward.activation, floats(backward.operand), backward.keep_fraction
        out.backward_slope, out.saved_table = backward.slope, floats(backward.table)
    return out


cdef Window window_of(window) except *:
    cdef Window result
    (result.height, result.width), (result.stride_y, result.stride_x), (result.pad_y, result.pad_x) = window[:3]
    result.pad_bottom, result.pad_right = window.padding_after
    result.dilation_y, result.dilation_x = window.dilation
    return result


cdef fill_words(void* words, Py_ssize_t size, fields):
    """Fills a struct of i64s and pointers from integers and buffers, as a kernel's argument is filled."""
    if 8 * len(fields) != size:
        raise TypeError(f"{len(fields)} fields do not make a struct of {size} bytes.")
    for i, field in enumerate(fields):
        (<i64*>words)[i] = <i64>floats(field) if field is None or isinstance(field, Buffer) else field
