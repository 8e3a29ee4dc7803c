"""From LLVM's IR to an object file for a target."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir as ll

from relayish import cache
from relayish.backend.target import Target
from relayish.runtime.abi import DEBUG

_SWITCH_INTERVAL = 0.0002
_lock = threading.RLock()
_made: dict[str, bytes] = {}


class Module(ll.Module):
    """Code that depends on the processor's features asks its module for the `target`."""

    def __init__(self, name: str, target: Target) -> None:
        super().__init__(name)
        self.target, self.triple = target, target.triple
        self.data_layout = _layout(target)
        self.optimised = True
        """Optimising a very long function takes more than linear time."""


class Job(NamedTuple):
    """`description` decides the module that `make` gives."""

    description: str
    make: Callable[[], Module]


def object_files(jobs: Iterable[Job], target: Target) -> list[bytes]:
    """From this process or the cache, or else LLVM compiles each while Python writes the next."""
    entries: list[str] = []
    pending: dict[str, Callable[[], bytes]] = {}
    with _lock, _beside() as start:
        for job in jobs:
            entry = cache.name("object", job.description, target, DEBUG, llvmlite.__version__)
            entries.append(entry)
            if entry not in _made and (found := cache.read(entry)) is not None:
                _made[entry] = found
            if entry not in _made:
                module = job.make()
                pending[entry] = start(object_file, str(module), target, module.optimised)
        for entry, result in pending.items():
            _made[entry] = result()
            cache.write(entry, _made[entry])
    return [_made[entry] for entry in entries]


@contextlib.contextmanager
def _beside() -> Iterator[Callable[..., Callable[[], bytes]]]:
    """Gives a way to start a call on another thread, which gives a way to wait for it."""
    pool, interval = ThreadPoolExecutor(1), sys.getswitchinterval()

    def start(call: Callable[..., bytes], *args: Any) -> Callable[[], bytes]:
        try:
            return pool.submit(call, *args).result
        except RuntimeError:  # The process is ending, or may have no more threads.
            return functools.partial(call, *args)

    # That thread needs Python's lock for a moment between each two of its calls to LLVM.
    sys.setswitchinterval(min(interval, _SWITCH_INTERVAL))
    try:
        yield start
    finally:
        sys.setswitchinterval(interval)
        pool.shutdown(cancel_futures=True)


def object_file(text: str, target: Target, optimised: bool) -> bytes:
    compiled: bytes = _machine(target, optimised).emit_object(_parsed(text, target, optimised))
    return compiled


def joined(
    modules: Sequence[Module], texts: Sequence[str], exports: Collection[str], target: Target
) -> bytes:
    """One object file of these, and of LLVM's text, in which only `exports` can be seen.

    Each is optimised alone, as for this process, so its code is the same.
    """
    with _lock:
        whole = llvm.parse_assembly(str(Module("model", target)))
        for text in texts:
            whole.link_in(llvm.parse_assembly(f"{Module('text', target)}\n{text}"))
        for module in modules:
            for function in () if module.optimised else module.functions:
                if "noinline" in function.attributes:
                    function.attributes.add("optnone")
                elif function.blocks:
                    function.attributes = type(function.attributes)(["noinline", "optnone"])
            whole.link_in(_parsed(str(module), target, module.optimised))
        for value in (*whole.functions, *whole.global_variables):
            if not value.is_declaration and value.name not in exports:
                value.linkage = "internal"
        machine, unused = _machine(target, True), llvm.create_new_module_pass_manager()
        unused.add_global_dead_code_eliminate_pass()
        options = llvm.create_pipeline_tuning_options()
        unused.run(whole, llvm.create_pass_builder(machine, options))
        compiled: bytes = machine.emit_object(whole)
    return compiled


def _parsed(text: str, target: Target, optimised: bool) -> Any:
    machine, parsed = _machine(target, optimised), llvm.parse_assembly(text)
    parsed.verify()
    if optimised:
        # The vectors are explicit, so LLVM need not look for any.
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
        passes = llvm.create_pass_builder(machine, options)
        passes.getModulePassManager().run(parsed, passes)
    return parsed


@functools.cache
def _layout(target: Target) -> str:
    return str(_machine(target, True).target_data)


@functools.cache
def _machine(target: Target, optimised: bool) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    model = {"codemodel": "jitdefault", "jit": True}
    if target.standalone:
        model = {"codemodel": "small", "reloc": "pic" if target.pointer_bytes == 8 else "static"}
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2 * optimised, **model
    )
