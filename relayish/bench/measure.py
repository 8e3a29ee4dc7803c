"""Runs a case on every engine: its start, the check of its outputs, and the timed rounds."""

from __future__ import annotations

import contextlib
import functools
import math
import platform
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from relayish.bench import own, reference
from relayish.bench.cases import Case
from relayish.bench.peers import PEERS, TRAINING_PEERS, Engine, Job
from relayish.bench.processes import Refused, Worker, current_core, usable_cores
from relayish.bench.results import Entry, Report, Result

_PEAK_PASSES, _PEAK_TRIES = 500_000, 50
_NO_PEER = "No peer has this model, so relayish is timed alone."
_NO_PEER_RAN = "No peer ran this model, so relayish is timed alone."


@dataclass(frozen=True)
class Settings:
    threads: int = 1
    rounds: int = 15
    round_seconds: float = 0.02
    tolerance: float | None = None
    """None leaves it to the case."""
    startup: bool = True
    warm_starts: int = 1
    peers: Sequence[Engine] = PEERS
    scaling: bool = False
    """Whether the only peer is relayish itself, on one thread."""


def measure(
    cases: Sequence[Case],
    settings: Settings,
    progress: Callable[[int, str], None] = lambda done, doing: None,
) -> Report:
    """`progress` is told how many cases are finished, and what is going on now."""
    with contextlib.closing(Run(settings)) as run:
        for done, case in enumerate(cases):

            def say(doing: str, done: int = done, name: str = case.name) -> None:
                progress(done, f"{name}: {doing}")

            run.report.results.append(run.case(case, say))
        if any(map(_multiplies_bytes, cases)):
            from relayish.backend.kernels.dot import instructions
            from relayish.backend.target import host

            run.report.instructions = instructions(host())
        if any(result.flops and result.own.median for result in run.report.results):
            progress(len(cases), "measuring the machine's peak")
            run.report.peak_flops = _peak(settings.threads)
        return run.report


def _multiplies_bytes(case: Case) -> bool:
    return any(
        array.dtype.itemsize == 1 and array.ndim > 1 for array in case.module.weights.values()
    )


def processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


@contextlib.contextmanager
def _recording(entry: Entry) -> Iterator[None]:
    """An engine's refusal ends its part in a case, and nothing else."""
    try:
        yield
    except Refused as refusal:
        entry.status, entry.reason = refusal.status, refusal.reason


def _spread_of_spellings(result: Result) -> str:
    times = sorted((entry.median, entry.engine) for entry in result.spellings if entry.median)
    if len(times) < 2:
        return ""
    (least, best), (most, worst) = times[0], times[-1]
    return f"The slowest spelling ({worst}) takes {most / least:.2f}x the fastest's ({best})."


class Run:
    """Each engine keeps one process for all the cases, but starts are made in fresh ones.

    Only one process works at a time.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.report = Report(processor(), usable_cores(), settings.threads, settings.rounds)
        # Sharing one core holds to one thread even a library that ignores its settings.
        self.core = current_core() if settings.threads == 1 else None
        self.workers: dict[Engine, Worker] = {}
        self.starters: list[tuple[Entry, Callable[[], tuple[Worker, float]]]] = []

    def close(self) -> None:
        while self.workers:
            self.workers.popitem()[1].close()

    def worker(self, engine: Engine) -> Worker:
        if engine in self.workers and not self.workers[engine].alive:
            self.workers.pop(engine).close()
        if engine not in self.workers:
            self.workers[engine] = Worker(
                engine, engine.threads or self.settings.threads, self.core
            )
        return self.workers[engine]

    def case(self, case: Case, say: Callable[[str], None]) -> Result:
        say("interpreting")
        exact = case.wide or case
        expected, flops = reference.interpret(exact.module, exact.params, case.examples)
        result = Result(case.name, case.sizes, flops, [])
        tolerance, changed = self.settings.tolerance or case.tolerance, []
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(self.starters.clear)
            ready: list[tuple[Worker, Entry]] = []
            for engine, job, entry in self.engines(case):
                say(f"starting and checking {engine.name}")
                result.entries.append(entry)
                with _recording(entry):
                    worker = self.loaded(engine, job, entry, cleanup)
                    outputs = worker.ask("outputs")
                    wanted = expected
                    if (
                        one := case.variants.get(entry.engine.partition(": ")[2])
                    ) and not one.params:
                        # A gradient is laid out as that spelling's own weights are.
                        wanted = reference.interpret(one.module, {}, one.examples)[0]
                    entry.error, problem = reference.compare(
                        outputs, wanted, tolerance, bool(case.wide)
                    )
                    if problem:
                        raise Refused("wrong", problem)
                    if case.wide and reference.compare(outputs, wanted, tolerance)[1]:
                        changed.append(entry.engine)
                    ready.append((worker, entry))
                if not ready:
                    return result
            say("timing")
            self.warm_starts()
            self.rounds(ready)
        if case.variants:
            result.note = _spread_of_spellings(result)
        elif case.wide:
            errors = (f"{e.engine} {e.error:.1e}" for e in result.entries if e.median and e.error)
            result.note = f"Largest error against float32: {'; '.join(errors) or 'none'}."
            if changed:
                result.note += f" Integer results differ from float32's in {', '.join(changed)}."
        elif result.fastest_peer is None:
            result.note = _NO_PEER_RAN if case.peer_job else _NO_PEER
        return result

    def engines(self, case: Case) -> Iterator[tuple[Engine, Job, Entry]]:
        job = own.make_job(case.build, case.params, case.examples)
        yield own.ENGINE, job, Entry(own.ENGINE.name)
        if self.settings.scaling:
            yield own.ONE_THREAD, job, Entry(own.ONE_THREAD.name)
            return
        if case.wide and not case.peer_job:
            job = own.make_job(case.wide.build, case.wide.params, case.examples)
            yield own.FLOAT32, job, Entry(own.FLOAT32.name)
        if case.each:
            job = own.make_job(case.each, case.params, case.examples)
            yield own.EACH, job | {"each": True}, Entry(own.EACH.name)
        for name, variant in case.variants.items():
            engine = replace(own.ENGINE, name=f"{own.ENGINE.name}: {name}")
            job = own.make_job(variant.build, variant.params, variant.examples)
            yield engine, job, Entry(engine.name, variant=True)
        peers = self.settings.peers
        if case.peer_job and "train" in case.peer_job:
            peers = [peer for peer in TRAINING_PEERS if peer.name in {x.name for x in peers}]
        for peer in peers:
            if case.peer_job and peer.suits(case.peer_job):
                yield peer, case.peer_job, Entry(peer.name)

    def loaded(
        self, engine: Engine, job: Job, entry: Entry, cleanup: contextlib.ExitStack
    ) -> Worker:
        """A worker that has run the job once."""
        if missing := engine.missing:
            raise Refused("missing", f"{' and '.join(missing)} not installed")
        worker = self.worker(engine)
        if engine is own.ENGINE or engine.module != own.ENGINE.module:
            self.report.versions[engine.name] = worker.ask("version")
        job = worker.ask("export", job)
        if not self.settings.startup:
            worker.ask("load", job)
            return worker
        # The process that made the warm start goes on to be timed, so nothing compiles twice.
        cache = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="relayish-bench-"))

        def start() -> tuple[Worker, float]:
            began = time.perf_counter()
            worker = Worker(engine, engine.threads or self.settings.threads, self.core, cache)
            cleanup.callback(worker.close)
            worker.ask("load", job)
            return worker, time.perf_counter() - began

        worker, entry.cold_start = worker, entry.warm_start = start()
        if engine.caches:
            worker.close()
            worker, entry.warm_start = start()
        entry.peak_memory = worker.ask("memory")
        self.starters.append((entry, start))
        return worker

    def warm_starts(self) -> None:
        """Where one is not enough, the median of several, for which the engines take turns."""
        seconds = {entry.engine: [entry.warm_start or 0.0] for entry, _ in self.starters}
        for entry, start in self.starters * (self.settings.warm_starts - 1):
            with _recording(entry):
                worker, taken = start()
                worker.close()
                seconds[entry.engine].append(taken)
                entry.warm_start = statistics.median(seconds[entry.engine])

    def rounds(self, ready: list[tuple[Worker, Entry]]) -> None:
        """The engines take turns, so that a slow spell of the machine falls on them all."""
        passes = {}
        for worker, entry in ready:
            with _recording(entry):
                passes[entry.engine] = self.calibrate(worker)
        for turn in range(self.settings.rounds):
            first = turn % len(ready)
            for worker, entry in ready[first:] + ready[:first]:
                if entry.status == "ok":
                    with _recording(entry):
                        seconds, busy = worker.ask("time", passes[entry.engine])
                        entry.samples.append(seconds)
                        entry.busy_cores = max(entry.busy_cores or 0.0, busy / seconds)

    def calibrate(self, worker: Worker) -> int:
        """How many passes over the examples fill a round. This is also the warm-up."""
        count, passes = worker.ask("count"), 1
        for _ in range(3):
            seconds = max(worker.ask("time", passes)[0] * count, 1e-7)
            passes = max(1, math.ceil(self.settings.round_seconds / seconds))
            if seconds > 10 * self.settings.round_seconds:
                break
        return passes


def _peak(threads: int) -> float:
    """The best rate of float32 multiply-adds in registers on one core, times the cores used."""
    from relayish.backend.kernels.peak import Peak
    from relayish.backend.target import host
    from relayish.runtime.threads import thread_count

    kernel = Peak(host().vectors)
    run = functools.partial(kernel.from_python(), _PEAK_PASSES)
    seconds = min(timeit.repeat(run, number=1, repeat=_PEAK_TRIES))
    return thread_count(threads) * kernel.operations * _PEAK_PASSES / seconds
