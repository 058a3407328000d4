from collections.abc import Callable

def set_thread_count(count: int) -> None: ...

# The arguments of each are those that its op in `cudamat.ops` gives its HostLaunch.
advance_schedules: Callable[..., None]
bias_gradient: Callable[..., None]
conv_forward: Callable[..., None]
conv_input_gradient: Callable[..., None]
conv_weight_gradient: Callable[..., None]
count_step: Callable[..., None]
gather_batch: Callable[..., None]
pointwise: Callable[..., None]
pool_backward: Callable[..., None]
pool_forward: Callable[..., None]
response_norm: Callable[..., None]
score: Callable[..., None]
update_weights: Callable[..., None]
