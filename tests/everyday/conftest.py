import pytest


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def backbone():
    pytest.importorskip("safetensors.numpy")
    from shapes import pretrained

    return pretrained()
