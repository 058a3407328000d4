# The optimizer.

cdef extern from "optimizer/optimizer.hpp" nogil:
    struct Rule:
        pass
    struct ScheduledValues:
        pass
    struct Span:
        pass
    struct Lbfgs:
        pass
    struct Rollback:
        pass
    struct SharedPrior:
        pass
    cppclass GradientNorms:
        void compute_scales()
    struct Parameters "cpu::Parameters":
        const float* gradients
        const float* prior_gradients
        float* weights
        float* velocities
        float* histories

    ScheduledValues advance_schedule(const Rule&, i64&, i64&, const int*, int)
    void cpu_gradient_squares "cpu::gradient_squares"(const Span*, i64, const float*, double*) except +
    void cpu_lbfgs_direction "cpu::lbfgs_direction"(Lbfgs, const Rule*, const ScheduledValues*) except +
    void cpu_rollback "cpu::rollback"(Rollback, i64) except +
    void cpu_pull_together "cpu::shared_prior_gradient"(SharedPrior) except +
    void cpu_update_weights "cpu::update_weights"(
        const Span*, i64, const Rule*, const ScheduledValues*, Parameters, bint) except +


def advance_schedules(
    Buffer rules, int count, Buffer milestones, int milestone_count, Buffer steps, Buffer adam_steps, Buffer schedules
):
    cdef int tensor
    for tensor in range(count):
        (<ScheduledValues*>schedules.pointer())[tensor] = advance_schedule(
            (<Rule*>rules.pointer())[tensor],
            (<i64*>steps.pointer())[tensor],
            (<i64*>adam_steps.pointer())[tensor],
            <int*>milestones.pointer() + tensor * milestone_count,
            milestone_count,
        )


def gradient_scales(fields):
    cdef GradientNorms norms
    fill_words(&norms, sizeof(norms), fields)
    norms.compute_scales()


def gradient_squares(spans, gradients, squares):
    cpu_gradient_squares(<Span*>floats(spans), spans.shape[0], floats(gradients), <double*>floats(squares))


def lbfgs_direction(fields, rule, scheduled):
    cdef Lbfgs lbfgs
    fill_words(&lbfgs, sizeof(lbfgs), fields)
    cpu_lbfgs_direction(lbfgs, <Rule*>floats(rule), <ScheduledValues*>floats(scheduled))


def rollback(fields, i64 count):
    cdef Rollback state
    fill_words(&state, sizeof(state), fields)
    cpu_rollback(state, count)


def shared_prior_gradient(fields):
    cdef SharedPrior prior
    fill_words(&prior, sizeof(prior), fields)
    cpu_pull_together(prior)


def update_weights(
    Buffer spans, Buffer rules, Buffer schedules, gradients, weights, velocities, histories, rounded, prior_gradients,
    bint look_ahead
):
    cdef Parameters state
    state.gradients, state.prior_gradients, state.weights = floats(gradients), floats(prior_gradients), floats(weights)
    state.velocities, state.histories = floats(velocities), floats(histories)
    cpu_update_weights(<Span*>spans.pointer(), spans.shape[0], <Rule*>rules.pointer(),
                       <ScheduledValues*>schedules.pointer(), state, look_ahead)
