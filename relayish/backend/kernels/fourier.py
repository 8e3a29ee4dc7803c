"""The Fourier transform by Stockham's passes, which need no reordering.

Several rows are transposed to lie side by side, so that every butterfly works on whole vectors.
The real parts of a block come first in memory, and then the imaginary ones.
"""

from __future__ import annotations

import cmath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from relayish.backend.kernels.code import Code, Int
from relayish.backend.kernels.kernel import Kernel
from relayish.backend.kernels.transpose import Transpose
from relayish.backend.kernels.vectors import Value
from relayish.backend.target import Vectors
from relayish.ir import dtypes as dt

ANY_RADIX = 0
RADICES = (8, 4, 2, 3, 5, ANY_RADIX)
LONGEST_SIDE_BY_SIDE = 2048
Complex = tuple[Value, Value]


def radices_of(n: int) -> tuple[int, ...]:
    found = []
    for radix in RADICES[:-1]:
        while n > 1 and n % radix == 0:
            n //= radix
            found.append(radix)
    return (*dict.fromkeys(found), *[ANY_RADIX] * (n > 1))


def _times(a: Complex, re: Value | float, im: Value | float) -> Complex:
    return a[0].fma(re, -(a[1] * im)), a[0].fma(im, a[1] * re)


def _butterfly(xs: Sequence[Complex]) -> list[Complex]:
    """The transform of a few values."""
    n, half = len(xs), len(xs) // 2
    if n == 1:
        return list(xs)
    if n % 2 == 0:
        even, odd = _butterfly(xs[::2]), _butterfly(xs[1::2])
        for k in range(1, half):
            root = cmath.exp(-2j * cmath.pi * k / n)
            odd[k] = (odd[k][1], -odd[k][0]) if 4 * k == n else _times(odd[k], root.real, root.imag)
        pairs = list(zip(even, odd, strict=True))
        sums = [(a[0] + b[0], a[1] + b[1]) for a, b in pairs]
        return sums + [(a[0] - b[0], a[1] - b[1]) for a, b in pairs]
    # Each value is taken with its mirror image, whose roots are the conjugates of its own.
    pairs = list(zip(xs[1 : half + 1], xs[:half:-1], strict=True))
    sums = [(a[0] + b[0], a[1] + b[1]) for a, b in pairs]
    gaps = [(a[0] - b[0], a[1] - b[1]) for a, b in pairs]
    low, high = [], []
    for k in range(half + 1):
        (re, im), across = xs[0], (xs[0][0].of(-0.0),) * 2
        for j, (both, gap) in enumerate(zip(sums, gaps, strict=True), 1):
            root = cmath.exp(-2j * cmath.pi * j * k / n)
            re, im = both[0].fma(root.real, re), both[1].fma(root.real, im)
            across = gap[1].fma(-root.imag, across[0]), gap[0].fma(root.imag, across[1])
        low.append((re + across[0], im + across[1]) if k else (re, im))
        high.append((re - across[0], im - across[1]))
    return low + high[:0:-1]


@dataclass(frozen=True)
class _Pass(Kernel):
    """One factor of `n`. `done` is the product of those before it, and `width` counts the rows."""

    dtype: str
    lanes: int
    radix: int
    arity = 7  # source, target, roots, n, done, width, the radix

    def emit(self, k: Code, *args: Value) -> None:
        source, target, roots, n, done, width, given = args
        radix = k.number(self.radix or given)
        run, count, plane = done * width, n / (done * radix), n * width

        def load(at: Value, lanes: int, mask: Value | None) -> Complex:
            re, im = (k.load(source, at + part, self.dtype, lanes, mask) for part in (0, plane))
            return re, im

        def turned(x: Complex, at: Value) -> Complex:
            return _times(x, k.load(roots, at, self.dtype), k.load(roots, at + n, self.dtype))

        for p, q, lanes, mask in self._places(k, count, run):

            def store(j: Int, y: Complex) -> None:
                at = (p * radix + j) * run + q  # noqa: B023
                k.store(target, at, y[0], mask)  # noqa: B023
                k.store(target, at + plane, y[1], mask)  # noqa: B023

            if self.radix:
                xs = [load((p + count * j) * run + q, lanes, mask) for j in range(self.radix)]
                for j, y in enumerate(_butterfly(xs)):
                    store(j, turned(y, p * done * j) if j else y)
                continue
            with k.loop(radix) as row:
                re, im = (k.variable(k.number(0, self.dtype, lanes)) for _ in range(2))
                power = k.variable(0)
                with k.loop(radix) as column:
                    x = load((p + count * column) * run + q, lanes, mask)
                    x = turned(x, power.get() * count * done)
                    re.set(re.get() + x[0])
                    im.set(im.get() + x[1])
                    later = power.get() + row
                    power.set((later < radix).select(later, later - radix))
                store(row, turned((re.get(), im.get()), p * done * row))

    def _places(
        self, k: Code, count: Value, run: Value
    ) -> Iterator[tuple[Value, Int, int, Value | None]]:
        with k.either(run == 1) as (alone, together):
            with alone, k.loop(count) as p:
                yield p, 0, 0, None
            with together, k.loop(count) as p:
                for q, mask in k.chunks(run, self.lanes):
                    yield p, q, self.lanes, mask


@dataclass(frozen=True)
class Fourier(Kernel):
    """The scratch has two blocks, each for both parts of as many rows as are taken together."""

    dtype: str
    vectors: Vectors
    radices: tuple[int, ...]
    arity = 11

    def needs(self) -> tuple[Kernel, ...]:
        lanes = self.vectors.lanes(dt.of(self.dtype).itemsize)
        passes = (_Pass(self.dtype, lanes, radix) for radix in self.radices)
        return Transpose(self.dtype, self.vectors), *passes

    def emit(self, k: Code, *args: Value) -> None:
        rows, together, n, count, re, re_length, im, im_length, roots, out, scratch = args
        size = dt.of(self.dtype).itemsize
        with k.loop(rows, step=together) as first:
            width = (rows - first).minimum(together)
            plane = n * width * size
            for at, part, length in ((scratch, re, re_length), (scratch + plane, im, im_length)):
                self._move(k, width, length, part + first * length * size, length, at, width)
                k.clear(at + length * width * size, (n - length) * width * size)
            source, target = k.variable(scratch), k.variable(scratch + 2 * plane)
            done = k.variable(1)
            for step in self.needs()[1:]:
                assert isinstance(step, _Pass)
                radix = k.variable(step.radix or 7)
                with k.forever():
                    rest = n / done.get()
                    k.leave_if(rest == 1)
                    if step.radix:
                        k.leave_if(rest / step.radix * step.radix != rest)
                    else:
                        with k.forever():
                            k.leave_if(rest / radix.get() * radix.get() == rest)
                            radix.set(radix.get() + 2)
                    old, new = source.get(), target.get()
                    k.call(step, old, new, roots, n, done.get(), width, radix.get())
                    source.set(new)
                    target.set(old)
                    done.set(done.get() * radix.get())
            with k.when((im_length == 0) & (n & 1 == 0)):
                # A real signal's middle frequency is real, whatever the rounding.
                k.clear(source.get() + plane + (plane >> 1), width * size)
            for part_number in range(2):
                at = out + (2 * first + part_number) * count * size
                self._move(
                    k, count, width, source.get() + plane * part_number, width, at, 2 * count
                )

    def _move(self, k: Code, *args: Value) -> None:
        """A transposition, which of one row or one column is a copy."""
        rows, columns, source, step, target, target_step = args
        is_copy = ((rows == 1) & (target_step == 1)) | ((columns == 1) & (step == 1))
        with k.either(is_copy) as (copies, turns):
            with copies:
                k.copy(target, source, rows * columns * dt.of(self.dtype).itemsize)
            with turns:
                k.call(self.needs()[0], *args)
