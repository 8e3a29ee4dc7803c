"""Published models, unmodified, frame by frame with their state fed back."""

import numpy as np
import pytest

import relayish as ry
from tests.compare import assert_same
from tests.formats.from_onnx.models import THOROUGH, session

TOLERANCE = 1e-4
SILERO = [("silero_vad.onnx", "probs"), ("silero_vad_6.2.3.onnx", "probs_623")]
runners = pytest.mark.parametrize("runner", [ry.interpret, ry.compile])


@runners
@pytest.mark.parametrize(("file", "key"), SILERO)
def test_silero(assets, runner, file, key):
    run = runner(ry.load(assets / "models/silero" / file))
    expected = np.load(assets / "models/silero/expected.npz")
    state, found = np.zeros((2, 1, 128), np.float32), []
    for frame in expected["frames"]:
        probability, state = run(input=frame.reshape(1, -1), state=state, sr=16000)
        found.append(probability.item())
    np.testing.assert_allclose(found, expected[key].ravel(), rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("file", [file for file, _ in SILERO])
def test_silero_at_8_khz_on_a_batch(assets, normal, file):
    path = assets / "models/silero" / file
    feed = {"input": normal(3, 288) / 10, "state": normal(2, 3, 128), "sr": np.array(8000)}
    expected = tuple(session(path).run(None, feed))
    assert_same(ry.interpret(ry.load(path))(**feed), expected, TOLERANCE)


@runners
@pytest.mark.parametrize(("number", "width"), [(1, 257), (2, 512)])
def test_dtln(assets, normal, runner, number, width):
    path = assets / f"models/dtln/model_{number}.onnx"
    module, peer = ry.load(path), session(path)
    run, ours = runner(module), np.zeros((1, 2, 128, 2), np.float32)
    theirs = ours
    for frame in np.abs(normal(20, 1, 1, width)):
        y, ours = run(frame, ours)
        expected, theirs = peer.run(None, dict(zip(module.inputs, (frame, theirs), strict=True)))
        assert_same((y, ours), (expected, theirs), TOLERANCE)


@runners
def test_gtcrn(assets, runner):
    module = ry.load(assets / "models/gtcrn/gtcrn.onnx")
    expected = np.load(assets / "models/gtcrn/expected.npz")
    spec, enhanced = expected["spec"], expected["enh"]
    caches = [
        np.zeros(shape, np.float32)
        for shape in ((2, 1, 16, 16, 33), (2, 3, 1, 1, 16), (2, 1, 33, 16))
    ]
    run = runner(module)
    for t in range(spec.shape[2] if THOROUGH or runner is ry.compile else 12):
        frame, *caches = run(spec[:, :, t : t + 1], *caches)
        assert_same(frame, enhanced[:, :, t : t + 1], TOLERANCE)
