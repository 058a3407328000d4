# Batches, losses and the optimizer.

cdef extern from "step.hpp" nogil:
    struct Cropping:
        int channels, stored_height, stored_width, height, width
        bint translate, flip
        int padding
    struct Scoring:
        int units
        bint softmax, labelled
        int loss, metric
        float gradient_scale, smoothing
        int top_k
    struct Rule:
        pass
    struct Pace:
        pass
    struct Span:
        pass
    Pace next_pace(const Rule&, i64&, i64&, const int*, int)
    struct Rows "cpu::Rows":
        const void* data
        bint are_bytes, per_channel
        const float* mean
        const float* deviation
    struct Parameters "cpu::Parameters":
        const float* gradients
        float* weights
        float* velocities
        float* histories

    void cpu_gather_batch "cpu::gather_batch"(Rows, const int*, Cropping, u64, u64, const Output&) except +
    void cpu_score "cpu::score"(Images, const float*, float*, float*, double*, Scoring) except +
    void cpu_update_weights "cpu::update_weights"(const Span*, i64, const Rule*, const Pace*, Parameters, bint) except +


def gather_batch(source, bint per_channel, result, epilogue):
    cdef Output out = output_of(result, epilogue)
    cdef u64 key = source.key, step = counter(source.step)
    cdef const int* order = <int*>floats(source.order) + <i64>(step % source.order.shape[0]) * out.count
    cdef Rows rows
    rows.data, rows.are_bytes, rows.per_channel = floats(source.rows), source.rows.dtype.itemsize == 1, per_channel
    rows.mean, rows.deviation = floats(source.mean), floats(source.deviation)
    cdef Cropping how
    how.channels, how.stored_height, how.stored_width, how.height, how.width = source.cropping[:5]
    how.translate, how.flip, how.padding = source.cropping[5:]
    with nogil:
        cpu_gather_batch(rows, order, how, key, step, out)


def count_step(Buffer step):
    (<i64*>step.pointer())[0] += 1


def score(x, targets, y, gradient, totals, scoring):
    cdef Images cases = images_of(x)
    cdef Scoring how
    how.units = cases.height * cases.width * cases.channels
    how.softmax, how.labelled, how.loss, how.metric, how.gradient_scale, how.smoothing, how.top_k = scoring
    cpu_score(cases, floats(targets), floats(y), floats(gradient), <double*>floats(totals), how)


def advance_schedules(
    Buffer rules, int count, Buffer milestones, int milestone_count, Buffer steps, Buffer adam_steps, Buffer paces
):
    cdef int tensor
    for tensor in range(count):
        (<Pace*>paces.pointer())[tensor] = next_pace(
            (<Rule*>rules.pointer())[tensor],
            (<i64*>steps.pointer())[tensor],
            (<i64*>adam_steps.pointer())[tensor],
            <int*>milestones.pointer() + tensor * milestone_count,
            milestone_count,
        )


def update_weights(
    Buffer spans, Buffer rules, Buffer paces, gradients, weights, velocities, histories, bint look_ahead
):
    cdef Parameters state
    state.gradients, state.weights = floats(gradients), floats(weights)
    state.velocities, state.histories = floats(velocities), floats(histories)
    cpu_update_weights(<Span*>spans.pointer(), spans.shape[0], <Rule*>rules.pointer(),
                          <Pace*>paces.pointer(), state, look_ahead)
