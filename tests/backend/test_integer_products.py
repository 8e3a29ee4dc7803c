"""Each instruction set's product of bytes, against sums in int64."""

import numpy as np
import pytest

import relayish as ry
from relayish import Tensor, internal
from relayish.backend.kernels import dot
from relayish.backend.target import host
from relayish.formats.importing import Builder
from relayish.ir.quantized import quantized

WITHOUT = {
    "AVX-512 VNNI": "",
    "AVX-VNNI": "avx512",
    "AVX2": "avx512,avxvnni",
    "16-bit multiplies": "avx,fma,f16c",
}


def extremes(shape, dtype, seed):
    """Whole rows and columns are at the ends of the range, where 16-bit sums would saturate."""
    limits = np.iinfo(dtype)
    x = np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape).astype(dtype)
    x[0], x[-1], x[:, 0], x[:, -1] = limits.max, limits.min, limits.max, limits.min
    return x


def products():
    """A module of two inputs, those, and its exact results. No sum is beyond float32."""
    b, results, expected = Builder("products"), [], []
    args = [extremes(shape, np.uint8, 0).astype(np.float32) for shape in ((29, 203), (3, 64))]
    args[1] = args[1][:1]
    for x, type_ in zip(args, (Tensor[None, 203], Tensor[1, 64]), strict=True):
        given, depth = b.input("x", type_), x.shape[1]
        signed = extremes((depth, 83), np.int8, 1)
        weights = [(signed, 0), (np.maximum(signed, -127), 0)]
        weights.append((extremes((depth, 5), np.uint8, 2), np.array([0, 255, 128, 3, 77])))
        with b.at(b.span):
            for (codes, zero), shift in zip(weights, (128, 0, 9), strict=True):
                rows = internal.fake_quantize(given - shift, np.float32(1), np.float32(shift))
                results.append(b.value(rows @ b.constant(quantized(codes, 1, zero))))
                expected.append((x.astype(np.int64) - shift) @ (codes.astype(np.int64) - zero))
    return b.finish(results), args, expected


@pytest.mark.parametrize("name", WITHOUT)
def test_the_sums_are_exact(monkeypatch, name):
    monkeypatch.setenv("RELAYISH_WITHOUT", WITHOUT[name])
    if dot.instructions(host()) != name:
        pytest.skip(f"this processor lacks {name}")
    module, args, expected = products()
    run = ry.compile(module)
    for got, exact in zip(run(*args), expected, strict=True):
        np.testing.assert_array_equal(got, exact)
    assert f"integer products by {name}," in run.explain()
