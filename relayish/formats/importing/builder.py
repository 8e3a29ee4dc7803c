"""Builds one function from a foreign graph, with every value's type known as it goes."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from relayish import ops
from relayish.boundary import ports
from relayish.diagnostics import Error, Span, error
from relayish.diagnostics.spans import Source
from relayish.formats.importing.folding import MOST_ITEMS, Folder
from relayish.formats.importing.typer import joined
from relayish.formats.importing.values import Traced
from relayish.ir import dtypes as dt
from relayish.ir import graph, walk
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.arrays import as_array
from relayish.ir.dims import Dim, Symbol
from relayish.ir.lists import CONS, NIL
from relayish.ir.module import Module
from relayish.ir.prune import prune
from relayish.ir.quantized import Quantized, quantized
from relayish.ir.spelling import identifier
from relayish.ops.broadcasting import stretch
from relayish.typeinfer.entry import Typed

Trace = Callable[..., Sequence[Any]]
MOST_TRACES = 20_000
_WIDEST = 160
_OF_SHAPE = {"shape-mismatch", "rank-mismatch", "uneven-split", "index-out-of-range", "empty"}
_MALFORMED = (ValueError, LookupError, TypeError, ArithmeticError, AttributeError, AssertionError)


class RanksDiffer(Error):
    """The sides of a branch give values that no one type holds."""


class Builder:
    """`model` names the file in reports, where each node is one line of a listing."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        # The heading keeps the listing from being read as Python.
        self._listing = Source(os.fspath(model), ["the model's inputs and outputs"])
        self.span = self._whole = self._line(1)
        self._folder = Folder(self.span)
        self._typer = self._folder.typer
        self._params: list[ir.Var] = []
        self._symbols: dict[object, str] = {}
        self._names: dict[ir.Atom, str] = {}
        self._traces = 0
        self._jumps: list[list[tuple[ir.Jump, list[ty.Type]]]] = []
        self.passes: list[Traced] = []
        """The counters of the loops around this point, as far as the importer has said."""
        self.narrow_inputs: dict[str, str] = {}
        self.narrow_outputs: dict[int, str] = {}
        """By position. Each must hold only values of that dtype."""

    def _line(self, number: int) -> Span:
        text = self._listing.line(number)
        return Span(self._listing.name, number, 1, number, len(text) + 1, self._listing)

    def _place(self, text: str) -> Span:
        self._listing.lines.append(text if len(text) <= _WIDEST else text[: _WIDEST - 3] + "...")
        return self._line(len(self._listing.lines))

    @contextlib.contextmanager
    def at(self, place: str | Span) -> Iterator[Span]:
        """What is built inside belongs to this node, or to this piece of source."""
        outer, self.span = self.span, place if isinstance(place, Span) else self._place(place)
        try:
            with graph.staging(self.span):
                yield self.span
        except _MALFORMED as cause:
            raise self.error("bad-file", f"this node is not valid: {cause}") from cause
        except MemoryError:
            raise self.error("limit", "there is not enough memory to import this node") from None
        except RecursionError:
            raise self.error("limit", "this node is too large to import") from None
        finally:
            self.span = outer

    def error(self, code: str, message: str, hint: str | None = None) -> Error:
        return error(code, message, self.span, hint=hint)

    @property
    def nested(self) -> bool:
        """Whether this is inside a branch or a loop, which may never run."""
        return self._folder.depth > 0

    def _wrap(self, atom: ir.Atom) -> Traced:
        return Traced(atom, self._folder)

    def size(self, name: str | None = None) -> Dim:
        """A size for an input's type: the one of this name, or else a new one."""
        key = name or object()
        if key not in self._symbols:
            self._symbols[key] = walk.unique(identifier(name or "n"), set(self._symbols.values()))
        return Dim.of(Symbol(self._symbols[key]))

    def input(self, name: str, dtype: Any, shape: Sequence[int | str | None] = ()) -> Traced:
        """The next parameter. `dtype` may be a whole type, or narrow."""
        narrow = dtype if isinstance(dtype, str) and dtype in dt.NARROW else None
        type_: Any = (dtype := ports.held_in(narrow) if narrow else dtype)
        if not isinstance(dtype, ty.Type):
            sizes = [self.size(n) if n is None or isinstance(n, str) else n for n in shape]
            type_ = ty.Tensor[(*sizes, ty.as_dtype(dtype) or str(dtype) + "?")]
        for size in ty.dims_in(type_):
            self._symbols.update({v.name: v.name for v in size.variables() if not self._has(v)})
        name = walk.unique(name or "input", {param.name for param in self._params})
        self.narrow_inputs |= {name: narrow} if narrow else {}
        self._params.append(ir.Var(name, type_, self._place(f"input `{name}`: {type_}")))
        return self._wrap(self._folder.declare(self._params[-1]))

    def _has(self, symbol: Any) -> bool:
        return symbol.name in self._symbols.values()

    def constant(self, array: Any, name: str = "constant") -> Traced:
        array, span = array if type(array) is Quantized else as_array(array, self.span), self.span
        if span is self._whole and array.ndim:
            span = self._place(f"weight `{name}`: {ty.tensor(array.shape, array.dtype.name)}")
        return self._wrap(self._folder.held(array, name or "constant", span))

    def stored(self, array: np.ndarray, name: str = "constant") -> Traced:
        """A constant as a file holds it. A narrow matrix stays so."""
        if (dtype := dt.RECORDS.get(array.dtype.name)) is None or dtype not in dt.NARROW:
            return self.constant(array, name)
        is_matrix = array.ndim > 1 and array.size
        return self.constant(
            quantized(array) if is_matrix else array.astype(ports.held_in(dtype)), name
        )

    def value(self, node: Any) -> Traced:
        """Emit an expression, or make a constant of a number or an array."""
        if isinstance(node, Traced):
            return node
        if isinstance(node, bool | int | float) and not isinstance(node, np.generic):
            node = np.asarray(node, np.float32 if isinstance(node, float) else None)
        with graph.staging(self.span):
            atom = self._folder.atom(node, self.span)
        self._typer.settle(atom)
        return self._wrap(atom)

    def values(self, node: Any) -> Any:
        """`value`, except that a tuple gives a tuple of values."""
        if isinstance(node, tuple):
            return tuple(map(self.values, node))
        whole = self.value(node)
        if not isinstance(type_ := whole.type, ty.TupleType):
            return whole
        if known_fields := self._folder.fields.get(whole.atom):
            return tuple(self.values(self._wrap(field)) for field in known_fields)
        fields = tuple(ir.Var("", None, self.span) for _ in type_.fields)
        self._folder.lets.append(ir.Let(fields, ir.Unpack((whole.atom,)), self.span))
        for field, known in zip(fields, type_.fields, strict=True):
            self._folder.declare(field, known)
        return tuple(self.values(self._wrap(field)) for field in fields)

    def name(self, value: Traced, name: str) -> Traced:
        """Name a variable in printed IR, or a weight that has no name yet."""
        if isinstance(value.atom, ir.Var) or getattr(value.atom, "name", "") == "constant":
            self._names.setdefault(value.atom, name)
        return value

    def sizes(self, x: Traced) -> list[Any]:
        """Each size as a number, or else as a scalar value."""
        shape = x.shape
        return [self.value(shape[i]) if d.value is None else d.value for i, d in enumerate(x.dims)]

    def shape(self, x: Traced) -> Traced:
        return self.vector(self.sizes(x))

    def vector(self, items: Sequence[Any]) -> Traced:
        """An int64 tensor of numbers and scalar values."""
        if not any(isinstance(item, graph.Node) for item in items):
            return self.constant(np.array(items, np.int64))
        return self.value(ops.stack([np.int64(n) if isinstance(n, int) else n for n in items]))

    def items(self, x: Traced) -> list[Any]:
        """The elements of a small tensor, each as a number or else as a scalar value."""
        if x.constant is not None:
            return list(x.constant.ravel().tolist())
        if (known := self._folder.contents(x.atom)) is not None:
            return [
                a.value.item() if isinstance(a, ir.Const) else self._wrap(a) for a in known.flat
            ]
        flat = x if x.rank == 1 else self.value(ops.ravel(x))
        count = flat.dims[0].value
        if count is None or count > MOST_ITEMS:
            message = f"a short list of numbers with a fixed length is needed here, not {x.type}"
            raise self.error("rank-mismatch", message)
        return [self.value(flat[i]) for i in range(count)]

    def ints(self, x: Traced, what: str) -> list[int]:
        if x.constant is None:
            raise self.error("unsupported-operator", f"{what} must be constant, not computed")
        return [int(number) for number in x.constant.flat]

    def dim(self, item: Any) -> Dim:
        """What is known of an integer."""
        if isinstance(item, int):
            return Dim.of(item)
        return self._typer.static(self.value(item).atom)

    def follows_from_sizes(self, value: Traced) -> bool:
        return value.atom in self._folder.of_sizes

    def broadcast(self, *operands: Any, skip: int = 0) -> list[Traced]:
        """Operands whose sizes fit even where one turns out to be 1 only as the model runs.

        The last `skip` axes are left alone.
        """
        values = [self.value(operand) for operand in operands]
        for axis in range(-max(v.rank for v in values), -skip):
            some = [i for i, v in enumerate(values) if v.rank >= -axis and v.dims[axis] != 1]
            dims = [values[i].dims[axis] for i in some]
            fixed = [d.value for d in dims if d.value is not None]
            unknown = any(d.unknown for d in dims)
            distinct = len({values[i].atom for i in some}) if unknown else len(set(dims))
            if distinct < 2 or len(fixed) == len(dims):
                continue
            sizes = [values[i].shape[axis] for i in some]
            size = fixed[0] if fixed else functools.reduce(ops.maximum, sizes)
            if unknown and not fixed:
                size = size * functools.reduce(ops.minimum, sizes, 1)
            for i, own in zip(some, dims, strict=True):
                if own.unknown or (own.value is None and own != self.dim(size)):
                    values[i] = self.value(stretch(values[i], size, axis))
        return values

    def join(self, *values: Traced) -> list[Traced]:
        """The values at one type, in which the sizes that they disagree on are None."""
        type_ = self._joined([v.type for v in values], "these values")
        return [self.widened(value, type_) for value in values]

    def join_items(self, items: Sequence[Traced], rest: Traced) -> tuple[list[Traced], Traced]:
        """`join`, for a list and for items that are to go into it."""
        types = [*ty.children(rest.type), *(item.type for item in items)]
        type_ = self._joined(types, "the items of a list")
        widened = [self.widened(item, type_) for item in items]
        return widened, self.widened(rest, ty.DataType(NIL.data, (type_,)))

    def widened(self, value: Traced, type_: ty.Type) -> Traced:
        """The same value, at a type that forgets some of its sizes."""
        if value.type == type_:
            return value
        return self._wrap(self._folder.cast(value.atom, type_, self.span))

    def _joined(self, types: Sequence[ty.Type], what: str) -> ty.Type:
        if (found := joined(types)) is None:
            message = f"{what} must have one rank and dtype, unlike {types[0]} and {types[-1]}"
            raise RanksDiffer(*self.error("branch-mismatch", message).diagnostics)
        return found

    def _variable(self, type_: ty.Type) -> ir.Var:
        """Where several values meet. A size that may differ between them is written as None."""
        varies = any(size.unknown for size in ty.dims_in(type_))
        var = ir.Var("", self._typer.annotation(type_) if varies else None, self.span)
        return self._folder.declare(var, type_)

    def _condition(self, condition: Any) -> Traced:
        value = self.value(condition)
        if value.element != dt.BOOL:
            raise self.error("dtype-mismatch", f"a condition must be bool, not {value.type}")
        return self.value(ops.reshape(value, ())) if value.rank else value

    def _unless(self, condition: Traced, jump: ir.Jump, *args: ir.Atom, message: str = "") -> None:
        if condition.constant is None or not condition.constant:
            stay = ir.Block((), ir.Exit(ir.Jump.YIELD, (), self.span))
            leave = ir.Block((), ir.Exit(jump, args, self.span, message))
            self._folder.lets.append(ir.Let((), ir.If((condition.atom,), stay, leave), self.span))

    def check(self, condition: Any, message: str) -> None:
        """Fail with `message`, as the model runs, unless the condition holds."""
        self._unless(self._condition(condition), ir.Jump.RAISE, message=message)

    @contextlib.contextmanager
    def _scope(self, hide_sizes: bool = False) -> Iterator[list[ir.Let]]:
        self._traces += 1
        if self._traces > MOST_TRACES:
            raise self.error("limit", "this model's branches and loops nest too deeply to import")
        folder, outer = self._folder, self._folder.hidden_from
        with folder.nested(self.span) as lets:
            folder.hidden_from = folder.depth if hide_sizes else outer
            try:
                yield lets
            finally:
                folder.hidden_from = outer

    def _side(self, trace: Trace, hide_sizes: bool) -> tuple[ir.Block, list[ty.Type]]:
        with self._scope(hide_sizes) as lets:
            results = [self.value(result) for result in trace()]
        exit_ = ir.Exit(ir.Jump.YIELD, tuple(result.atom for result in results), self.span)
        return ir.Block(tuple(lets), exit_), [result.type for result in results]

    def branch(self, condition: Any, then: Trace, otherwise: Trace) -> list[Traced]:
        """The results of the side that the condition picks.

        What only one side requires of the inputs' sizes must not bind the other, so such sides
        read symbolic sizes as None. Where sizes decide the condition, a side that no sizes fit
        becomes a failure at run time.
        """
        test, traces = self._condition(condition), (then, otherwise)
        if test.constant is not None:
            return [self.value(result) for result in traces[not test.constant]()]
        restore, by_sizes = self._typer.checkpoint(), test.atom in self._folder.of_sizes
        sides, required = [], set()
        for position, trace in enumerate(traces):
            try:
                sides.append(self._side(trace, by_sizes))
            except Error as failure:
                if not by_sizes or any(d.code not in _OF_SHAPE for d in failure.diagnostics):
                    raise
                restore()
                reason = (
                    f"these sizes lead to a branch that fails: {failure.diagnostics[0].message}"
                )
                self.check(test if position else ops.logical_not(test), reason)
                return [self.value(result) for result in traces[not position]()]
            required.add(self._typer.constraints())
            if not position and not by_sizes:
                after_first = self._typer.checkpoint()
                restore()
        if len(required) > 1 and not by_sizes:
            restore()
            sides = [self._side(trace, True) for trace in traces]
        elif not by_sizes:
            after_first()
        (first, left), (second, right) = sides
        if len(left) != len(right):
            message = f"the branches give {len(left)} and {len(right)} values"
            raise self.error("branch-mismatch", message)
        try:
            resolve = self._typer.solver.resolve
            pairs = zip(map(resolve, left), map(resolve, right), strict=True)
            types = [self._joined(pair, "the branches' results") for pair in pairs]
        except RanksDiffer:
            restore()
            raise
        targets = tuple(map(self._variable, types))
        self._folder.lets.append(ir.Let(targets, ir.If((test.atom,), first, second), self.span))
        return list(map(self._wrap, targets))

    def loop(
        self, initial: Sequence[Any], condition: Callable[..., Any], body: Trace, length: Any = None
    ) -> list[Traced]:
        """`while condition(*carried): carried = body(*carried)`, giving the last carried values.

        What `body` gives beyond them is stacked, into `length` rows if that is given, and follows.
        """
        folder, span = self._folder, self.span
        first = [self.value(value) for value in initial]
        types, restore = [value.type for value in first], self._typer.checkpoint()
        while True:
            with self._scope() as lets:
                params = tuple(map(self._variable, types))
                test = self._condition(condition(*map(self._wrap, params)))
                tested = len(lets)
                results = [self.value(result) for result in body(*map(self._wrap, params))]
            if len(results) < len(first):
                message = f"this loop carries {len(first)} values, but a step gives {len(results)}"
                raise self.error("loop-state", message)
            before = [self._typer.solver.resolve(type_) for type_ in types]
            wider = [joined([old, new.type]) for old, new in zip(before, results, strict=False)]
            for old, new, found in zip(before, results, wider, strict=False):
                if found is None:
                    message = f"a carried value changes from {old} to {new.type} in one step"
                    raise self.error("loop-state", message)
            if wider == before:
                break
            types = [type_ for type_ in wider if type_ is not None]
            restore()
        rows = results[len(first) :]
        empty = [folder.bind(ir.Construct((), NIL), span) for _ in rows]
        lists = [self._variable(ty.DataType(NIL.data, (row.type,))) for row in rows]
        again = [result.atom for result in results[: len(first)]]
        with self._scope() as step:
            step += lets[:tested]
            self._unless(test, ir.Jump.BREAK, *params, *lists)
            step += lets[tested:]
            for row, earlier in zip(rows, lists, strict=True):
                again.append(folder.emit(ir.Construct((row.atom, earlier), CONS), span).targets[0])
        block = ir.Block(tuple(step), ir.Exit(ir.Jump.CONTINUE, tuple(again), span))
        targets = tuple(self._variable(self._typer.type(var)) for var in (*params, *lists))
        loop = ir.Loop((*(value.atom for value in first), *empty), (*params, *lists), block)
        folder.lets.append(ir.Let(targets, loop, span))
        final = list(map(self._wrap, targets))
        stacked = zip(final[len(first) :], rows, strict=True)
        return final[: len(first)] + [self._stacked(ys, row, length) for ys, row in stacked]

    @contextlib.contextmanager
    def counting(self, number: Traced) -> Iterator[None]:
        self.passes.append(number)
        try:
            yield
        finally:
            self.passes.pop()

    def checkpoint(self) -> Callable[[], None]:
        """A function that forgets what is built and learnt from now on."""
        restore, lets, count = self._typer.checkpoint(), self._folder.lets, len(self._folder.lets)
        known = len(self._folder.known)

        def undo() -> None:
            restore()
            del lets[count:]
            while len(self._folder.known) > known:
                self._folder.known.popitem()

        return undo

    def jump(self, kind: ir.Jump, values: Sequence[Any]) -> ir.Exit:
        """An exit from the innermost `region`."""
        given = [self.value(value) for value in values]
        self._jumps[-1].append((kind, [value.type for value in given]))
        return ir.Exit(kind, tuple(value.atom for value in given), self.span)

    def leave_unless(self, condition: Any, trace: Callable[[], ir.Exit]) -> None:
        if (test := self._condition(condition)).constant is None or not test.constant:
            with self._scope() as lets:
                exit_ = trace()
            stay = ir.Block((), ir.Exit(ir.Jump.YIELD, (), self.span))
            leave = ir.If((test.atom,), stay, ir.Block(tuple(lets), exit_))
            self._folder.lets.append(ir.Let((), leave, self.span))

    def region(self, initial: Sequence[Any], trace: Callable[..., ir.Exit]) -> list[Traced]:
        """A loop whose body ends each path with a `jump`. Gives the values of its breaks."""
        first, resolve = [self.value(value) for value in initial], self._typer.solver.resolve
        types, restore = [value.type for value in first], self._typer.checkpoint()

        def met(kind: ir.Jump, *others: Sequence[ty.Type]) -> list[ty.Type]:
            columns = zip(*others, *(given for own, given in jumps if own is kind), strict=True)
            return [self._joined([*map(resolve, one)], "a loop's values") for one in columns]

        while True:
            jumps: list[tuple[ir.Jump, list[ty.Type]]] = []
            self._jumps.append(jumps)
            try:
                with self._scope() as lets:
                    params = tuple(map(self._variable, types))
                    exit_ = trace(*map(self._wrap, params))
            finally:
                self._jumps.pop()
            if (wider := met(ir.Jump.CONTINUE, types)) == [*map(resolve, types)]:
                break
            types = wider
            restore()
        targets = tuple(map(self._variable, met(ir.Jump.BREAK)))
        loop = ir.Loop(tuple(value.atom for value in first), params, ir.Block(tuple(lets), exit_))
        self._folder.lets.append(ir.Let(targets, loop, self.span))
        return list(map(self._wrap, targets))

    def _stacked(self, newest_first: Traced, row: Traced, length: Any) -> Traced:
        rows = self.value(ops.stack(ops.unstack(newest_first, reverse=True)))
        if length is None and all(size.value is not None for size in row.dims):
            return rows
        # An empty list has no sizes to give, so the inputs give them.
        sizes = [
            self._from_inputs(d, own) for d, own in zip(rows.dims, self.sizes(rows), strict=True)
        ]
        return self.value(ops.reshape(rows, [sizes[0] if length is None else length, *sizes[1:]]))

    def _from_inputs(self, size: Dim, otherwise: Any) -> Any:
        if size.value is None and not size.unknown:
            for param in map(self._wrap, self._params):
                if isinstance(param.type, ty.TensorType) and size in param.dims:
                    return param.shape[param.dims.index(size)]
        return otherwise

    def finish(
        self, outputs: Sequence[Any], name: str = "main", names: Sequence[str] | None = None
    ) -> Module:
        """The module that gives one output, or a tuple of several. `names` are the outputs'."""
        with self.at(self._whole):
            results = tuple(map(self.value, outputs))
            result = self.value(results[0] if len(results) == 1 else results)
        exit_ = ir.Exit(ir.Jump.RETURN, (result.atom,), self._whole)
        body = prune(ir.Block(tuple(self._folder.lets), exit_), lambda let: True)
        weights = dict.fromkeys(a for a in walk.operands(body) if isinstance(a, ir.Weight))
        renamed: dict[ir.Atom, ir.Atom] = {}
        taken: set[str] = set()
        for weight in sorted(weights, key=lambda weight: weight in self._folder.derived):
            taken.add(own := walk.unique(self._names.get(weight, weight.name), taken))
            renamed[weight] = replace(weight, name=own)
        functions = self._folder.linker.finish("").functions
        entry = walk.unique(name, functions)
        attrs: dict[str, Any] = {} if names is None else {"outputs": tuple(names)}
        narrow: dict[str, Any] = {
            ports.INPUTS: self.narrow_inputs,
            ports.OUTPUTS: self.narrow_outputs,
        }
        attrs |= {key: tuple((k, str(v)) for k, v in x.items()) for key, x in narrow.items() if x}
        main = ir.Function(entry, tuple(self._params), body, None, attrs, self._whole, None, name)

        def finished(constants: bool) -> ir.Program:
            finisher = _Finisher(self._names, lambda type_: self._typer.final(type_, constants))
            finisher.mapping.update(renamed)
            return walk.reachable(ir.Program({**functions, entry: finisher.function(main)}, entry))

        # A size that proved constant keeps its name, so that the operator which fixes it is blamed.
        # But that operator may have folded away, and then the input's type has to say it.
        named = finished(constants=False)
        return Module(named if self._proves_its_sizes(named) else finished(constants=True))

    def _proves_its_sizes(self, program: ir.Program) -> bool:
        """Whether inference finds again each size of an input that has proved constant."""

        def numbers(types: Iterable[ty.Type]) -> list[int | None]:
            return [size.value for type_ in types for size in ty.dims_in(type_)]

        proved = numbers(map(self._typer.type, self._params))
        if proved == numbers(map(ir.type_of, program.main.params)):
            return True
        typed = Typed(program, [None] * len(self._params), self._whole)
        return not typed.problems and numbers(typed.signature().params) == proved


class _Finisher(walk.Renamer):
    def __init__(self, names: Mapping[ir.Atom, str], final: Callable[[ty.Type], ty.Type]) -> None:
        super().__init__()
        self.names, self.final = names, final

    def bind(self, var: ir.Var) -> ir.Var:
        name = var.name or self.names.get(var, "")
        self.mapping[var] = fresh = ir.Var(name, var.type and self.final(var.type), var.span)
        return fresh
