"""Published one-step models, streamed, against onnxruntime called once for each frame."""

import os

import numpy as np
import onnxruntime
import pytest

import relayish as ry

THOROUGH = bool(os.environ.get("RELAYISH_THOROUGH"))


def compare(path, frames, state, backend, **steady):
    """The first input takes the frames, and each later one is fed by the output at its position."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session, model = onnxruntime.InferenceSession(path, options), ry.load(path)
    name, *carried = model.inputs[: 1 + len(state)]
    outputs = [output.name for output in session.get_outputs()]
    expected, final = [], state
    for frame in frames:
        feeds = {name: frame, **dict(zip(carried, final, strict=True)), **steady}
        y, *final = session.run(None, feeds)
        expected.append(y)

    run = backend(ry.stream(model, state=dict(zip(carried, outputs[1:], strict=True))))
    cut = len(frames) // 3
    first, *middle = run(frames[:cut], *state, **steady)
    rest, *last = run(frames[cut:], *middle, **steady)
    np.testing.assert_allclose(np.concatenate([first, rest]), expected, atol=1e-4)
    for ours, theirs in zip(last, final, strict=True):
        # A cell state adds up without bound, so its error is measured against its largest element.
        np.testing.assert_allclose(ours, theirs, atol=1e-4 * max(np.abs(theirs).max(), 1))
    return run


@pytest.mark.parametrize("file", ["silero_vad.onnx", "silero_vad_6.2.3.onnx"])
def test_sileros_front_end_is_batched_over_frames(assets, file):
    folder = assets / "models/silero"
    frames = np.load(folder / "expected.npz")["frames"].reshape(-1, 1, 576)
    state = [np.zeros((2, 1, 128), np.float32)]
    run = compare(folder / file, frames, state, ry.compile, sr=np.array(16_000))
    notes = str(run.explain()).splitlines()
    pairs = zip(notes, notes[1:], strict=False)
    front = [note for node, note in pairs if "stft/Conv`" in node or "reparam_conv/Conv`" in node]
    assert len(front) >= 5 and all("and batched" in note for note in front)


@pytest.mark.parametrize(("file", "width"), [("model_1.onnx", 257), ("model_2.onnx", 512)])
def test_dtln(assets, normal, file, width):
    frames, state = np.abs(normal(12, 1, 1, width)), [np.zeros((1, 2, 128, 2), np.float32)]
    compare(assets / "models/dtln" / file, frames, state, ry.compile if THOROUGH else ry.interpret)


def test_gtcrn(assets):
    folder = assets / "models/gtcrn"
    frames = np.moveaxis(np.load(folder / "expected.npz")["spec"], 2, 0)[:3, :, :, None]
    caches = onnxruntime.InferenceSession(folder / "gtcrn.onnx").get_inputs()[1:]
    state = [np.zeros(cache.shape, np.float32) for cache in caches]
    backend = ry.compile if THOROUGH else ry.interpret
    compare(folder / "gtcrn.onnx", np.ascontiguousarray(frames), state, backend)
