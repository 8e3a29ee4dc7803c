"""Has numba compile control code, and takes the result as an object file."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir as ll
from numba.core import compiler, compiler_lock, funcdesc, lowering, targetconfig, typed_passes
from numba.core.registry import cpu_target

from relayish.backend import codegen, intrinsics
from relayish.backend.kernels.code import start
from relayish.backend.kernels.vectors import WORD
from relayish.backend.target import Target

_PARAMS = (numba.int64, numba.int64)


def object_code(source: str, prefix: str, target: Target) -> bytes:
    """Each `@native` function is exported as `PREFIX_NAME`. It takes the workspace and a state, and
    gives 0 unless it failed."""
    code = "\n".join(line for line in source.splitlines() if not line.lstrip().startswith("#"))

    def make() -> codegen.Module:
        module = codegen.Module("control", target)

        def native(function: Callable[..., int]) -> Any:
            symbol = f"{prefix}_{function.__name__}"
            _export(_lowered(function, module), symbol)
            return intrinsics.procedure(symbol)

        with compiler_lock.global_compiler_lock:
            exec(compile(code, "<control code>", "exec"), {"native": native, "__name__": prefix})
        return module

    return codegen.cached(f"{numba.__version__} {prefix} {code}", target, make)


class _Library:
    """Where numba puts a function's code: in our module, with no wrapper and no engine."""

    def __init__(self, module: codegen.Module) -> None:
        self.module = module

    def create_ir_module(self, name: str) -> codegen.Module:
        return self.module


def _lowered(function: Callable[..., int], module: codegen.Module) -> Any:
    """Only the passes that code on words needs. Some of the others take quadratic time."""
    flags = compiler.Flags()
    flags.error_model, flags.nrt = "numpy", False
    typing, context = cpu_target.typing_context, cpu_target.target_context
    context.refresh()
    context = compiler._make_subtarget(context, flags)
    library = _Library(module)
    with targetconfig.ConfigStack().enter(flags), context.push_code_library(library):
        body = compiler.run_frontend(function)
        types, result, calls, _ = typed_passes.type_inference_stage(
            typing, context, body, _PARAMS, numba.int64
        )
        description = funcdesc.PythonFunctionDescriptor.from_specialized_function(
            body, types, result, calls, mangler=context.mangler, inline=False, noalias=False,
            abi_tags=(),
        )  # fmt: skip
        lowerer = lowering.Lower(context, library, description, body, {})
        lowerer.genlower = None
        lowerer.lower_normal_function(description)
    return lowerer.function


def _export(inner: Any, symbol: str) -> None:
    """numba's function takes places for its result and its exception first."""
    inner.linkage = "internal"
    inner.attributes.add("alwaysinline")
    k, words = start(ll.Function(inner.module, ll.FunctionType(WORD, [WORD] * 2), symbol))
    k.builder.function.attributes.add("noinline")
    places = [k.builder.alloca(place.type.pointee) for place in inner.args[:2]]
    status = k.builder.call(inner, [*places, *(word.raw for word in words)])
    k.builder.ret(k.builder.zext(status, WORD))
