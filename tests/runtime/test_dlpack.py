import numpy as np

from cudamat.matrix.storage import matrix_on
from cudamat.runtime.dtypes import FLOAT32


def test_numpy_shares_a_matrix_and_may_write_to_it_from_version_2_2_5(cpu):
    matrix = matrix_on(cpu.zeros((6,), FLOAT32), (2, 3))
    shared = np.from_dlpack(matrix)
    matrix.add(2)
    np.testing.assert_array_equal(shared, np.full((2, 3), 2))
    assert shared.flags.writeable == (np.lib.NumpyVersion(np.__version__) >= "2.2.5")
