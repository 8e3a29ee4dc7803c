import pytest


@pytest.fixture(params=[".onnx", ".tflite"])
def path(request, tmp_path):
    """A file in each format that has a runtime here."""
    return tmp_path / f"model{request.param}"
