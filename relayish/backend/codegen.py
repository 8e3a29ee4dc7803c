"""From LLVM's IR to an object file for a target."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir as ll

from relayish import cache
from relayish.backend.target import Target
from relayish.runtime.abi import DEBUG

_lock = threading.RLock()


class Module(ll.Module):
    """Code that depends on the processor's features asks its module for the `target`."""

    def __init__(self, name: str, target: Target) -> None:
        super().__init__(name)
        self.target, self.triple = target, target.triple
        self.data_layout = str(_machine(target).target_data)


def cached(description: str, target: Target, make: Callable[[], Module]) -> bytes:
    """The object file of the module that `make` gives, and that `description` decides."""
    entry = cache.name("object", description, target, DEBUG, llvmlite.__version__)
    if (compiled := cache.read(entry)) is None:
        with _lock:
            compiled = object_file(make())
        cache.write(entry, compiled)
    return compiled


def object_file(module: Module) -> bytes:
    machine, parsed = _machine(module.target), llvm.parse_assembly(str(module))
    parsed.verify()
    # The vectors are explicit, so LLVM need not look for any.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(parsed, passes)
    compiled: bytes = machine.emit_object(parsed)
    return compiled


@functools.cache
def _machine(target: Target) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, codemodel="jitdefault", jit=True
    )
