import pytest

from cudamat.ops.epilogue import PLAIN
from cudamat.ops.images import images
from cudamat.ops.launching import image_launch
from cudamat.runtime.dtypes import FLOAT32


def test_a_loop_that_is_not_registered_is_refused_by_name(cpu):
    x = images(cpu, (1, 1, 1, 1), FLOAT32)
    with pytest.raises(LookupError, match="No CPU loop is registered as missing"):
        image_launch("missing", [x], x, PLAIN, {})
