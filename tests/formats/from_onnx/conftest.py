import itertools

import numpy as np
import onnx
import pytest

import relayish as ry
from tests.compare import assert_same
from tests.formats.from_onnx.models import THOROUGH, by_onnxruntime


@pytest.fixture
def load(tmp_path):
    numbers = itertools.count()

    def load(model):
        onnx.save(model, path := tmp_path / f"model{next(numbers)}.onnx")
        return ry.load(path)

    return load


@pytest.fixture
def agree(load):
    """Each call gives what onnxruntime gives. Returns the results of the last."""

    def agree(model, *calls, native=False):
        module = load(model)
        runs = [ry.interpret(module), *([ry.compile(module)] if native or THOROUGH else [])]
        for args in calls:
            args = [a if isinstance(a, list) else np.asarray(a) for a in args]
            expected = by_onnxruntime(model, args)
            for run in runs:
                results = run(*args)
                assert_same(results if len(expected) > 1 else (results,), expected)
        return expected

    return agree
