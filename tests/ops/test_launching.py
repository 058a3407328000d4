import numpy as np
import pytest
from engines import assert_matches, each_type, run

from cudamat.ops.epilogue import PLAIN
from cudamat.ops.images import images
from cudamat.ops.launching import image_launch
from cudamat.ops.matmul import matmul
from cudamat.runtime.dtypes import FLOAT32
from cudamat.runtime.kernel import specialize


def test_a_loop_that_is_not_registered_is_refused_by_name(cpu):
    x = images(cpu, (1, 1, 1, 1), FLOAT32)
    with pytest.raises(LookupError, match="No CPU loop is registered as missing"):
        image_launch("missing", [x], x, PLAIN, {})


def test_numpy_scalars_specialize_a_kernel_as_python_numbers_do():
    given = specialize("copy_block", A=np.float32(0.5), B=np.float64(0.1), C=np.int64(3), D=np.True_)
    assert given == specialize("copy_block", A=0.5, B=0.1, C=3, D=True)


@each_type
def test_numpy_scalars_reach_a_launch(engine, rng):
    (x, values), out = engine.random(rng, (1, 1, 3, 3)), engine.poisoned((1, 1, 3, 3))
    run(matmul(x, x, out, np.int64(1), (np.True_, np.False_)))
    assert_matches(out, values.swapaxes(2, 3) @ values)
