"""The Fourier transform by Stockham's passes, which need no reordering.

Several rows are transposed to lie side by side, so that every butterfly works on whole vectors.
The real parts of a block come first in memory, and then the imaginary ones.
"""

from __future__ import annotations

import cmath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from relayish.backend.kernels.code import Code, Int, Variable
from relayish.backend.kernels.kernel import Kernel
from relayish.backend.kernels.transpose import Transpose
from relayish.backend.kernels.vectors import Value
from relayish.backend.target import Vectors
from relayish.ir import dtypes as dt

ANY_RADIX = 0
RADICES = (8, 4, 2, 3, 5, ANY_RADIX)
LONGEST_SIDE_BY_SIDE = 2048
Complex = tuple[Value, Value]


def radices_of(points: int, is_real: bool) -> tuple[int, ...]:
    found, n = [], points // 2 if is_real and points % 2 == 0 else points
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


def _places(
    k: Code, count: Value, run: Value, lanes: int
) -> Iterator[tuple[Value, Int, int, Value | None]]:
    """For each of `count` runs of elements: its number, a place in it, the lanes and their mask."""
    with k.either(run == 1) as (alone, together):
        with alone, k.loop(count) as p:
            yield p, 0, 0, None
        with together, k.loop(count) as p:
            for q, mask in k.chunks(run, lanes):
                yield p, q, lanes, mask


@dataclass(frozen=True)
class _Pass(Kernel):
    """One factor of `n`. `done` is the product of those before it, and `width` counts the rows."""

    dtype: str
    lanes: int
    radix: int
    arity = 8  # source, target, roots, their number, n, done, width, the radix

    def emit(self, k: Code, *args: Value) -> None:
        source, target, roots, points, n, done, width, given = args
        radix = k.number(self.radix or given)
        run, count, plane, apart = done * width, n / (done * radix), n * width, points / n

        def load(at: Value, lanes: int, mask: Value | None) -> Complex:
            re, im = (k.load(source, at + part, self.dtype, lanes, mask) for part in (0, plane))
            return re, im

        def turned(x: Complex, at: Value) -> Complex:
            return _times(
                x, *(k.load(roots, at * apart + part, self.dtype) for part in (0, points))
            )

        for p, q, lanes, mask in _places(k, count, run, self.lanes):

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


@dataclass(frozen=True)
class Fourier(Kernel):
    """The scratch has two blocks, each for both parts of as many rows as are taken together."""

    dtype: str
    vectors: Vectors
    radices: tuple[int, ...]
    arity = 11

    @property
    def lanes(self) -> int:
        return self.vectors.lanes(dt.of(self.dtype).itemsize)

    def needs(self) -> tuple[Kernel, ...]:
        passes = (_Pass(self.dtype, self.lanes, radix) for radix in self.radices)
        return Transpose(self.dtype, self.vectors), *passes

    def emit(self, k: Code, *args: Value) -> None:
        rows, together, points, count, re, re_length, im, im_length, roots, out, scratch = args
        size = dt.of(self.dtype).itemsize
        # A real signal's even and odd samples are the two parts of one of half its length.
        is_halved = (im_length == 0) & (points & 1 == 0)
        n = is_halved.select(points >> 1, points)
        with k.loop(rows, step=together) as first:
            width = (rows - first).minimum(together)
            plane = points * width * size
            source, target = k.variable(scratch), k.variable(scratch + 2 * plane)

            def fetch(at: Value, part: Value, length: Value) -> None:
                self._move(k, width, length, part + first * length * size, length, at, width)
                k.clear(at + length * width * size, (points - length) * width * size)

            with k.either(is_halved) as (halved, whole):
                with halved:
                    fetch(target.get(), re, re_length)
                    self._deal(k, target.get(), scratch, n, width)
                with whole:
                    fetch(scratch, re, re_length)
                    fetch(scratch + plane, im, im_length)
            self._passes(k, source, target, roots, points, n, width)
            with k.when(is_halved):
                self._join(k, source.get(), target.get(), roots, n, count, width)
                source.set(target.get())
            for part in range(2):
                at = out + (2 * first + part) * count * size
                self._move(k, count, width, source.get() + plane * part, width, at, 2 * count)

    def _passes(self, k: Code, source: Variable, target: Variable, *args: Value) -> None:
        """They go to and fro between the blocks, and leave the result in `source`."""
        (roots, points, n, width), done = args, k.variable(1)
        for step in self.needs()[1:]:
            assert isinstance(step, _Pass)
            radix = k.variable(step.radix or 7)
            with k.forever():
                k.leave_if((rest := n / done.get()) == 1)
                if step.radix:
                    k.leave_if(rest / step.radix * step.radix != rest)
                else:
                    with k.forever():
                        k.leave_if(rest / radix.get() * radix.get() == rest)
                        radix.set(radix.get() + 2)
                old, new = source.get(), target.get()
                k.call(step, old, new, roots, points, n, done.get(), width, radix.get())
                source.set(new)
                target.set(old)
                done.set(done.get() * radix.get())

    def _deal(self, k: Code, source: Value, target: Value, n: Value, width: Value) -> None:
        for j, q, lanes, mask in _places(k, n, width, self.lanes):
            for part in range(2):
                sample = k.load(source, (2 * j + part) * width + q, self.dtype, lanes, mask)
                k.store(target, (part * n + j) * width + q, sample, mask)

    def _join(self, k: Code, *args: Value) -> None:
        """A frequency and its mirror image give those of the even samples and of the odd ones."""
        source, target, roots, n, count, width = args
        for j, q, lanes, mask in _places(k, count, width, self.lanes):
            own = (j < n).select(j, j - n)
            (a, b), (c, d) = (
                [
                    k.load(source, (at + part) * width + q, self.dtype, lanes, mask)
                    for part in (0, n)
                ]
                for at in (own, (own == 0).select(own, n - own))
            )
            cos, sin = (k.load(roots, j + part, self.dtype) for part in (0, 2 * n))
            odd = _times((b + d, c - a), cos, (own == 0).select(sin.of(0), sin))
            k.store(target, j * width + q, (a + c + odd[0]) * 0.5, mask)
            k.store(target, (j + 2 * n) * width + q, (b - d + odd[1]) * 0.5, mask)

    def _move(self, k: Code, *args: Value) -> None:
        """A transposition, which of one row or one column is a copy."""
        rows, columns, source, step, target, target_step = args
        is_copy = ((rows == 1) & (target_step == 1)) | ((columns == 1) & (step == 1))
        with k.either(is_copy) as (copies, turns):
            with copies:
                k.copy(target, source, rows * columns * dt.of(self.dtype).itemsize)
            with turns:
                k.call(self.needs()[0], *args)
