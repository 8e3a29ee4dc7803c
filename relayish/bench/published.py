"""The `published` suite: other people's model files, unmodified, beside their own runtimes."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

import relayish as ry
from relayish.bench import cases
from relayish.bench.cases import Case
from relayish.bench.own import arrays
from relayish.diagnostics import error
from relayish.workloads.workload import Seeded

FRAMES, CLIP_FRAMES = 4, 124
_SILERO = ((1, 576), [(2, 1, 128)], [np.array(16000)])
_DTLN = [(1, 2, 128, 2)]
_GTCRN = [(2, 1, 16, 16, 33), (2, 3, 1, 1, 16), (2, 1, 33, 16)]
Shape = tuple[int, ...]
# The file, and then its inputs: a frame's shape, the states' shapes, and constants.
ROWS: tuple[tuple[str, Shape, Sequence[Shape], Sequence[np.ndarray]], ...] = (
    ("silero/silero_vad.onnx", *_SILERO),
    ("silero/silero_vad_6.2.3.onnx", *_SILERO),
    ("dtln/model_1.onnx", (1, 1, 257), _DTLN, []),
    ("dtln/model_2.onnx", (1, 1, 512), _DTLN, []),
    ("gtcrn/gtcrn.onnx", (1, 257, 1, 2), _GTCRN, []),
    ("mnist_lstm/trained_lstm.tflite", (1, 28, 28), [], []),
    ("dtln/model_1.tflite", (1, 1, 257), _DTLN, []),
    ("dtln/model_2.tflite", (1, 1, 512), _DTLN, []),
)
_FILES = [row[0] for row in ROWS]


def folder_of(given: Path | None, names: Sequence[str] = _FILES) -> Path:
    """The folder that holds `silero`, `dtln` and the rest, itself or under `models`."""
    named = given or os.environ.get("RELAYISH_ASSETS")
    notes = [f"the files are {', '.join(dict.fromkeys(names))}"]
    if not named:
        message, hint = "this suite needs a folder of models", "pass --assets FOLDER"
        raise error("bad-argument", message, hint=f"{hint}, or set RELAYISH_ASSETS", notes=notes)
    for folder in (Path(named, "models"), Path(named)):
        if any((folder / name).is_file() for name in names):
            return folder
    raise error("bad-file", f"{named} holds none of the published models", notes=notes)


def per_frame(
    path: Path, frame: Shape, states: Sequence[Shape], constants: Sequence[np.ndarray], seed: int
) -> Case:
    """Each example has the state that the frame before it left."""
    module, random = ry.load(path), Seeded(seed)
    run, state, examples = ry.interpret(module), [np.zeros(s, np.float32) for s in states], []
    for _ in range(FRAMES):
        examples.append((0.1 * random.normal(*frame), *state, *constants))
        state = arrays(run(*examples[-1]))[1:]
    return cases.of_file(f"{path.parent.name}/{path.name}", path, module, examples)


def _streaming(path: Path) -> ry.Module:
    return ry.stream(ry.load(path), state={"state": "stateN"})


def streamed(path: Path, seed: int) -> Case:
    """A clip in one call of `ry.stream`'s model. The peers are called for each frame."""
    frame, (state,), constants = _SILERO
    clip = 0.1 * Seeded(seed).normal(CLIP_FRAMES, *frame)
    case = per_frame(path, frame, [state], constants, seed)
    examples = [(clip, *case.examples[0][1:])]
    job = {**(case.peer_job or {}), "examples": examples, "carried": 1}
    build, name = functools.partial(_streaming, path), f"{case.name}, streamed"
    sizes = f"{CLIP_FRAMES} frames of {case.sizes}"
    return Case(name, sizes, build(), {}, examples, build, job, tolerance=case.tolerance)


def published(folder: Path, seed: int, say: Callable[[str], None]) -> Iterator[Case]:
    for name, frame, states, constants in ROWS:
        if not (path := folder / name).is_file():
            say(f"skipped: there is no {path}")
            continue
        yield per_frame(path, frame, states, constants, seed)
        if name.startswith("silero/"):
            yield streamed(path, seed)
