"""A weight is held once, however many versions, models and imports use it."""

import gc
import tracemalloc

import numpy as np
import pytest

import relayish as ry
from relayish import ops
from relayish.driver.compiled import version_for


def places(run, *args):
    run(*args)
    return {one.ctypes.data for one in version_for(run, args, {}).native().artefact.weights}


def test_versions_and_models_share_their_packed_weights(normal):
    layer, w = ry.function(lambda x, w: x @ w), normal(256, 256)
    run, other = ry.compile(layer, {"w": w}), ry.compile(layer, {"w": w.copy()})
    first = places(run, normal(1, 5, 256))
    assert len(first) == 1
    assert places(run, normal(2, 5, 256)) == places(other, normal(7, 256)) == first


def test_equal_weights_are_packed_once(normal):
    w, x = normal(256, 256), ry.var("x", ry.Tensor["batch", 256])
    module = ry.Module(ry.Function([x], ops.tanh(x @ w) @ w.copy()))
    assert len(places(ry.compile(module), normal(1, 256))) == 1


def test_a_module_s_weights_cannot_be_changed(normal):
    x = ry.var("x", ry.Tensor[256])
    (held,) = ry.Module(ry.Function([x], x @ normal(256, 256))).weights.values()
    with pytest.raises(ValueError, match="read-only"):
        held[0] = 0


def test_a_loaded_model_holds_one_copy_and_never_more_than_two(tmp_path, normal):
    y = x = ry.var("x", ry.Tensor["batch", 1024])
    for _ in range(8):
        y = ops.tanh(ops.dense(y, normal(1024, 1024) / 32))
    ry.save(ry.Module(ry.Function([x], y)), path := tmp_path / "model.rly")
    ry.compile(ry.function(lambda x: x @ x))(normal(2, 2))  # loads the compiler
    tracemalloc.start()
    try:
        run = ry.compile(ry.load(path))
        for batch in (1, 2):
            assert np.isfinite(run(normal(batch, 1024))).all()
        gc.collect()
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 1.2 * path.stat().st_size and peak < 2.2 * path.stat().st_size
