"""Traversals. They recurse into nested blocks, whose depth is limited, never along a block."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

from relayish.ir import nodes as ir
from relayish.ir import types as ty

T = TypeVar("T")


def blocks_of(expr: ir.Expr) -> tuple[ir.Block, ...]:
    if isinstance(expr, ir.If):
        return expr.then, expr.otherwise
    if isinstance(expr, ir.Match):
        return tuple(arm.body for arm in expr.arms)
    return (expr.body,) if isinstance(expr, ir.Loop) else ()


def map_blocks(let: ir.Let, change: Callable[[ir.Block], ir.Block]) -> ir.Let:
    expr = let.expr
    if isinstance(expr, ir.If):
        expr = ir.If(expr.args, change(expr.then), change(expr.otherwise))
    elif isinstance(expr, ir.Match):
        expr = ir.Match(expr.args, tuple([ir.Arm(a.pattern, change(a.body)) for a in expr.arms]))
    elif isinstance(expr, ir.Loop):
        expr = ir.Loop(expr.args, expr.params, change(expr.body))
    else:
        return let
    return ir.Let(let.targets, expr, let.span, let.aliases)


def all_blocks(block: ir.Block) -> Iterator[ir.Block]:
    stack = [block]
    while stack:
        block = stack.pop()
        yield block
        for let in reversed(block.lets):
            stack.extend(reversed(blocks_of(let.expr)))


def all_lets(block: ir.Block) -> Iterator[ir.Let]:
    """Every binding, each before those nested in it and after those that it reads."""
    stack = [iter(block.lets)]
    while stack:
        for let in stack[-1]:
            yield let
            if inner := blocks_of(let.expr):
                stack.extend(iter(b.lets) for b in reversed(inner))
                break
        else:
            stack.pop()


def operands(block: ir.Block) -> Iterator[ir.Atom]:
    for inner in all_blocks(block):
        for let in inner.lets:
            yield from let.expr.args
        yield from inner.exit.args


def use_counts(block: ir.Block) -> Counter[ir.Atom]:
    return Counter(operands(block))


def depth(block: ir.Block) -> int:
    return max((1 + depth(b) for let in block.lets for b in blocks_of(let.expr)), default=0)


def subpatterns(pattern: ir.Pattern) -> Iterator[ir.Pattern]:
    yield pattern
    if isinstance(pattern, ir.Destructure):
        for inner in pattern.fields:
            yield from subpatterns(inner)
    elif isinstance(pattern, ir.Alias):
        yield from subpatterns(pattern.pattern)
        yield pattern.var


def pattern_vars(pattern: ir.Pattern) -> list[ir.Var]:
    return [p for p in subpatterns(pattern) if isinstance(p, ir.Var)]


def binders(let: ir.Let) -> list[ir.Var]:
    """The variables that a binding defines, apart from those of the bindings nested in it."""
    found = list(let.targets)
    if isinstance(let.expr, ir.Loop):
        found += let.expr.params
    elif isinstance(let.expr, ir.Match):
        for arm in let.expr.arms:
            found += pattern_vars(arm.pattern)
    return found


def defined(block: ir.Block) -> set[ir.Var]:
    return {var for let in all_lets(block) for var in binders(let)}


def free_vars(block: ir.Block) -> list[ir.Var]:
    inside = defined(block)
    used = dict.fromkeys(operands(block))
    return [atom for atom in used if isinstance(atom, ir.Var) and atom not in inside]


def exits(block: ir.Block, *jumps: ir.Jump) -> Iterator[ir.Exit]:
    """The exits of the given kinds that leave `block`, not those that end inside it."""
    if block.exit.jump in jumps:
        yield block.exit
    for let in block.lets:
        if inner := blocks_of(let.expr):
            passing = _passing(let, jumps)
            for child in inner if passing else ():
                yield from exits(child, *passing)


def map_exits(
    block: ir.Block, jumps: Sequence[ir.Jump], change: Callable[[ir.Block], ir.Block]
) -> ir.Block:
    """Apply `change` to each block whose exit `exits` would find."""
    lets = []
    for let in block.lets:
        if blocks_of(let.expr) and (passing := _passing(let, jumps)):
            let = map_blocks(let, partial(map_exits, jumps=passing, change=change))
        lets.append(let)
    block = ir.Block(tuple(lets), block.exit)
    return change(block) if block.exit.jump in jumps else block


def _passing(let: ir.Let, jumps: Sequence[ir.Jump]) -> list[ir.Jump]:
    caught = [ir.Jump.YIELD]
    if isinstance(let.expr, ir.Loop):
        caught += [ir.Jump.BREAK, ir.Jump.CONTINUE]
    return [jump for jump in jumps if jump not in caught]


def arrivals(let: ir.Let) -> list[ir.Exit]:
    """The exits that give the targets of a branch or a loop their values."""
    if isinstance(let.expr, ir.Loop):
        return list(exits(let.expr.body, ir.Jump.BREAK))
    return [b.exit for b in blocks_of(let.expr) if b.exit.jump is ir.Jump.YIELD]


class Renamer:
    """Copies code, giving each binder a new variable and each free atom its entry in `mapping`."""

    def __init__(self, mapping: Mapping[ir.Atom, ir.Atom] | None = None) -> None:
        self.mapping: dict[ir.Atom, ir.Atom] = dict(mapping or {})

    def bind(self, var: ir.Var) -> ir.Var:
        self.mapping[var] = fresh = ir.Var(var.name, var.type, var.span, var.type_span)
        return fresh

    def atom(self, atom: ir.Atom) -> ir.Atom:
        return self.mapping.get(atom, atom)

    def atoms(self, atoms: Iterable[ir.Atom]) -> tuple[ir.Atom, ...]:
        return tuple([self.atom(atom) for atom in atoms])

    def pattern(self, pattern: ir.Pattern) -> ir.Pattern:
        match pattern:
            case ir.Var():
                return self.bind(pattern)
            case ir.Destructure():
                return replace(pattern, fields=tuple(map(self.pattern, pattern.fields)))
            case ir.Alias():
                return ir.Alias(self.pattern(pattern.pattern), self.bind(pattern.var), pattern.span)
        return pattern

    def expr(self, expr: ir.Expr) -> ir.Expr:
        args = self.atoms(expr.args)
        match expr:
            case ir.Prim():
                return ir.Prim(args, expr.op, expr.attrs)
            case ir.If():
                return ir.If(args, self.block(expr.then), self.block(expr.otherwise))
            case ir.Match():
                arms = [
                    ir.Arm(self.pattern(arm.pattern), self.block(arm.body)) for arm in expr.arms
                ]
                return ir.Match(args, tuple(arms))
            case ir.Loop():
                return ir.Loop(args, tuple(map(self.bind, expr.params)), self.block(expr.body))
        return replace(expr, args=args)

    def let(self, let: ir.Let) -> Iterable[ir.Let]:
        expr = self.expr(let.expr)
        return [ir.Let(tuple([self.bind(var) for var in let.targets]), expr, let.span)]

    def exit(self, exit_: ir.Exit) -> ir.Exit:
        return ir.Exit(exit_.jump, self.atoms(exit_.args), exit_.span, exit_.message)

    def block(self, block: ir.Block) -> ir.Block:
        lets: list[ir.Let] = []
        for let in block.lets:
            lets.extend(self.let(let))
        return ir.Block(tuple(lets), self.exit(block.exit))

    def function(self, function: ir.Function) -> ir.Function:
        params = tuple(map(self.bind, function.params))
        return replace(function, params=params, body=self.block(function.body))


def callees(function: ir.Function) -> list[str]:
    exprs = (let.expr for let in all_lets(function.body))
    return list(dict.fromkeys(e.function for e in exprs if isinstance(e, ir.Call | ir.Closure)))


def components(root: T, successors: Callable[[T], Iterable[T]]) -> list[list[T]]:
    """Tarjan's strongly connected components of what `root` reaches, callees first."""
    number: dict[T, int] = {root: 0}
    low, trail, done, found = {root: 0}, [root], set(), []
    stack = [(root, iter(successors(root)))]
    while stack:
        node, pending = stack[-1]
        for child in pending:
            if child not in number:
                number[child] = low[child] = len(number)
                trail.append(child)
                stack.append((child, iter(successors(child))))
                break
            if child not in done:
                low[node] = min(low[node], number[child])
        else:
            stack.pop()
            if stack:
                low[stack[-1][0]] = min(low[stack[-1][0]], low[node])
            if low[node] == number[node]:
                group = [trail.pop()]
                while group[-1] != node:
                    group.append(trail.pop())
                done.update(group)
                found.append(group[::-1])
    return found


def call_groups(program: ir.Program) -> list[list[str]]:
    """The reachable functions, grouped by mutual recursion, callees first."""
    return components(program.entry, lambda name: callees(program.functions[name]))


def recursive_groups(program: ir.Program) -> dict[str, list[str]]:
    """For each function that can call itself, the functions in that cycle."""
    return {
        name: group
        for group in call_groups(program)
        if len(group) > 1 or group[0] in callees(program.functions[group[0]])
        for name in group
    }


def reachable(program: ir.Program) -> ir.Program:
    """Without the functions that the entry cannot reach, and in call order with the entry last."""
    names = [name for group in call_groups(program) for name in reversed(group)]
    return ir.Program({name: program.functions[name] for name in names}, program.entry)


def unchanged_params(function: ir.Function) -> set[int]:
    """The positions that every call of `function` to itself passes on as they came."""
    kept = set(range(len(function.params)))
    for let in all_lets(function.body):
        if isinstance(let.expr, ir.Call | ir.Closure) and let.expr.function == function.name:
            args = let.expr.args
            kept = {i for i in kept if i < len(args) and args[i] is function.params[i]}
    return kept


def map_functions(program: ir.Program, change: Callable[[ir.Function], ir.Function]) -> ir.Program:
    return ir.Program({name: change(f) for name, f in program.functions.items()}, program.entry)


def weights(program: ir.Program) -> list[ir.Weight]:
    atoms = (a for f in reachable(program).functions.values() for a in operands(f.body))
    return list(dict.fromkeys(a for a in atoms if isinstance(a, ir.Weight)))


def named_weights(program: ir.Program) -> dict[str, ir.Weight]:
    found: dict[str, ir.Weight] = {}
    for weight in weights(program):
        found[unique(weight.name, found)] = weight
    return found


def named_parts(weights: Mapping[str, ir.Weight]) -> dict[str, tuple[str, str]]:
    """A name for each scale and zero point, with its weight's name and which of the two it is."""
    found: dict[str, tuple[str, str]] = {}
    taken = set(weights)
    for name, weight in weights.items():
        for part in weight.quantized.parts if weight.quantized else ():
            taken.add(own := unique(f"{name}.{part}", taken))
            found[own] = name, part
    return found


def annotations(function: ir.Function) -> Iterator[ty.Type]:
    bound = (var for let in all_lets(function.body) for var in binders(let))
    yield from (var.type for var in (*function.params, *bound) if var.type is not None)
    if function.result is not None:
        yield function.result


def unique(name: str, taken: Mapping[str, object] | set[str]) -> str:
    """`name`, or the first of `name_1`, `name_2`... found free by doubling and halving."""
    if name not in taken:
        return name
    low, high = 0, 1
    while f"{name}_{high}" in taken:
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if f"{name}_{middle}" in taken else (low, middle)
    return f"{name}_{high}"
