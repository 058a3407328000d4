# Losses and metrics.

cdef extern from "loss/loss.hpp" nogil:
    struct Scoring:
        int units
        bint softmax, labelled
        int loss, metric
        float gradient_scale, smoothing
        int top_k
        float margin

    void cpu_score "cpu::score"(Images, const float*, float*, float*, double*, Scoring) except +


def score(x, targets, y, gradient, totals, scoring):
    cdef Images cases = images_of(x)
    cdef Scoring how
    how.units = cases.height * cases.width * cases.channels
    how.softmax, how.labelled, how.loss, how.metric, how.gradient_scale, how.smoothing, how.top_k = scoring[:-1]
    how.margin = scoring.margin
    cpu_score(cases, floats(targets), floats(y), floats(gradient), <double*>floats(totals), how)
