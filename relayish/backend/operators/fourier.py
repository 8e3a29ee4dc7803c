"""The Fourier transform."""

from __future__ import annotations

from relayish.backend import words as w
from relayish.backend.kernels.fourier import LONGEST_SIDE_BY_SIDE, RADICES, Fourier, radices_of
from relayish.backend.layout import Held
from relayish.backend.operators.use import Use, lowers
from relayish.ir import dtypes as dt

_TOO_LONG = "a Fourier transform of {} points is given, or asked for, {}"


@lowers("fourier_passes")
def _fourier(use: Use) -> Held:
    b, count = use.b, use.value(3)
    re, im, roots = (b.dense(use.tensor(i)) for i in range(3))
    batch = [b.same(*pair) for pair in zip(re.shape[:-1], im.shape[:-1], strict=True)]
    b.same(roots.shape[0], 2)
    n, rows = roots.shape[1], w.times(*batch)
    for length in (re.shape[-1], im.shape[-1], count):
        b.check(w.compare(length, "<=", n), "shape-mismatch", _TOO_LONG, n, length)
    lanes = b.unit.vectors.lanes(dt.of(re.dtype).itemsize)
    together = b.short(
        w.most(1, w.least(rows, w.pick(w.compare(n, "<=", LONGEST_SIDE_BY_SIDE), lanes, 1)))
    )
    out, scratch = b.empty(re.dtype, (*batch, 2, count)), b.empty(re.dtype, (4, together, n))
    is_known = isinstance(n, int) and isinstance(im.shape[-1], int)
    radices = radices_of(n, im.shape[-1] == 0) if is_known else RADICES  # type: ignore[arg-type]
    kernel = Fourier(re.dtype, b.unit.vectors, radices)
    parts = (word for x in (re, im) for word in (x.address, x.shape[-1]))
    call = b.call(
        kernel, rows, together, n, count, *parts, roots.address, out.address, scratch.address
    )
    b.do(call, [x.owner for x in (re, im, roots, out, scratch)])
    return out
