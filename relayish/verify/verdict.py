"""Compares compiled code with a file's own runtime, output by output, and times the two."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from relayish.bench import own, reference
from relayish.bench.cases import Case
from relayish.bench.measure import Run, Settings
from relayish.bench.peers import PEERS, Engine
from relayish.bench.processes import Refused, Worker
from relayish.bench.results import Entry
from relayish.diagnostics import error
from relayish.ir.module import Module

INTERPRETER = "relayish's interpreter"
_RUNTIMES = {
    ".onnx": "onnxruntime", ".tflite": "litert", ".keras": "keras", ".h5": "keras",
    ".hdf5": "keras",
}  # fmt: skip
_NOT_INDEPENDENT = "so this checks the compiler, and not how the model was read"


@dataclass(frozen=True)
class Output:
    """`error` is the largest absolute difference, where the two can be subtracted."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    error: float | None
    problem: str


@dataclass
class Verdict:
    """`against` gave the right answers. `entries` are the timings, relayish's first."""

    against: str
    tolerance: float
    outputs: list[Output] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    weight_bytes: tuple[int, int] | None = None
    """Before and after quantizing."""

    @property
    def ok(self) -> bool:
        return not any(output.problem for output in self.outputs)

    @property
    def ratio(self) -> float | None:
        times = [entry.median for entry in self.entries if entry.median]
        return times[1] / times[0] if len(times) == 2 else None


def verify(case: Case, names: Sequence[str], settings: Settings) -> Verdict:
    """On the case's first example. Each engine has a process, since a runtime may abort."""
    verdict = Verdict(INTERPRETER, settings.tolerance or case.tolerance)
    with contextlib.closing(Run(settings)) as run, contextlib.ExitStack() as cleanup:
        ready: list[tuple[Worker, Entry]] = []
        expected = None
        if (runtime := _runtime(case, verdict)) and case.peer_job:
            try:
                worker = run.loaded(runtime, case.peer_job, entry := Entry(runtime.name), cleanup)
                expected = worker.ask("outputs")[0]
                verdict.against = f"{runtime.name} {worker.ask('version')}"
                ready.append((worker, entry))
            except Refused as refusal:
                reason = f"{runtime.name} cannot run this model: {' '.join(refusal.reason.split())}"
                if runtime.name != "keras":
                    raise error("bad-file", reason) from None
                verdict.notes.append(f"{reason[:300]}; {_NOT_INDEPENDENT}")
        # A mistake in the inputs is reported from here, with its place.
        interpreted = reference.interpret(case.module, case.params, case.examples[:1])[0][0]
        job = own.make_job(case.build, case.params, case.examples)
        try:
            worker = run.loaded(own.ENGINE, job, entry := Entry(own.ENGINE.name), cleanup)
            got = worker.ask("outputs")[0]
        except Refused as refusal:
            message = f"compiled, {case.name} fails where the interpreter does not: {refusal}"
            raise error("wrong-result", message) from None
        right = interpreted if expected is None else expected
        verdict.outputs = _compared(got, right, names, verdict.tolerance)
        if settings.rounds:
            run.rounds(ready := [(worker, entry), *ready])
            verdict.entries = [entry for _, entry in ready]
    return verdict


def verify_quantized(case: Case, names: Sequence[str], settings: Settings) -> Verdict:
    """Against the compiled model as it was. The error is for the user to judge, by a tolerance."""
    assert case.wide is not None
    verdict = Verdict("its float32 form", settings.tolerance or math.inf)
    reference.interpret(case.module, case.params, case.examples[:1])
    with contextlib.closing(Run(settings)) as run, contextlib.ExitStack() as cleanup:
        ready, outputs = [], []
        for engine, job, entry in run.engines(case):
            try:
                ready.append((run.loaded(engine, job, entry, cleanup), entry))
                outputs.append(ready[-1][0].ask("outputs")[0])
            except Refused as refusal:
                raise error("wrong-result", f"{engine.name} fails: {refusal}") from None
        verdict.outputs = _compared(outputs[0], outputs[1], names, verdict.tolerance)
        if settings.tolerance is None:
            changed = ", ".join(x.name for x in verdict.outputs if _is_a_choice(x))
            note = f"integers or sizes differ, as tokens do after a near tie, in {changed}"
            verdict.notes += [note] * bool(changed)
            verdict.outputs = [
                replace(x, problem="") if _is_a_choice(x) else x for x in verdict.outputs
            ]
        if settings.rounds:
            run.rounds(ready)
            verdict.entries = [entry for _, entry in ready]
    before, after = Module(case.wide.module, case.wide.params), case.module
    sizes = [sum(x.nbytes for x in module.weights.values()) for module in (before, after)]
    verdict.weight_bytes = sizes[0], sizes[1]
    return verdict


def _is_a_choice(output: Output) -> bool:
    """Whether it differs as a token or a length may, after a near tie."""
    return bool(output.problem) and "not finite" not in output.problem


def _runtime(case: Case, verdict: Verdict) -> Engine | None:
    name = _RUNTIMES.get((case.peer_job or {}).get("format", ""))
    runtime = next((peer for peer in PEERS if peer.name == name), None)
    if runtime is None:
        verdict.notes.append(f"no other runtime is known for this model, {_NOT_INDEPENDENT}")
    elif runtime.missing and name == "keras":
        verdict.notes.append(f"Keras is not installed, {_NOT_INDEPENDENT}")
        return None
    elif runtime.missing:
        message = f"verifying this file needs {' and '.join(runtime.missing)}"
        raise error("missing-dependency", message, hint='pip install ".[bench]"')
    return runtime


def _compared(
    got: Sequence[np.ndarray], right: Sequence[np.ndarray], names: Sequence[str], tolerance: float
) -> list[Output]:
    if len(got) != len(right):
        return [Output("outputs", "", (), None, f"there are {len(got)}, not {len(right)}")]
    if len(names) != len(got):
        names = ["output"] if len(got) == 1 else [f"output.{i}" for i in range(len(got))]
    found = []
    for name, ours, theirs in zip(names, map(np.asarray, got), map(np.asarray, right), strict=True):
        scaled, problem = reference.compare([[ours]], [[theirs]], tolerance)
        gap = None
        if scaled is not None:
            finite = np.isfinite(theirs)
            gap = float(np.abs(ours[finite].astype(np.float64) - theirs[finite]).max(initial=0))
        problem = problem.replace("output 0", "it")
        found.append(Output(name, ours.dtype.name, ours.shape, gap, problem))
    return found
