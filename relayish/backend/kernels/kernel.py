"""A kernel is a frozen description that can write its own code. Equal ones share machine code.

Each is a native function from int64 words to one word, compiled once for the host and cached.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir as ll

from relayish.backend import cache, host
from relayish.backend.kernels.code import Code, start
from relayish.backend.kernels.vectors import WORD, Value

_lock = threading.RLock()
_loaded: dict[str, int] = {}


class Kernel:
    @property
    def arity(self) -> int:
        raise NotImplementedError

    @property
    def title(self) -> str:
        return type(self).__name__.lower()

    def emit(self, code: Code, *args: Value) -> None:
        raise NotImplementedError

    @property
    def symbol(self) -> str:
        return f"relayish_{self.title}_{cache.key(repr(self))}"

    def load(self) -> str:
        """Make the code callable under its symbol, and give that."""
        symbol = self.symbol
        with _lock:
            if symbol not in _loaded:
                for needed in self.needs():
                    needed.load()
                if (compiled := cache.read(symbol)) is None:
                    cache.write(symbol, compiled := self._compile(symbol))
                engine = _engine()
                engine.add_object_file(llvm.ObjectFileRef.from_data(compiled))
                engine.finalize_object()
                _loaded[symbol] = engine.get_function_address(symbol)
                llvm.add_symbol(symbol, _loaded[symbol])
        return symbol

    def needs(self) -> tuple[Kernel, ...]:
        """The kernels that this one calls."""
        return ()

    def address(self) -> int:
        return _loaded[self.load()]

    def from_python(self, keep_gil: bool = False) -> Callable[..., int]:
        convention = ctypes.PYFUNCTYPE if keep_gil else ctypes.CFUNCTYPE
        return convention(ctypes.c_int64, *[ctypes.c_int64] * self.arity)(self.address())

    def _compile(self, symbol: str) -> bytes:
        module = ll.Module(symbol)
        module.triple, module.data_layout = host.processor()[0], str(_machine().target_data)
        code, args = start(ll.Function(module, ll.FunctionType(WORD, [WORD] * self.arity), symbol))
        self.emit(code, *args)
        if not code.builder.block.is_terminated:
            code.give()
        parsed = llvm.parse_assembly(str(module))
        parsed.verify()
        # The vectors are explicit, so LLVM need not look for any.
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
        passes = llvm.create_pass_builder(_machine(), options)
        passes.getModulePassManager().run(parsed, passes)
        return _machine().emit_object(parsed)


@dataclass(frozen=True)
class Routine(Kernel):
    """A kernel with no options."""

    name: str
    body: Callable[..., None] = field(repr=False)
    calls: tuple[Kernel, ...] = ()

    @property
    def arity(self) -> int:
        return self.body.__code__.co_argcount - 1

    @property
    def title(self) -> str:
        return self.name

    def needs(self) -> tuple[Kernel, ...]:
        return self.calls

    def emit(self, code: Code, *args: Value) -> None:
        self.body(code, *args)


def routine(*calls: Kernel) -> Callable[[Callable[..., None]], Routine]:
    return lambda body: Routine(body.__name__, body, calls)


def _new_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, cpu, features = host.processor()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, opt=2, codemodel="jitdefault", jit=True)


_machine = functools.cache(_new_machine)


@functools.cache
def _engine() -> Any:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine())
