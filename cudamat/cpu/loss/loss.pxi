# Losses and metrics.

cdef extern from "loss/loss.hpp" nogil:
    struct LossConfig:
        int units
        bint softmax, labeled
        int loss, metric
        float gradient_scale, smoothing
        int top_k
        float margin
        bint mixed, weighted
    struct Mix:
        pass

    void cpu_score "cpu::score"(
        Images, const float*, float*, float*, double*, LossConfig, const float*, int, const Mix*
    ) except +


def score(x, targets, y, gradient, totals, scoring, weights, mix, loss_scale):
    cdef Images samples = images_of(x)
    cdef LossConfig config
    config.units = samples.height * samples.width * samples.channels
    config.softmax, config.labeled, config.loss, config.metric = scoring[:4]
    config.gradient_scale, config.smoothing, config.top_k, config.margin = scoring[4:]
    if loss_scale is not None:
        config.gradient_scale *= floats(loss_scale)[0]
    config.mixed, config.weighted = mix is not None, weights is not None
    cpu_score(
        samples, floats(targets), floats(y), floats(gradient), <double*>floats(totals), config,
        floats(weights), weights.length if weights else 0, <Mix*>floats(mix)
    )
