"""Has numba compile control code, into an LLVM module of ours."""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir as ll
from numba.core import bytecode, compiler_lock, funcdesc, interpreter, lowering, targetconfig
from numba.core import ir as nir
from numba.core.compiler import Flags
from numba.core.registry import cpu_target

from relayish.backend import codegen, intrinsics
from relayish.backend.kernels.code import Code, start
from relayish.backend.kernels.vectors import WORD, Value
from relayish.backend.target import Target
from relayish.ir import dtypes as dt

_MOST_INLINED = 2500  # of numba's instructions in a loop or a function, for its checks to be inline
_LONGEST_OPTIMISED = 4000  # lines
_DIVISIONS = {operator.floordiv: intrinsics.QUOTIENT, operator.mod: intrinsics.REMAINDER}


def job(source: str, prefix: str, target: Target) -> codegen.Job:
    """Each `@native` function is exported as `PREFIX_NAME`. It takes the workspace and a state, and
    gives 0 unless it failed."""
    code = "\n".join(line for line in source.splitlines() if not line.lstrip().startswith("#"))

    def make() -> codegen.Module:
        module = codegen.Module("control", target)
        module.optimised = (
            max(part.count("\n") for part in code.split("@native")) < _LONGEST_OPTIMISED
        )

        def native(function: Callable[..., int]) -> Any:
            symbol = f"{prefix}_{function.__name__}"
            _export(_lowered(function, module), symbol)
            return intrinsics.procedure(symbol)

        with compiler_lock.global_compiler_lock:
            exec(compile(code, "<control code>", "exec"), {"native": native, "__name__": prefix})
        return module

    return codegen.Job(f"{numba.__version__} {prefix} {code}", make)


class _Library:
    """Where numba puts a function's code: in our module, with no wrapper and no engine."""

    def __init__(self, module: codegen.Module) -> None:
        self.module = module

    def create_ir_module(self, name: str) -> codegen.Module:
        return self.module


class _Reader(interpreter.Interpreter):
    def post_process(self, peepholes: Any, body: Any) -> Any:
        """Control code has no `with`, and looking for one takes a sixth of the time."""
        needed = [one for one in peepholes if one is not interpreter.peep_hole_delete_with_exit]
        return super().post_process(needed, body)


def _lowered(function: Callable[..., int], module: codegen.Module) -> Any:
    """numba's front end and its lowering. Every value is a word, so there are no types to infer."""
    flags, library, context = Flags(), _Library(module), cpu_target.target_context
    with targetconfig.ConfigStack().enter(flags), context.push_code_library(library):
        identity = bytecode.FunctionIdentity.from_function(function)
        body = _Reader(identity).interpret(bytecode.ByteCode(func_id=identity))
        types = {f"arg.{name}": numba.int64 for name in body.arg_names}
        description = funcdesc.PythonFunctionDescriptor.from_specialized_function(
            body, types, numba.int64, {}, mangler=context.mangler, inline=False, noalias=False,
            abi_tags=(),
        )  # fmt: skip
        lowerer = _OnWords(context, library, description, body, {})
        lowerer.lower_normal_function(description)
    return lowerer.function


class _OnWords(lowering.Lower):
    """Looks up no overloads, and counts no references. A variable holds a word, a truth that is
    about to be branched on, an intrinsic, or a tuple of arguments."""

    def init(self) -> None:
        statements = (statement for block in self.blocks.values() for statement in block.body)
        counts = Counter(s.target.name for s in statements if isinstance(s, nir.Assign))
        self.slots = {name: None for name, count in counts.items() if count > 1}
        self.values: dict[str, Any] = {}
        self.hot, self.failed = _short_stretches(self.blocks), None

    def lower_block(self, block: Any) -> None:
        self.code, self.inlines = Code(self.builder), id(block) in self.hot
        for statement in block.body:
            if isinstance(statement, nir.Assign):
                self.assign(statement.target.name, self.value(statement.value))
            else:
                self.loc = statement.loc
                self.lower_inst(statement)

    def typeof(self, name: str) -> Any:
        is_truth = getattr(self.values.get(name), "dtype", None) == dt.BOOL
        return numba.boolean if is_truth else numba.int64

    def loadvar(self, name: str) -> Any:
        return self.read(name).raw

    def slot(self, name: str) -> Any:
        if self.slots[name] is None:
            with self.builder.goto_entry_block():
                self.slots[name] = self.builder.alloca(WORD)
        return self.slots[name]

    def read(self, name: str) -> Any:
        if name in self.slots:
            return self.code.word(self.builder.load(self.slot(name)))
        return self.values[name]

    def assign(self, name: str, value: Any) -> None:
        if name in self.slots:
            self.builder.store(value.raw, self.slot(name))
        else:
            self.values[name] = value

    def constant(self, value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(self.constant, value))
        return self.code.number(value) if isinstance(value, int) else value

    def value(self, given: Any) -> Any:
        if isinstance(given, nir.Var):
            return self.read(given.name)
        if isinstance(given, nir.Arg):
            return self.code.word(self.fnargs[given.index])
        if not isinstance(given, nir.Expr):
            return self.constant(given.value)
        if given.op == "call":
            args = [self.read(arg.name) for arg in given.args]
            args += self.read(given.vararg.name) if given.vararg else ()
            callee = self.read(given.func.name)
            return args[0] != 0 if callee is bool else self.apply(callee, args)
        if given.op == "binop":
            left, right = self.read(given.lhs.name), self.read(given.rhs.name)
            if given.fn in _DIVISIONS:
                return self.apply(_DIVISIONS[given.fn], [left, right], right.raw)
            result = given.fn(left, right)
            return result.to_word() if isinstance(result, Value) else result
        if given.op == "build_tuple":
            return tuple(self.read(item.name) for item in given.items)
        return None if given.op == "null" else self.read(given.value.name)  # a cast, to return it

    def apply(self, callee: intrinsics.Intrinsic, args: list[Value], divisor: Any = None) -> Value:
        if self.inlines or isinstance(divisor, ll.Constant):
            return callee.inline(self.code, args, lambda: self.builder.branch(self.failure()))
        result = callee.outlined(self.code, args)
        if callee.can_fail:
            onward = self.builder.append_basic_block()
            self.builder.cbranch((result < 0).raw, self.failure(), onward).set_weights([1, 99])
            self.builder.position_at_end(onward)
        return result

    def failure(self) -> Any:
        if self.failed is None:
            self.failed = self.function.append_basic_block()
            ll.IRBuilder(self.failed).ret(self.function.ftype.return_type(1))
        return self.failed


def _short_stretches(blocks: Any) -> set[int]:
    """The `id` of each block in a short loop, or in a short function. There a call costs time; in a
    long stretch the kernels take far longer, and inline checks would only slow the compiler."""
    ordered = sorted(blocks.items())
    places = {offset: place for place, (offset, _) in enumerate(ordered)}
    stretches = [(0, len(ordered) - 1)] + [
        (places[target], place)
        for place, (offset, block) in enumerate(ordered)
        for target in block.terminator.get_targets()
        if target <= offset
    ]
    before = [0, *itertools.accumulate(len(block.body) for _, block in ordered)]
    short = [(a, b + 1) for a, b in stretches if before[b + 1] - before[a] <= _MOST_INLINED]
    return {id(block) for a, b in short for _, block in ordered[a:b]}


def _export(inner: Any, symbol: str) -> None:
    """numba's function takes places for its result and its exception first."""
    inner.linkage = "internal"
    inner.attributes.add("alwaysinline")
    k, words = start(ll.Function(inner.module, ll.FunctionType(WORD, [WORD] * 2), symbol))
    k.builder.function.attributes.add("noinline")
    places = [k.builder.alloca(place.type.pointee) for place in inner.args[:2]]
    status = k.builder.call(inner, [*places, *(word.raw for word in words)])
    k.builder.ret(k.builder.zext(status, WORD))
