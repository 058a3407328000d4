# Batch assembly and targets.

cdef extern from "data/data.hpp" nogil:
    struct Cropping:
        int channels, stored_height, stored_width, height, width
        bint translate, flip
        int padding, views
    struct ReceptiveField:
        float start, stride, size
    struct ReceptiveFields:
        int rows, columns
        ReceptiveField y, x
        float unit
    struct Rows "cpu::Rows":
        const void* data
        bint are_bytes, per_channel
        const float* mean
        const float* std_dev
        const float* noise
        int noisy_colors

    void cpu_gather_batch "cpu::gather_batch"(Rows, const int*, Cropping, u64, u64, int, const Output&) except +
    void cpu_box_targets "cpu::box_targets"(
        const float*, int, const int*, Cropping, u64, u64, int, ReceptiveFields, Images
    )
    void cpu_one_hot "cpu::one_hot"(const float*, const Output&) except +


cdef const int* current_order(source) except NULL:
    lines, samples = source.order.shape
    return <int*>floats(source.order) + <i64>(counter(source.step) // source.repeats % lines * samples)


def count_step(Buffer step):
    (<i64*>step.pointer())[0] += 1


def gather_batch(source, bint per_channel, result, epilogue):
    cdef Output out = output_of(result, epilogue)
    cdef u64 key = source.key, step = counter(source.step)
    cdef const int* order = current_order(source)
    cdef int first_sample = source.first_sample
    cdef Rows rows
    rows.data, rows.are_bytes, rows.per_channel = floats(source.rows), source.rows.dtype.itemsize == 1, per_channel
    rows.mean, rows.std_dev = floats(source.mean), floats(source.std)
    rows.noise, rows.noisy_colors = floats(source.noise), source.noise.shape[0] if source.noise else 0
    cdef Cropping config = source.cropping._asdict()
    with nogil:
        cpu_gather_batch(rows, order, config, key, step, first_sample, out)


def box_targets(source, fields, out):
    cdef ReceptiveFields grid = fields._replace(y=fields.y._asdict(), x=fields.x._asdict())._asdict()
    cdef Cropping config = source.cropping._asdict()
    cdef const int* order = current_order(source)
    cdef int count = source.rows.shape[1] // 4
    cdef u64 key = source.key, step = counter(source.step)
    cpu_box_targets(floats(source.rows), count, order, config, key, step, source.first_sample, grid, images_of(out))


def one_hot(indices, result, epilogue):
    cpu_one_hot(floats(indices), output_of(result, epilogue))
