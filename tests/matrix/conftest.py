import pytest

from cudamat.matrix import storage


@pytest.fixture(autouse=True)
def matrices_on_each_device(device):
    storage.use_device(device)
