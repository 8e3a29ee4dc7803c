"""Takes out of a loop the work that no step needs from another.

Three parts come of it: a loop that only lists each step's inputs to that work; the work, for
whoever can do it for all the steps together; and the rest of the loop, which walks the results.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from relayish.ir import nodes as ir
from relayish.ir import types as ty
from relayish.ir import walk
from relayish.ir.lists import CONS, list_of
from relayish.ir.prune import prune
from relayish.ops.record import Family
from relayish.passes import loops, speculation, traits
from relayish.passes.code import Code
from relayish.passes.emit import integer
from relayish.passes.vectorise.scope import block_of, reads

LEAVING = (ir.Jump.BREAK, ir.Jump.CONTINUE, ir.Jump.RETURN)
Edges = dict[ir.Atom, list[ir.Atom]]


def escapes(let: ir.Let) -> bool:
    return bool(walk.blocks_of(let.expr)) and any(walk.exits(traits.alone(let), *LEAVING))


def _reach(start: Iterable[ir.Atom], edges: Edges) -> set[ir.Atom]:
    found, stack = set[ir.Atom](), list(start)
    while stack:
        if isinstance(atom := stack.pop(), ir.Var) and atom not in found:
            found.add(atom)
            stack += edges.get(atom, ())
    return found


class Dependence:
    """What each variable of a loop's body needs, by its operands and by the branches around it.
    An inner loop counts as one binding."""

    def __init__(self, let: ir.Let, is_costly: Callable[[ir.Let], bool]) -> None:
        assert isinstance(let.expr, ir.Loop)
        self.let, self.loop = let, let.expr
        self.blocks = loops.outside_loops(self.loop.body)
        self.needs: Edges = defaultdict(list)
        self.around: dict[ir.Block, list[ir.Atom]] = {self.loop.body: []}
        self.steering: list[ir.Atom] = []
        """What decides whether there is another step."""
        for block in self.blocks:
            self._read(block)
        self.feeds: Edges = defaultdict(list)
        for target, sources in self.needs.items():
            for source in sources:
                self.feeds[source].append(target)
        self.inside = {*self.needs, *self.loop.params}
        self.varying = _reach(self.loop.params, self.feeds)
        whole = (x for b in self.blocks for x in b.lets if type(x.expr) not in (ir.If, ir.Match))
        made = (var for x in whole if is_costly(x) for var in x.targets if var in self.varying)
        self.costly = _reach(made, self.feeds)
        """What a loop that only lists inputs must not compute."""

    def _read(self, block: ir.Block) -> None:
        for let in block.lets:
            is_branch = isinstance(let.expr, ir.If | ir.Match)
            sources = let.expr.args if is_branch else reads(let)
            for var in walk.binders(let) if is_branch else let.targets:
                self.needs[var] += (*sources, *self.around[block])
            self.steering += sources if escapes(let) else ()
            for side in walk.blocks_of(let.expr) if is_branch else ():
                self.around[side] = [*self.around[block], *sources]
                if side.exit.jump is ir.Jump.YIELD:
                    for var, value in zip(let.targets, side.exit.args, strict=True):
                        self.needs[var].append(value)
        if block.exit.jump is ir.Jump.CONTINUE:
            for param, value in zip(self.loop.params, block.exit.args, strict=True):
                self.needs[param].append(value)

    def late(self, params: Iterable[ir.Atom] = ()) -> set[ir.Atom]:
        """What depends on the costly work of earlier steps, or on these parameters."""
        return _reach([*self.costly.intersection(self.loop.params), *params], self.feeds)

    def runs(self) -> Iterator[tuple[ir.Block, list[ir.Let]]]:
        """The stretches of bindings that no exit interrupts, outermost first."""
        for block in self.blocks:
            for leaves, lets in itertools.groupby(block.lets, escapes):
                if not leaves:
                    yield block, list(lets)

    def fission(
        self, block: ir.Block, run: Sequence[ir.Let], late: set[ir.Atom], everything: bool = False
    ) -> Fission | str:
        """Of the costly work in `run`, or of `everything` there; or else why there is none."""
        if not self.costly.isdisjoint(self.steering) or loops.returns_in_loop(self.loop.body):
            return "whether the loop goes on depends on a result"
        own = [param for param in self.loop.params if param not in late]
        driving = _reach([*self.steering, *own], self.needs)
        free = [
            let
            for let in run
            if late.isdisjoint(reads(let))
            and driving.isdisjoint(let.targets)
            and not self.varying.isdisjoint(reads(let))
        ]
        work, wanted = list[ir.Let](), set[ir.Atom]()
        for let in reversed(free):
            is_last = everything or not (self.costly.isdisjoint(let.targets) or _adds_bulk(let))
            if is_last or not wanted.isdisjoint(let.targets):
                work.insert(0, let)
                wanted.update(reads(let))
        steady = self._steady(wanted)
        inputs = [var for var in reads(*steady, *work) if var in self.inside]
        listing = _reach([*driving, *inputs, *self.around[block]], self.needs)
        if not work or not self.costly.isdisjoint(listing):
            return "it depends on what the steps before it computed"
        return Fission(self.let, self.loop, block, steady, work, inputs, listing, self.costly)

    def _steady(self, wanted: set[ir.Atom]) -> list[ir.Let]:
        """The bindings behind these that are the same at every step, but are still in the loop."""
        found, wanted = list[ir.Let](), wanted - self.varying
        for let in reversed(list(walk.all_lets(self.loop.body))):
            if not wanted.isdisjoint(let.targets) and self.varying.isdisjoint(reads(let)):
                if not escapes(let):
                    found.insert(0, let)
                    wanted.update(reads(let))
        return found


def _adds_bulk(let: ir.Let) -> bool:
    return isinstance(let.expr, ir.Prim) and speculation.grows(let)


@dataclass
class Fission:
    """`work` is in `block`, and reads `inputs` and what `steady` makes. `listing` are the variables
    that the first loop needs."""

    let: ir.Let
    loop: ir.Loop
    block: ir.Block
    steady: list[ir.Let]
    work: list[ir.Let]
    inputs: list[ir.Var]
    listing: set[ir.Atom]
    costly: set[ir.Atom]

    @property
    def outputs(self) -> list[ir.Var]:
        uses = walk.use_counts(self.loop.body) - walk.use_counts(block_of(self.work))
        return [var for let in self.work for var in let.targets if uses[var]]

    def collect(self, out: Code) -> tuple[ir.Var, ...]:
        """Emit the first loop. It gives the number of steps, and for each leaf of the inputs a
        list, last step first."""
        types = traits.leaf_types(*map(ir.type_of, self.inputs))
        state = [ir.Var("", t, out.span) for t in (ty.INT, *map(list_of, types))]

        def listed(step: Code, count: ir.Atom, *lists: ir.Atom) -> list[ir.Atom]:
            return [step.plus(count, 1), *map(step.cons, step.leaves(*self.inputs), lists)]

        def ended(block: ir.Block) -> ir.Block:
            given = block.exit.args[-len(state) :]
            return replace(block, exit=ir.Exit(ir.Jump.BREAK, given, block.exit.span))

        body = loops.carrying(self._listed(self.loop.body), state, self.work[-1], listed, LEAVING)
        body = walk.map_exits(body, [ir.Jump.BREAK, ir.Jump.RETURN], ended)
        first = (*self.loop.args, integer(0), *(out.nil(list_of(t)) for t in types))
        results = tuple(replace(var) for var in state)
        whole = ir.Let(results, ir.Loop(first, (*self.loop.params, *state), body), self.let.span)
        ending = ir.Exit(ir.Jump.RETURN, results)
        made = walk.Renamer().block(prune(ir.Block((whole,), ending), self._may_go))
        out.lets += made.lets
        return made.exit.args  # type: ignore[return-value]

    def _may_go(self, let: ir.Let) -> bool:
        """A read that fails still ends a loop that nothing else would."""
        is_read = traits.family(let) is Family.VIEW and not traits.is_pure(let)
        return not (is_read and all(x in self.listing or x not in self._inside for x in reads(let)))

    @property
    def _inside(self) -> set[ir.Var]:
        return walk.defined(traits.alone(self.let))

    def _listed(self, block: ir.Block) -> ir.Block:
        """Without the branches and loops that the first loop does not need."""
        lets = []
        for let in block.lets:
            if isinstance(let.expr, ir.If | ir.Match):
                holds = self.block in walk.all_blocks(traits.alone(let))
                checks = traits.is_assertion(let) and let.expr.args[0] in self.listing
                stays = holds or checks or escapes(let) or not self.listing.isdisjoint(let.targets)
                if stays and let is not self.work[-1]:
                    lets.append(walk.map_blocks(let, self._listed))
                    continue
            is_kept = not walk.blocks_of(let.expr) or not self.listing.isdisjoint(let.targets)
            lets += [let] if is_kept or let is self.work[-1] else []
        return ir.Block(tuple(lets), block.exit)

    def rest(self, out: Code, results: Sequence[ir.Atom]) -> None:
        """Emit the last loop, given for each leaf of the outputs a list, first step first."""
        outputs, gone = self.outputs, set(self.work[1:])
        state = [ir.Var("ahead", one.type, out.span) for one in results]

        def read(step: Code, *lists: ir.Atom) -> list[ir.Atom]:
            cells = [step.popped(one) for one in lists]
            heads = (head for head, _ in cells)
            for var in outputs:
                step.copy(var, step.assembled(ir.type_of(var), heads))
            return [tail for _, tail in cells]

        lets = tuple(let for let in self.block.lets if let not in gone)
        body = loops.swap_blocks(self.loop.body, {self.block: replace(self.block, lets=lets)})
        body = loops.carrying(body, state, self.work[0], read)
        loop = ir.Loop((*self.loop.args, *results), (*self.loop.params, *state), body)
        out.lets.append(replace(self.let, expr=loop))

    def only_lists(self) -> list[tuple[int, ir.Atom]] | None:
        """If all that the rest does is to put outputs on lists: for each result of the loop, the
        output's position, and the list that it starts from."""
        loop, made, outputs = self.loop, traits.definitions(self.loop.body), self.outputs
        again, ends = (list(walk.exits(loop.body, *j)) for j in (LEAVING[1:], LEAVING[:1]))
        if again != [self.block.exit] or again[0].jump is ir.Jump.RETURN or not ends:
            return None
        found, conses = [], set()
        for given in zip(*(exit_.args for exit_ in ends), strict=True):
            if len(set(given)) > 1 or given[0] not in loop.params:
                return None
            place = loop.params.index(given[0])
            cons = made.get(again[0].args[place])
            if cons is None or getattr(cons.expr, "constructor", None) is not CONS:
                return None
            if cons.expr.args[0] not in outputs or cons.expr.args[1] is not given[0]:
                return None
            conses.add(cons)
            found.append((outputs.index(cons.expr.args[0]), loop.args[place]))
        others = {x for b in loops.outside_loops(loop.body) for x in b.lets if not escapes(x)}
        others -= {*self.work, *self.steady, *conses}
        is_done = all(traits.is_pure(x) or self.listing & {*x.targets} for x in others)
        raises = any(x.jump is ir.Jump.RAISE for x in (loop.body.exit, self.block.exit))
        return found if is_done and not raises else None
