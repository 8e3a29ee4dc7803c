"""From a module to a target's graph: types, the form of recurrence, and the file's interface."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from relayish.boundary import flat, ports
from relayish.boundary.flat import is_tree
from relayish.boundary.pairs import is_complex
from relayish.diagnostics import Error, error
from relayish.driver.model import is_type
from relayish.formats.exporting import lists, signature, values
from relayish.formats.exporting.branches import Failure, variant
from relayish.formats.exporting.graph import Tensor, prune
from relayish.formats.exporting.operators import spec_of
from relayish.formats.exporting.report import STEPS, Report, layers_in
from relayish.formats.exporting.tensors import Tensors
from relayish.formats.exporting.values import Value
from relayish.formats.exporting.walker import Walker
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.dims import UNKNOWN, Dim
from relayish.ir.lists import List, element_of
from relayish.ir.module import UNROLLED, Module, program_in
from relayish.ir.prune import prune as prune_block
from relayish.passes import traits
from relayish.passes.forms.flatten import LAYER_OPERATORS, flatten, is_composite, repeats
from relayish.passes.forms.recognise import rolled
from relayish.passes.pairs import has_complex, pairs
from relayish.transforms import recurrence

_OWN = {"fourier_passes"}
"""Operators that a format may have, and that are expanded for one that does not."""


@dataclass(frozen=True)
class Request:
    """`inputs` has a value, a type or None for each input. `length` is that of `ry.unroll`.

    With `rerolls`, even the steps that `ry.unroll` wrote out become a loop again.
    """

    recurrence: str = "fused"
    inputs: Sequence[Any] = ()
    length: int | None = None
    rerolls: bool = False


@dataclass(frozen=True)
class Port:
    """An input or an output of the file. `example` is its shape in the example, if there is one."""

    name: str
    tensor: Tensor
    dims: Sequence[Dim]
    example: Sequence[int] = ()


@dataclass
class Lowered:
    name: str
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    report: Report = field(default_factory=Report)


def lower(
    g: Tensors, module: Module, request: Request, opens: Literal["all", "lengths", "none"]
) -> Lowered:
    """Fill `g.main`. `opens` says which sizes stay open although an example has them."""
    made, attrs = Lowered(module.name), (source := program_in(module)).main.attrs
    program, guessed = signature.typed(module, request.inputs)
    examples = _shapes(tuple(request.inputs)) if request.inputs else attrs.get("examples", ())
    if guessed:
        named = zip(module.inputs, program.main.params, strict=True)
        made.report.notes.append(
            "the model leaves ranks open, so its inputs were taken to be "
            + ", ".join(f"{name}: {param.type}" for name, param in named)
            + "; annotate them to choose others, and bind any that are weights"
        )
    _refuse_trees(g, program)
    unrolls = request.recurrence == "unrolled" and repeats(program, program.entry)
    if examples and (unrolls or opens != "all") and request.length is None:
        free = signature.lengths_of(program) if opens == "lengths" and not unrolls else set()
        if types := signature.with_examples(program, examples, free):
            # A Python number stays one, since it takes the dtype that it meets.
            numbers = {k: x for k, x in enumerate(request.inputs) if type(x) in (int, float)}
            program, _ = signature.typed(module, [numbers.get(*pair) for pair in enumerate(types)])
    if has_complex(program):
        tensors = (x for p in program.main.params for x, _ in signature.tensors_in(ir.type_of(p)))
        examples = [(*s, *[2] * is_complex(x)) for s, x in zip(examples, tensors, strict=False)]
        program = pairs(flatten(program, lambda composite: True, derived=_OWN))
    main, program = program.main, _with_whole_operators(program)
    counts = _list_lengths(main, examples, request.length) if unrolls or opens == "none" else {}
    if unrolls:
        made.report.outcomes += layers_in(program, STEPS, STEPS)
        program = _unroll(program, request.length, counts)
    elif request.recurrence != "unrolled":
        program = rolled(program) if request.rerolls or UNROLLED not in attrs else program
        if repeats(program, program.entry):
            # Also for a loop: a layer's own is plainer than what a converter wrote.
            program = recurrence.with_recurrence(program, "fused", rolls=False)
    program = flatten(program, lambda composite: True, derived=_OWN & g.target.rules.keys())
    program = walk.map_functions(program, _without_unused_calls)
    walker = Walker(g, program, fuse=request.recurrence == "fused")
    shapes, args = iter(examples), []
    for position, (name, param) in enumerate(zip(module.inputs, main.params, strict=True)):
        g.span, count = param.span, counts.get(position)
        (outer,) = ports.outer_inputs(source, [name], [ir.type_of(param)])
        value = _argument(g, made, name, outer, (), shapes, count)
        args.append(
            g.cast(value, ir.tensor_of(param).element) if ports.narrow_dtype(outer) else value
        )
    g.span = main.span
    if isinstance(result := walker.run(args), Failure):
        raise error("cannot-export", f"this model always fails: {result.message}", main.span)
    found = list(
        _results(g, "output", result, ports.outer_result(source, main.result or ty.UNIT), ())
    )
    declared = attrs.get("outputs", ())
    taken = {port.name for port in made.inputs}
    for k, (name, tensor, dims) in enumerate(found):
        taken.add(name := walk.unique(declared[k] if len(declared) == len(found) else name, taken))
        made.outputs.append(Port(name, tensor, dims))
    if not made.outputs:
        raise g.refuse("a model that gives no tensor")
    g.main.inputs, g.main.outputs = ([p.tensor for p in ps] for ps in (made.inputs, made.outputs))
    prune(g.main)
    made.report.outcomes += walker.outcomes.values()
    return made


def _shapes(value: Any) -> list[tuple[int, ...]]:
    """The shapes of example inputs, unless some are missing, or are types or data."""
    if isinstance(value, list | List) and len(value):
        return [(len(value), *shape) for shape in _shapes(next(iter(value)))]
    if hasattr(value, "keys"):
        value = tuple(value[key] for key in value.keys())
    if isinstance(value, tuple):
        parts = list(map(_shapes, value))
        return [shape for part in parts for shape in part] if all(parts) else []
    plain = isinstance(value, int | float) or (hasattr(value, "shape") and not is_type(value))
    return [tuple(np.shape(value))] if plain else []


def _list_lengths(
    main: ir.Function, examples: signature.Examples, length: int | None
) -> dict[int, int]:
    counts, position = {}, 0
    for k, param in enumerate(main.params):
        known = examples[position][0] if examples[position:] and examples[position] else None
        count = known if length is None else length
        if element_of(ir.type_of(param)) is not None and count is not None:
            counts[k] = count
        position += len(list(signature.tensors_in(ir.type_of(param))))
    return counts


def _refuse_trees(g: Tensors, program: ir.Program) -> None:
    for param in program.main.params:
        if is_tree(type_ := ir.type_of(param)):
            lets = (let for f in program.functions.values() for let in walk.all_lets(f.body))
            matches = (
                x
                for x in lets
                if isinstance(x.expr, ir.Match) and is_tree(ir.type_of(x.expr.args[0]))
            )
            g.span = next((let.span for let in matches), param.span)
            raise g.refuse(f"a tree: the input `{param.name}` is a {type_}, which is recursive")


def _with_whole_operators(program: ir.Program) -> ir.Program:
    """Each use of an operator that a target may have as a composite, which its rules can take.

    A file has no gradients to stop, so `stop_gradient` goes, and hides no cell from `recognise`.
    """
    functions = dict(program.functions)

    def wrapped(let: ir.Let) -> ir.Let:
        expr = let.expr
        if traits.is_op(expr, "stop_gradient"):
            return replace(let, expr=ir.Copy(expr.args))
        if not isinstance(expr, ir.Prim) or expr.op not in LAYER_OPERATORS:
            return walk.map_blocks(let, block)
        name, result = walk.unique(expr.op, functions), replace(let.targets[0])
        params = tuple(ir.Var("", arg.type, let.span) for arg in expr.args)
        use = ir.Let((result,), replace(expr, args=params), let.span)
        body = ir.Block((use,), ir.Exit(ir.Jump.RETURN, (result,), let.span))
        attrs = {**expr.attrs, "composite": expr.op}
        functions[name] = ir.Function(name, params, body, result.type, attrs, let.span)
        return replace(let, expr=ir.Call(expr.args, name))

    def block(body: ir.Block) -> ir.Block:
        return ir.Block(tuple(map(wrapped, body.lets)), body.exit)

    for name, function in program.functions.items():
        functions[name] = replace(function, body=block(function.body))
    return ir.Program(functions, program.entry)


def _without_unused_calls(function: ir.Function) -> ir.Function:
    if is_composite(function):
        return function
    return replace(function, body=prune_block(function.body, lambda let: True))


def _unroll(program: ir.Program, length: int | None, counts: Mapping[int, int]) -> ir.Program:
    try:
        return recurrence.with_recurrence(program, "unrolled", length=length, lists=counts)
    except Error as failure:
        if "length" not in (failure.diagnostics[0].hint or ""):
            raise
        hint = (
            "annotate the inputs' sizes, save `ry.unroll(model, *example_inputs)`, "
            "or give `relayish convert` example inputs or --length"
        )
        raise Error(*(replace(problem, hint=hint) for problem in failure.diagnostics)) from None


def _argument(
    g: Tensors,
    made: Lowered,
    name: str,
    type_: ty.Type,
    lead: tuple[Dim, ...],
    examples: Iterator[Sequence[int]],
    count: int | None,
) -> Value:
    if isinstance(type_, ty.TensorType):
        whole = ty.tensor((*lead, *type_.shape), type_.dtype)
        name = walk.unique(name, {port.name for port in made.inputs})
        made.inputs.append(Port(name, Tensor(*spec_of(whole)), whole.shape, next(examples, ())))
        return made.inputs[-1].tensor
    if (item := element_of(type_)) is not None and not lead:
        lead = (UNKNOWN if count is None else Dim.of(count),)
        if values.leaves(rows := _argument(g, made, name, item, lead, examples, None)):
            return lists.unstacked(g, rows)
    elif (fields := flat.fields(type_)) is not None and (
        isinstance(type_, ty.TupleType) or not lead
    ):
        parts = [_argument(g, made, f"{name}.{k}", t, lead, examples, None) for k, t in fields]
        return tuple(parts) if isinstance(type_, ty.TupleType) else variant(g, 0, *parts)
    raise g.refuse(f"the input `{name}`, which is a {type_}", _PORTS)


_PORTS = "inputs and outputs can be tensors, and tuples, records and lists of them"


def _results(
    g: Tensors, name: str, value: Value, type_: ty.Type, lead: tuple[Dim, ...]
) -> Iterator[tuple[str, Tensor, Sequence[Dim]]]:
    if isinstance(value, Tensor):
        value = g.cast(value, ports.narrow_dtype(type_) or value.dtype)
        yield name, value, (*lead, *getattr(type_, "shape", ()))
    elif (item := element_of(type_)) is not None and not lead:
        yield from _results(g, name, lists.stacked(g, value, item), item, (UNKNOWN,))
    elif (fields := flat.fields(type_)) is not None:
        parts = value if isinstance(value, tuple) else value.cases[0]
        for (key, field_type), part in zip(fields, parts, strict=True):
            yield from _results(g, flat.result_name(name, key), part, field_type, lead)
    else:
        raise g.refuse(f"a result that is a {type_}", _PORTS)
