"""Each edge type in float64, from its definition, in the layouts of files. States are (cases, t, channels, y, x).

Each gives its result, and a function from that result's gradient to the gradient of its source and of any weights.
"""

import numpy as np

YUV = np.array([[0.2126, 0.7152, 0.0722], [-0.09991, -0.33609, 0.436], [0.615, -0.55861, -0.05639]])


def geometry(edge):
    """Kernel, stride and padding, each for t, y and x."""

    def along(field, axis):
        return getattr(edge, f"{field}_{axis}" if edge.HasField(f"{field}_{axis}") else field)

    in_time = edge.kernel_size_t if edge.HasField("kernel_size_t") else 1, edge.stride_t, edge.padding_t
    fields = "kernel_size", "stride", "padding"
    return [(t, along(field, "y"), along(field, "x")) for t, field in zip(in_time, fields, strict=True)]


def windows(x, kernel, stride, padding, outside):
    """(cases, t, y, x, kt, channels, ky, kx), and the function that adds such an array back into a state."""
    numbers = np.arange(x[0].size).reshape(x.shape[1:]).transpose(1, 0, 2, 3)
    numbers = np.pad(numbers, [(0, 0), *((size, size) for size in padding)], constant_values=-1)
    places = np.lib.stride_tricks.sliding_window_view(numbers, kernel, (1, 2, 3))
    places = places[:, :: stride[0], :: stride[1], :: stride[2]].transpose(1, 2, 3, 4, 0, 5, 6)
    rows = np.concatenate([x.reshape(len(x), -1), np.full((len(x), 1), outside)], 1)

    def add_back(terms):
        total = np.zeros_like(rows)
        np.add.at(total, (slice(None), places), terms)
        return total[:, :-1].reshape(x.shape)

    return rows[:, places], add_back


def weighted(kind, edge, x, filters, weight_of):
    """Without the bias. `weight_of(shape, fan_in)` gives the stored matrix."""
    plain = (1, 1, 1), (0, 0, 0)
    window = {"FC": ((x.shape[1], *x.shape[3:]), *plain), "CONV_ONETOONE": ((1, 1, 1), *plain)}.get(kind)
    met, add_back = windows(x, *window or geometry(edge), 0.0)
    patches = met.reshape(*met.shape[:4], -1)
    shape, axes = ((*patches.shape[2:], filters), "yxkf") if kind == "LOCAL" else ((patches.shape[4], filters), "kf")
    weight = weight_of((np.prod(shape[:-1]), filters), shape[-2]).reshape(shape)

    if kind == "ADDER":
        gaps = patches[..., None] - weight

        def surrogates(dy):
            dx = add_back(np.einsum("ntfyx,ntyxkf->ntyxk", dy, np.clip(-gaps, -1, 1)).reshape(met.shape))
            return dx, np.einsum("ntfyx,ntyxkf->kf", dy, gaps)

        return -np.einsum("ntyxkf->ntfyx", abs(gaps)), surrogates

    def backward(dy):
        dx = add_back(np.einsum(f"ntfyx,{axes}->ntyxk", dy, weight).reshape(met.shape))
        return dx, np.einsum(f"ntfyx,ntyxk->{axes}", dy, patches).reshape(-1, filters)

    return np.einsum(f"ntyxk,{axes}->ntfyx", patches, weight), backward


def pool(x, kernel, stride, padding, share_of):
    """`share_of` takes windows whose taps are on the last axis, and NaN outside the image."""
    kernel = [size if size > 0 else whole for size, whole in zip(kernel, (x.shape[1], *x.shape[3:]), strict=True)]
    met, add_back = windows(x, kernel, stride, padding, np.nan)
    met = met.transpose(0, 1, 5, 2, 3, 4, 6, 7)
    y, shares = share_of(met.reshape(*met.shape[:5], -1))
    return y, lambda dy: add_back((shares * dy[..., None]).reshape(met.shape).transpose(0, 1, 3, 4, 5, 2, 6, 7))


def average(taps):
    is_real = ~np.isnan(taps)
    return np.nanmean(taps, -1), is_real / is_real.sum(-1, keepdims=True)


def every_maximum(taps):
    return np.nanmax(taps, -1), taps == np.nanmax(taps, -1, keepdims=True)


def first_maximum(taps):
    return np.nanmax(taps, -1), np.arange(taps.shape[-1]) == np.nanargmax(taps, -1)[..., None]


def mix(matrix, x):
    return np.einsum("ji,ntiyx->ntjyx", matrix, x)


def response_norm(edge, x):
    size = int(np.float32(edge.frac_of_filters_response_norm) * np.float32(x.shape[2]))
    j, i = np.ogrid[: x.shape[2], : x.shape[2]]
    first = j // size * size if edge.response_norm_in_blocks else j - size // 2
    near, power = edge.add_scale * ((first <= i) & (i < first + size)), edge.pow_scale
    base = 1 + mix(near, x**2)
    return x * base**-power, lambda dy: dy * base**-power - 2 * power * x * mix(near.T, dy * x * base ** (-power - 1))


def unweighted(kind, edge, x, first_only):
    factor = edge.sample_factor
    block = (1, factor, factor), (1, factor, factor), (0, 0, 0)
    match kind:
        case "IDENTITY":
            return x, lambda dy: dy
        case "RGBTOYUV":
            return mix(YUV, x), lambda dy: mix(YUV.T, dy)
        case "RESPONSE_NORM":
            return response_norm(edge, x)
        case "UPSAMPLE":
            return x.repeat(factor, 3).repeat(factor, 4), lambda dy: pool(dy, *block, average)[0] * factor**2
        case "DOWNSAMPLE":
            return pool(x, *block, average)
        case "AVERAGE_POOL":
            return pool(x, *geometry(edge), average)
    return pool(x, *geometry(edge), first_maximum if first_only or edge.first_maximum_only else every_maximum)
