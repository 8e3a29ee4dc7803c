"""Compiles generated source with numba, through the cache."""

from __future__ import annotations

import pickle
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any

import numba
from numba.core import (
    caching,
    compiler,
    compiler_machinery,
    serialize,
    typed_passes,
    untyped_passes,
)

from relayish.backend import cache

_SIGNATURE = numba.int64(numba.int64, numba.int64)
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


class _Compiler(compiler.CompilerBase):
    """Only the passes that code on words needs. Some of the others take quadratic time."""

    def define_pipelines(self) -> list[Any]:
        passes = compiler_machinery.PassManager("words")
        for one in (
            untyped_passes.TranslateByteCode, untyped_passes.FixupArgs,
            untyped_passes.IRProcessing, typed_passes.NopythonTypeInference,
            typed_passes.NativeLowering, typed_passes.NoPythonBackend,
        ):  # fmt: skip
            passes.add_pass(one)
        passes.finalize()
        return [passes]


class _Cache(caching.NullCache):
    """Keeps one function under a key of ours. numba's own keys miss changes in what it calls."""

    def __init__(self, name: str) -> None:
        self.name = name

    def load_overload(self, signature: Any, context: Any) -> Any:
        if (stored := cache.read(self.name)) is None:
            return None
        from numba.core.runtime import rtsys

        # What `context.refresh()` would do for this code, without loading all of numba's library.
        rtsys.initialize(context)
        return compiler.CompileResult._rebuild(context, *pickle.loads(stored))

    def save_overload(self, signature: Any, result: Any) -> None:
        cache.write(self.name, serialize.dumps(result._reduce()))

    def enable(self) -> None:
        pass


def compile_source(
    source: str, names: Sequence[str] = ()
) -> tuple[Callable[[int, int], int], list[int]]:
    """The function `main` of the source, whose kernels have been loaded, and addresses for `names`.

    At its address a function takes places for its result and its exception first, and gives 0 if it
    returned.
    """
    code = "\n".join(line for line in source.splitlines() if not line.lstrip().startswith("#"))
    name = "relayish_program_" + cache.key(numba.__version__ + code)
    if (module := sys.modules.get(name)) is None or not hasattr(module, "main"):
        module = sys.modules[name] = types.ModuleType(name)

        def native(function: Any) -> Any:
            dispatcher = numba.njit(function, pipeline_class=_Compiler, **_OPTIONS)
            dispatcher._cache = _Cache(f"{name}_{function.__name__}")
            dispatcher.compile(_SIGNATURE)
            dispatcher.disable_compile()
            return dispatcher

        vars(module)["native"] = native
        exec(compile(code, f"<{name}>", "exec"), vars(module))
    made = [getattr(module, name).overloads[_SIGNATURE.args] for name in names]
    addresses = [one.library.get_pointer_to_function(one.fndesc.llvm_func_name) for one in made]
    return module.main.get_overload(_SIGNATURE), addresses
