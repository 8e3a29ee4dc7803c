"""Runs operators' type rules as jobs, which suspend until what they need is known."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from relayish.diagnostics import Origin
from relayish.ir import dtypes as dt
from relayish.ir import graph
from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir.dims import UNKNOWN, Dim, DimVar, product
from relayish.ir.linker import Linker
from relayish.ir.lists import element_of, list_of
from relayish.ir.lowering import Lowering, none
from relayish.ops import complex_numbers
from relayish.ops.record import REGISTRY, Element, Family, Operand, Static
from relayish.typeinfer.instance import Inferred, Instance, Rewrite
from relayish.typeinfer.reports import Reporter, describe_dtype
from relayish.typeinfer.rewrites import copies
from relayish.typeinfer.solver import NO_WISH, Clash, Job, Solver, Wait, candidates

_OF_RECORDS = "ry.map_leaves works on each field; nn.SGD and nn.Adam update a record of weights"
_GIVE_SCALARS = ("len", "size", "ndim", "truth", "same_items", "contains", "text_test", "is_none")
_BAD_INDEX = "a step of 0 or a second `...`"


class _Rejected(Exception):
    """The rule has reported a mistake. Its result stays unknown, which silences what follows."""


class _Means(Exception):
    def __init__(self, rewrite: Rewrite, result: ir.Atom) -> None:
        self.rewrite, self.result = rewrite, result


class Rule(Job):
    """One use of an operator: the `ops.record.Context` that its rule is given."""

    __slots__ = (
        "attrs", "converts", "count", "early", "failed", "instance", "knows_arguments", "lenient",
        "let", "made", "op", "reporter", "result", "rewritten", "solver", "statics", "values",
    )  # fmt: skip

    def __init__(
        self,
        reporter: Reporter,
        instance: Instance,
        let: ir.Let,
        values: list[Inferred],
        rewritten: Callable[[Rule, Rewrite, ir.Atom], None],
    ) -> None:
        """`rewritten` is told what the operator means, and which atom is the result."""
        super().__init__()
        assert isinstance(let.expr, ir.Prim)
        self.solver: Solver = reporter.solver
        self.reporter, self.instance, self.let, self.values = reporter, instance, let, values
        self.rewritten, self.knows_arguments = rewritten, self.solver.knows_arguments
        self.converts, self.lenient = self.solver.converts, self.solver.lenient
        self.op, self.attrs, self.count = REGISTRY[let.expr.op], let.expr.attrs, len(values)
        self.result: ty.Type = ty.TypeVar()
        self.early: Element | None = None
        self.made: ty.DTypeVar | None = None
        self.failed = False
        self.statics: dict[int, Static] | None = None
        """While `value` runs. Were each operand found twice, a chain would take 2**n steps."""

    def run(self) -> None:
        if self.failed:
            return
        solver = self.solver
        solver.reader = self
        result: ty.Type | None = None
        try:
            self._validate()
            if self.op.name in complex_numbers.CONCERNED:
                complex_numbers.on_parts(self, self.op.name)
            result = self._with_origins(self.op.rule(self))
            self.instance.stuck.discard(self.let)
        except Wait as wait:
            self.instance.stuck.add(self.let)
            solver.waiting[wait.variable].append(self)
            if self.early is not None:
                result = ty.TensorType(self._early_shape(), self._placed(self.early))
        except _Rejected:
            self.failed = True
        except _Means as meaning:
            self.failed = True  # in the sense that nothing more is asked of it
            self.instance.stuck.discard(self.let)
            self.rewritten(self, meaning.rewrite, meaning.result)
        if result is not None:
            solver.report = self._misfit
            try:
                solver.flow(result, self.result)
            except Clash as clash:
                self._misfit(clash)

    def means(self, build: Callable[..., Any]) -> NoReturn:
        span, lowering = self.let.span, Lowering(Linker())
        with graph.staging(span):
            made = build(*(graph.wrap(atom, span) for atom in self.let.expr.args))
            result = lowering.atom(none(span) if made is None else made, span)
        raise _Means(Rewrite([*lowering.lets, *copies(self.let.targets, [result], span)]), result)

    def known(self, operand: Operand) -> ty.Type | None:
        term: ty.Type = self._term(operand)
        return None if isinstance(term, ty.TypeVar | ty.NeverType) else term

    def is_scalar(self, operand: Operand) -> bool:
        return self.solver.shape(self._as_tensor(operand).extent) == ty.SCALAR

    def is_list(self, operand: Operand) -> None:
        if isinstance(term := self._term(operand), ty.TypeVar):
            self.solver.bind(term, list_of(ty.TypeVar()))
        elif element_of(self.type(term)) is None:
            self.fail("type-mismatch", f"this needs a list, not {self.reporter.show(term)}", term)

    def function(self, operand: int) -> Callable[..., Any]:
        atom = self.let.expr.args[operand]
        if not isinstance(given := self.type(operand), ty.FuncType):
            self.fail("type-mismatch", f"`{self.op.name}` needs a function here", given)
        if (closure := self.instance.closures.get(atom)) is None:
            return graph.wrap(atom)

        def call(*args: Any) -> Any:
            if len(args) != len(given.params):
                message = f"this function takes {len(given.params)} arguments, not {len(args)}"
                self.fail("arity", message)
            return graph.simple(lambda a: ir.Call(a, closure.function), *closure.args, *args)

        return call

    def _validate(self) -> None:
        op = self.op
        if self.count != op.arity and (op.arity is not None or not self.count):
            self.fail("arity", f"`{op.name}` cannot take {self.count} operands")
        if self.attrs.keys() != op.attrs.keys():
            self.fail("bad-attribute", f"`{op.name}` takes the attributes {list(op.attrs)}")
        for name, valid in op.attrs.items():
            if not valid(self.attrs[name]):
                what = _BAD_INDEX if name == "index" else repr(self.attrs[name])
                self.fail("bad-attribute", f"`{name}` of `{op.name}` cannot be {what}")

    def _early_shape(self) -> ty.Shape | ty.ShapeVar:
        """An elementwise result has the shape of its only operand that may have axes."""
        if self.op.name in _GIVE_SCALARS:
            return ty.SCALAR
        if self.op.name == "python_int":
            return self.solver.extent(self._term(0).extent)
        if self.op.family is Family.ELEMENTWISE:
            extents = [self.solver.extent(self._term(i).extent) for i in range(self.count)]
            others = [e for e in extents if isinstance(e, ty.ShapeVar) or e.dims]
            if all(other is others[0] for other in others) and others:
                return others[0]
        return ty.ShapeVar()

    def _misfit(self, clash: Clash) -> None:
        self.failed = True
        self.reporter.flow("result", self.instance, self.let.span, "", clash)

    def origin(self, parents: tuple[Origin, ...] = ()) -> Origin:
        return Origin(self.instance.place(self.let.span), "", parents)

    def _placed(self, dtype: Element) -> Element:
        if isinstance(dtype, ty.DType) and dtype.origin is None:
            # A sum is an integer because what it sums is one.
            parent = None
            if self.op.family is Family.REDUCTION and not self.op.name.startswith("arg"):
                parent = self.solver.head(self._term(0).dtype).origin
            return ty.DType(dtype.name, self.origin((parent,) if parent else ()))
        return dtype

    def _with_origins(self, result: ty.Type) -> ty.Type:
        """What the operator itself decided comes from here, and from the sizes that it used up."""
        if isinstance(result, ty.TupleType) and result.origin is None:
            fields = tuple(map(self._with_origins, result.fields))
            return ty.TupleType(fields, result.names, self.origin())
        if not isinstance(result, ty.TensorType) or not isinstance(result.extent, ty.Shape):
            return result
        shape = result.extent
        if shape.origin is None:
            given = [self.solver.head(value.type) for value in self.values]
            if given and isinstance(given[0], ty.TupleType):
                given = [self.solver.head(field) for field in given[0].fields]
            known = (self.solver.shape(t.extent) for t in given if isinstance(t, ty.TensorType))
            shapes = [s for s in known if s is not None]
            sizes = shape.dims
            if any(size.origin is None for size in sizes):
                kept = {size.origin for size in sizes}
                used = {d.origin: None for s in shapes for d in s.dims if d.origin}
                origin = self.origin(tuple(o for o in used if o not in kept)[:4])
                sizes = tuple(size if size.origin else size.at(origin) for size in sizes)
            if self._takes_shape():
                sizes = tuple(map(self._passed_on, sizes))
            alike = (s.origin for s in shapes if len(s.dims) == len(sizes))
            shape = ty.Shape(sizes, next(alike, None) or self.origin())
        return ty.TensorType(shape, self._placed(result.dtype))

    def _takes_shape(self) -> bool:
        """Whether the last operand gives the result's sizes, as that of `zeros` and `reshape`."""
        if self.op.family not in (Family.CREATE, Family.VIEW) or self.op.name == "getitem":
            return False
        return self.values[-1].static is not None

    def _passed_on(self, size: Dim) -> Dim:
        """A number that is written in one place and becomes a size here."""
        here = self.origin()
        if size.origin is None or size.origin.span == here.span:
            return size
        return size.at(Origin(here.span, "", (size.origin,), unchanged=True))

    def _term(self, operand: Operand) -> Any:
        return self.solver.head(self.values[operand].type if isinstance(operand, int) else operand)

    def type(self, operand: Operand) -> ty.Type:
        term: ty.Type = self._term(operand)
        if isinstance(term, ty.TypeVar | ty.NeverType):
            raise Wait(term)
        if isinstance(term, ty.DataType) and term.sizes is not None:
            sizes = self.solver.shape(term.sizes, self.solver.reader)
            return ty.DataType(term.data, term.args, sizes, term.origin)
        return term

    def _as_tensor(self, operand: Operand) -> ty.TensorType:
        term = self._term(operand)
        if isinstance(term, ty.TypeVar) and (record := self._as_record(term)):
            names = ", ".join(f"`{name}`" for name in record.names or ())
            message = f"`{self.op.name}` needs a tensor, but is given a record, with {names}"
            self.fail("type-mismatch", message, record, hint=_OF_RECORDS)
        if isinstance(term, ty.TypeVar):
            # With every argument known, this is a recursive call's result, which is yet to come.
            dtype = ty.DTypeVar(default=NO_WISH if self.solver.knows_arguments else None)
            self.solver.bind(term, term := ty.TensorType(ty.ShapeVar(), dtype))
        elif isinstance(term, ty.NeverType):
            raise Wait(term)
        elif not isinstance(term, ty.TensorType):
            message = f"`{self.op.name}` needs a tensor, but is given {self.reporter.show(term)}"
            hint = None
            if isinstance(term, ty.DataType) and term.data.name == "List":
                hint = "ops.stack turns a list of tensors into one tensor"
            elif ty.text_of(term) is not None:
                hint = "a loop over a record gives its keys: write `.values()` or `.items()`"
            elif isinstance(term, ty.TupleType) and term.names and self.op.lanes:
                hint = _OF_RECORDS
            elif self.op.name in ("shape", "size", "ndim"):
                hint = f'for a field of that name, write value["{self.op.name}"]'
            self.fail("type-mismatch", message, term, hint=hint)
        return term

    def _as_record(self, unknown: ty.TypeVar) -> ty.TupleType | None:
        """What the fields that were read make it. One, in this function, may be a mistyped name."""
        jobs = self.solver.waiting.get(unknown, ())
        reads = [job for job in jobs if isinstance(job, Rule) and job.op.name == "field"]
        names = tuple(dict.fromkeys(read.attrs["key"] for read in reads))
        if len(names) < 2 and all(read.instance is self.instance for read in reads):
            return None
        return ty.TupleType(tuple(ty.TypeVar() for _ in names), names, reads[0].origin())

    def tensor(self, operand: Operand, allowed: frozenset[str] = ty.ALL_DTYPES) -> ty.TensorType:
        term = self._as_tensor(operand)
        if allowed is not ty.ALL_DTYPES:
            self.dtype(term, allowed=allowed)
        shape = self.solver.shape(term.extent, self.solver.reader)
        if shape is None:
            raise Wait(self.solver.extent(term.extent))
        return ty.TensorType(shape, self.solver.head(term.dtype))

    def dtype(self, *operands: Operand, allowed: frozenset[str] = ty.ALL_DTYPES) -> Element:
        first, *others = [self._as_tensor(operand).dtype for operand in operands]
        # What is never allowed is named as such, before it can pass its dtype to the others.
        misfits = [d for d in (first, *others) if not self.candidates(d) & allowed]
        if misfits and any(isinstance(self.solver.head(d), ty.DTypeVar) for d in (first, *others)):
            first, others = misfits[0], []
        for other in others:
            try:
                self.solver.unify_dtypes(first, other)
            except Clash as clash:
                pair = f"{describe_dtype(clash.given)} and {describe_dtype(clash.wanted)}"
                hint = "dtypes never promote: cast one side, as in x.astype(ry.float32)"
                message = f"the dtypes here differ: {pair}"
                self.fail("dtype-mismatch", message, clash.given, clash.wanted, hint=hint)
        found: Element = self.solver.head(first)
        if not candidates(found) <= allowed:
            try:
                self.solver.unify_dtypes(found, ty.DTypeVar(allowed, None, NO_WISH))
            except Clash:
                wanted = describe_dtype(ty.DTypeVar(allowed))
                message = (
                    f"`{self.op.name}` needs {wanted} here, but is given {describe_dtype(found)}"
                )
                example = next(n for n in (dt.FLOAT32, dt.INT64, dt.BOOL) if n in allowed)
                hint = f"cast it, as in x.astype(ry.{example})"
                if self.op.name == "divide":
                    hint += ", or use // for whole numbers"
                self.fail("dtype-mismatch", message, found, hint=hint)
        return self.solver.head(first)

    def candidates(self, dtype: Element, wait: bool = False) -> frozenset[str]:
        dtype = self.solver.head(dtype)
        if wait:
            raise Wait(dtype)
        return candidates(dtype)

    def fresh(self, allowed: frozenset[str], default: str | None = None) -> Element:
        self.made = self.made or ty.DTypeVar(allowed, self.origin(), default)
        return self.made

    def paired(self, dtype: Element, table: Mapping[Any, Any]) -> Element:
        self.solver.meets_complex = True
        if isinstance(given := self.solver.head(dtype), ty.DType):
            return ty.DType(table[given.name], self.origin())
        made = self.solver.head(self.fresh(frozenset(table.values()), table.get(given.default)))
        if isinstance(made, ty.DType):
            name = next(key for key in table if table[key] == made.name)
            self.solver.unify_dtypes(given, ty.DType(name, made.origin))
            return made
        for variable in (given, made):
            if self not in self.solver.waiting[variable]:
                self.solver.waiting[variable].append(self)
        found: Element = made
        return found

    def gives(self, dtype: Element) -> None:
        self.early = dtype

    def _equate(self, left: Dim, right: Dim, complain: Callable[[Clash], None]) -> None:
        self.solver.report = complain
        try:
            self.solver.equate(left, right)
        except Clash as clash:
            complain(clash)
            raise _Rejected from None

    def tied(self, left: ty.Type, right: ty.Type) -> bool:
        unknown = all(isinstance(self._term(t), ty.TypeVar | ty.NeverType) for t in (left, right))
        if unknown:
            self.solver.flow(left, right)
        return unknown

    def same(self, left: Dim, right: Dim, what: str, hint: str | None = None) -> Dim:
        if left.value is None or left.value != right.value:

            def complain(clash: Clash) -> None:
                message = f"{what} differ: {clash.given} and {clash.wanted}"
                self._report("shape-mismatch", message, (clash.given, clash.wanted), hint)

            self._equate(left, right, complain)
            left, right = self.solver.size(left), self.solver.size(right)
        return right if left.unknown or (left.value is None and right.value is not None) else left

    def multiple(self, size: Dim, factor: Dim, code: str, message: str) -> Dim:
        if factor == 0:
            self.fail(code, message, size, factor)
        quotient = size.divide(factor)
        if quotient is None:
            quotient = size // factor
            if isinstance(variable := size.factor, DimVar) and not variable.rigid and factor.value:
                quotient = Dim.of(DimVar(next(self.solver.names, "")))
                self.solver.bind(variable, quotient * factor)
            else:
                evidence = (size, factor) if factor.origin else (size,)
                self._equate(
                    size, quotient * factor, lambda _: self._report(code, message, evidence)
                )
        return quotient.at(self.origin(tuple(d.origin for d in (size, factor) if d.origin)))

    def static(self, operand: int) -> Static:
        if self.statics is not None and operand in self.statics:
            return self.statics[operand]
        find = self.values[operand].static
        known = find() if find else None
        if self.statics is not None:
            self.statics[operand] = known
        return known

    def value(self) -> Static:
        """The static value of this operator's result."""
        assert self.op.static is not None
        if self.let in self.instance.rewrites:
            return None
        if self.failed:
            raise Wait(self.result)
        self.statics = {}
        try:
            known = self.op.static(self)
            if isinstance(known, Dim) and known is not UNKNOWN and known.origin is None:
                sizes = [self.static(i) for i in range(self.count)]
                parents = tuple(s.origin for s in sizes if isinstance(s, Dim) and s.origin)
                return known.at(self.origin(parents))
            return known
        finally:
            self.statics = None

    def _as_product(self, size: Dim) -> Dim:
        """A count of elements comes from every size that was multiplied to get it."""
        for position, value in enumerate(self.values):
            given = self.solver.resolve(value.type)
            sizes = list(ty.dims_in(given)) if isinstance(given, ty.TensorType) else []
            with contextlib.suppress(Wait):
                if isinstance(known := self.static(position), tuple):
                    sizes = [self.solver.size(d) for d in known if isinstance(d, Dim)]
            if self.op.family is Family.VIEW and size not in sizes and product(sizes) == size:
                return size.at(self.origin(tuple(d.origin for d in sizes if d.origin)))
        return size

    def _report(self, code: str, message: str, evidence: Any, hint: str | None = None) -> None:
        self.failed = True
        evidence = [self._as_product(e) if isinstance(e, Dim) else e for e in evidence]
        self.reporter.operator(self.instance, self.let, self.values, code, message, evidence, hint)

    def fail(self, code: str, message: str, *evidence: Any, hint: str | None = None) -> NoReturn:
        self._report(code, message, evidence, hint)
        raise _Rejected
