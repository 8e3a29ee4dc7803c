"""Worker threads, shared by every model in the process. They never touch Python.

A job is offered to a worker and taken back if the worker has not begun it by the time its result is
needed. So no caller ever waits for a worker that is busy, asleep or lost in a `fork`. A worker is
started by the first job that is worth it, looks out for more for a moment after each, and sleeps.
"""

from __future__ import annotations

from dataclasses import dataclass

from relayish.backend.kernels import heap, signals, system
from relayish.backend.kernels.code import Code, Int
from relayish.backend.kernels.kernel import Kernel, routine
from relayish.backend.kernels.vectors import Value
from relayish.runtime import abi
from relayish.runtime.abi import MOST_THREADS, SLOT_BYTES

# Work is counted in multiply-adds, or what else takes as long.
LEAST_PART = 200_000
FETCH = 100  # an element from another core's cache, and back again
_LONG = 30  # least parts
_WORTH_WAKING = 8_000_000
_LOOKS, _ROUNDS = 512, 500  # between two offers to give up the core, and offers before sleeping

_STATE, _FUNCTION, _ARGS, _PART, _PARTS, _ASLEEP, _LOCK, _THREAD = range(8)
_ABSENT, _FREE, _CLAIMED, _OFFERED, _RUNNING, _DONE = range(6)


def _run(k: Code, slot: Value) -> None:
    k.call_address(*(k.load(slot, word) for word in (_FUNCTION, _ARGS, _PART, _PARTS)))


def _look_for(k: Code, slot: Value, state: int) -> Value:
    with k.loop(_LOOKS):
        k.leave_if(k.watch(slot, _STATE) == state)
    return k.watch(slot, _STATE) == state


@routine()
def serve(k: Code, slot: Value) -> None:
    idle = k.variable(0)
    with k.forever(), k.either(_look_for(k, slot, _OFFERED)) as (offered, nothing):
        with offered, k.when(k.change(slot, _STATE, _OFFERED, _RUNNING)):
            _run(k, slot)
            k.swap(slot, _STATE, _DONE)
            idle.set(0)
        with nothing:
            system.give_way(k)
            idle.set(idle.get() + 1)
            with k.when(idle.get() > _ROUNDS):
                k.swap(slot, _ASLEEP, 1)
                # Whoever else clears the flag releases the lock, which must then be taken.
                pending = k.variable(1)
                with k.when(k.watch(slot, _STATE) == _OFFERED):
                    pending.set(1 - k.swap(slot, _ASLEEP, 0))
                with k.when(pending.get() != 0):
                    k.call("PyThread_acquire_lock", k.load(slot, _LOCK), 1)
                idle.set(0)


@routine(serve)
def offer(
    k: Code, slot: Value, wake: Value, function: Value, args: Value, part: Value, parts: Value
) -> None:
    """Gives 1 if the worker was free. One that is not awake is left alone, except with `wake`."""
    with k.when((wake == 0) & (k.watch(slot, _ASLEEP) != 0)):
        k.give(0)
    with k.when(~k.change(slot, _STATE, _FREE, _CLAIMED), False):
        with k.when(wake == 0):
            k.give(0)
        with k.when(~k.change(slot, _STATE, _ABSENT, _CLAIMED)):
            k.give(0)
        # If it cannot be started, it stays claimed, and is not tried again.
        k.store(slot, _LOCK, lock := k.call("PyThread_allocate_lock"))
        with k.when(lock == 0):
            k.give(0)
        k.call("PyThread_acquire_lock", lock, 1)
        with k.when(~system.start_thread(k, k.address_of(serve), slot, slot + 8 * _THREAD)):
            k.give(0)
    for word, value in enumerate((function, args, part, parts), _FUNCTION):
        k.store(slot, word, value)
    k.swap(slot, _STATE, _OFFERED)
    with k.when(k.watch(slot, _ASLEEP) != 0), k.when(k.swap(slot, _ASLEEP, 0) != 0):
        k.call("PyThread_release_lock", k.load(slot, _LOCK))
    k.give(1)


def _worth_waking(k: Code, ws: Value, work: Value) -> Value:
    """Waking takes the caller's time, so it waits until this call has shown itself a long one."""
    k.store(ws, abi.WORK, done := (k.load(ws, abi.WORK) + work).minimum(2 * _WORTH_WAKING))
    return (done >= _WORTH_WAKING).to_word()


def _slot(k: Code, ws: Value, part: Int) -> Value:
    return k.load(ws, abi.POOL) + (k.number(part) - 1) * SLOT_BYTES


@routine()
def drain(k: Code, job: Value, own: Value, threads: Value) -> None:
    """Runs a thread's own run of parts, and then what the others have left of theirs.

    After the function, its arguments and the number of parts, the job has a cache line for each
    thread, with the next part of its run.
    """
    function, args, parts = (k.load(job, word) for word in range(3))
    with k.loop(threads) as offset, k.forever():
        thread = (own + offset).truncated_remainder(threads)
        k.leave_if((part := k.count(job, (thread + 1) * 8)) >= parts * (thread + 1) / threads)
        k.call_address(function, args, part, parts)


@routine(offer, drain)
def share(
    k: Code, ws: Value, function: Value, args: Value, parts: Value, threads: Value, work: Value
) -> None:
    """Runs `function(args, part, parts)` for each part, and returns when all have ended."""
    wake, offered = _worth_waking(k, ws, work), k.variable(0)
    job = k.stack(64 * (MOST_THREADS + 1))
    for word, value in enumerate((function, args, parts)):
        k.store(job, word, value)
    with k.loop(threads) as thread:
        k.store(job, (thread + 1) * 8, parts * thread / threads)
    with k.loop(threads, 1) as thread:
        taken = k.call(offer, _slot(k, ws, thread), wake, k.address_of(drain), job, thread, threads)
        offered.set(offered.get() | taken << thread)
    k.call(drain, job, 0, threads)
    with k.loop(threads, 1) as thread, k.when((offered.get() >> thread & 1) != 0):
        slot = _slot(k, ws, thread)
        with k.when(~k.change(slot, _STATE, _OFFERED, _CLAIMED)), k.forever():
            k.leave_if(_look_for(k, slot, _DONE))
            system.give_way(k)
        k.swap(slot, _STATE, _FREE)


@dataclass(frozen=True)
class Shared(Kernel):
    """`inner`, in as many parts as its work is worth. It finds its own by `Code.portion`.

    Three more arguments are the workspace, the work, and the most threads. The parts depend on
    these alone, not on which workers are free, so results are the same from call to call. Long work
    has up to `pieces` parts for each thread, so that a faster core can take more of them.
    """

    inner: Kernel
    least: int
    pieces: int

    @property
    def arity(self) -> int:
        return self.inner.arity + 3

    @property
    def title(self) -> str:
        return f"shared_{self.inner.title}"

    def needs(self) -> tuple[Kernel, ...]:
        return (share, *self.inner.needs())

    def emit(self, k: Code, *args: Value) -> None:
        *given, ws, work, most = args
        inside, (words, part, parts) = k.function("part", 3)
        inside.part, inside.parts = part, parts
        self.inner.emit(inside, *(inside.load(words, i) for i in range(len(given))))
        if not inside.builder.block.is_terminated:
            inside.give()
        words = k.stack(8 * len(given))
        for number, word in enumerate(given):
            k.store(words, number, word)
        with k.either(work < 2 * self.least) as (alone, together):
            with alone:
                k.call("part", words, 0, 1)
            with together:
                threads = (work / self.least).minimum(most)
                each = (work / (threads * self.least * 2)).minimum(self.pieces)
                parts = (work < _LONG * self.least).select(threads, threads * each.maximum(1))
                k.call(share, ws, k.address_of("part"), words, parts, threads, work)


@routine()
def run_task(k: Code, partner: Value, function: Value, unused: Value) -> None:
    k.store(partner, abi.FAILED, (k.call_address(function, partner, 0) != 0).to_word())


@routine(offer, run_task)
def start_task(k: Code, ws: Value, number: Value, work: Value) -> None:
    """Offers a function of the control code, whose arguments are in the partner's registers."""
    partner, slot = k.load(ws, abi.PARTNER), _slot(k, ws, 1)
    function, wake = k.load(k.load(ws, abi.TASKS), number), _worth_waking(k, ws, work)
    k.store(partner, abi.ROLE, signals.ON_WORKER)
    k.store(ws, abi.TASK, function)
    taken = k.call(offer, slot, wake, k.address_of(run_task), partner, function, 0)
    k.store(ws, abi.OFFERED, taken)


def _await_task(k: Code, ws: Value, interruptible: bool) -> Value:
    """Whether the task has run. If not, its worker is free again, and never will run it."""
    slot, ran = _slot(k, ws, 1), k.variable(0)
    with k.when(k.load(ws, abi.OFFERED) != 0):
        with k.when(~k.change(slot, _STATE, _OFFERED, _CLAIMED)):
            with k.forever():
                k.leave_if(_look_for(k, slot, _DONE))
                ran.set(ran.get() + 1)
                system.give_way(k)
                with k.when(ran.get() > 10 * _ROUNDS):
                    system.nap(k)
                    if interruptible:
                        with k.when(k.call(signals.handle_signals, ws) != 0):
                            k.store(ws, abi.FAULT, abi.INTERRUPTED)
                            k.give(1)
            ran.set(1)
        k.swap(slot, _STATE, _FREE)
        k.store(ws, abi.OFFERED, 0)
    return ran.get() != 0


@routine(run_task, signals.handle_signals)
def finish_task(k: Code, ws: Value) -> None:
    """Gives 1 if it failed, and then its failure is this workspace's."""
    partner = k.load(ws, abi.PARTNER)
    with k.when(~_await_task(k, ws, True)):
        k.store(partner, abi.ROLE, ws)
        k.call(run_task, partner, k.load(ws, abi.TASK), 0)
    for word in (abi.FAULT, abi.FAULT_A, abi.FAULT_B):
        k.store(ws, word, k.load(partner, word))
    k.give(k.load(partner, abi.FAILED))


@routine(heap.trim)
def rest(k: Code, idle: Value, ws: Value) -> None:
    """Ends a call: stops a task that a failure left running, and makes the workspace idle."""
    with k.when((partner := k.load(ws, abi.PARTNER)) != 0):
        k.swap(partner, abi.ROLE, signals.CANCELLED)
        _await_task(k, ws, False)
        k.call(heap.trim, partner)
    k.call(heap.trim, ws)
    heap.put_back(k, idle, ws)
