# Batches, losses and the optimizer.

cdef extern from "common/step.hpp" nogil:
    struct Cropping:
        int channels, stored_height, stored_width, height, width
        bint translate, flip
        int padding, views
    struct Sight:
        float start, stride, size
    struct FieldsOfView:
        int rows, columns
        Sight y, x
        float unit
    struct Scoring:
        int units
        bint softmax, labelled
        int loss, metric
        float gradient_scale, smoothing
        int top_k
        float margin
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
        const float* noise
        int noisy_colours
    struct Parameters "cpu::Parameters":
        const float* gradients
        const float* pulls
        float* weights
        float* velocities
        float* histories
    struct Lbfgs:
        pass
    struct SharedPrior:
        pass
    cppclass GradientNorms:
        void settle()

    void cpu_one_hot "cpu::one_hot"(const float*, const Output&) except +
    void cpu_gradient_squares "cpu::gradient_squares"(const Span*, i64, const float*, double*) except +
    void cpu_box_targets "cpu::box_targets"(
        const float*, int, const int*, Cropping, u64, u64, int, FieldsOfView, Images
    )
    void cpu_lbfgs_direction "cpu::lbfgs_direction"(Lbfgs, const Rule*, const Pace*) except +
    void cpu_pull_together "cpu::pull_together"(SharedPrior) except +
    void cpu_gather_batch "cpu::gather_batch"(Rows, const int*, Cropping, u64, u64, int, const Output&) except +
    void cpu_score "cpu::score"(Images, const float*, float*, float*, double*, Scoring) except +
    void cpu_update_weights "cpu::update_weights"(const Span*, i64, const Rule*, const Pace*, Parameters, bint) except +


cdef const int* this_steps_order(source) except NULL:
    lines, cases = source.order.shape
    return <int*>floats(source.order) + <i64>(counter(source.step) // source.repeats % lines * cases)


def gather_batch(source, bint per_channel, result, epilogue):
    cdef Output out = output_of(result, epilogue)
    cdef u64 key = source.key, step = counter(source.step)
    cdef const int* order = this_steps_order(source)
    cdef int first_case = source.first_case
    cdef Rows rows
    rows.data, rows.are_bytes, rows.per_channel = floats(source.rows), source.rows.dtype.itemsize == 1, per_channel
    rows.mean, rows.deviation = floats(source.mean), floats(source.deviation)
    rows.noise, rows.noisy_colours = floats(source.noise), source.noise.shape[0] if source.noise else 0
    cdef Cropping how = source.cropping._asdict()
    with nogil:
        cpu_gather_batch(rows, order, how, key, step, first_case, out)


def box_targets(source, fields, out):
    cdef FieldsOfView sights = fields._replace(y=fields.y._asdict(), x=fields.x._asdict())._asdict()
    cdef Cropping how = source.cropping._asdict()
    cdef const int* order = this_steps_order(source)
    cdef int count = source.rows.shape[1] // 4
    cdef u64 key = source.key, step = counter(source.step)
    cpu_box_targets(floats(source.rows), count, order, how, key, step, source.first_case, sights, images_of(out))


def one_hot(indices, result, epilogue):
    cpu_one_hot(floats(indices), output_of(result, epilogue))


def count_step(Buffer step):
    (<i64*>step.pointer())[0] += 1


def score(x, targets, y, gradient, totals, scoring):
    cdef Images cases = images_of(x)
    cdef Scoring how
    how.units = cases.height * cases.width * cases.channels
    how.softmax, how.labelled, how.loss, how.metric, how.gradient_scale, how.smoothing, how.top_k = scoring[:-1]
    how.margin = scoring.margin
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


def gradient_squares(spans, gradients, squares):
    cpu_gradient_squares(<Span*>floats(spans), spans.shape[0], floats(gradients), <double*>floats(squares))


def gradient_scales(fields):
    cdef GradientNorms norms
    fill_words(&norms, sizeof(norms), fields)
    norms.settle()


def lbfgs_direction(fields, rule, pace):
    cdef Lbfgs lbfgs
    fill_words(&lbfgs, sizeof(lbfgs), fields)
    cpu_lbfgs_direction(lbfgs, <Rule*>floats(rule), <Pace*>floats(pace))


def pull_together(fields):
    cdef SharedPrior prior
    fill_words(&prior, sizeof(prior), fields)
    cpu_pull_together(prior)


def update_weights(
    Buffer spans, Buffer rules, Buffer paces, gradients, weights, velocities, histories, rounded, pulls, bint look_ahead
):
    cdef Parameters state
    state.gradients, state.pulls, state.weights = floats(gradients), floats(pulls), floats(weights)
    state.velocities, state.histories = floats(velocities), floats(histories)
    cpu_update_weights(<Span*>spans.pointer(), spans.shape[0], <Rule*>rules.pointer(),
                          <Pace*>paces.pointer(), state, look_ahead)
