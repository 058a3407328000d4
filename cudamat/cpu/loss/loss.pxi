# Losses and metrics.

cdef extern from "loss/loss.hpp" nogil:
    struct LossConfig:
        int units
        bint softmax, labeled
        int loss, metric
        float gradient_scale, smoothing
        int top_k
        float margin

    void cpu_score "cpu::score"(Images, const float*, float*, float*, double*, LossConfig) except +


def score(x, targets, y, gradient, totals, scoring):
    cdef Images samples = images_of(x)
    cdef LossConfig config
    config.units = samples.height * samples.width * samples.channels
    config.softmax, config.labeled, config.loss, config.metric = scoring[:4]
    config.gradient_scale, config.smoothing, config.top_k, config.margin = scoring[4:]
    cpu_score(samples, floats(targets), floats(y), floats(gradient), <double*>floats(totals), config)
