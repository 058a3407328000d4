import pytest

from cudamat.runtime import compiler


@pytest.fixture
def nvrtc():
    try:
        compiler.version()
    except (ImportError, RuntimeError):
        pytest.skip("needs NVRTC, which the extra `nvrtc` installs")
