"""Four products of bytes, added to each 32-bit lane, in each processor's way. All are exact.

x86's plain `vpmaddubsw` is not: two products of a full unsigned byte overflow its 16 bits.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir as ll

from relayish.backend.kernels.vectors import Value, call, constant
from relayish.backend.target import Target

VNNI, SDOT, SIGNS, PAIRS = "vnni", "sdot", "signs", "pairs"
SPARE_REGISTERS = {VNNI: 0, SDOT: 0, SIGNS: 3, PAIRS: 3}


def method_for(target: Target) -> str:
    """SIGNS cannot negate a weight of -128, so such a matrix takes PAIRS."""
    size = target.vectors.bytes
    if target.has("avx512vnni") or (target.has("avxvnni") and size <= 32):
        return VNNI
    if target.has("dotprod") and size == 16:
        return SDOT
    return SIGNS if target.has("avx2") and size == 32 else PAIRS


def instructions(target: Target) -> str:
    """What the method is called, for people."""
    if (method := method_for(target)) == VNNI:
        return "AVX-512 VNNI" if target.has("avx512vnni") else "AVX-VNNI"
    return {SDOT: "Arm's dot product", SIGNS: "AVX2", PAIRS: "16-bit multiplies"}[method]


def is_signed(method: str) -> bool:
    """Whether the rows' bytes are. The matrix's always are."""
    return method != VNNI


def multiply_add(method: str, row: Value, matrix: Value, total: Value) -> Value:
    b, lanes, sums = total.builder, total.lanes, total.raw.type

    def cut(value: Value, bits: int) -> Any:
        return b.bitcast(value.raw, ll.VectorType(ll.IntType(bits), lanes * 32 // bits))

    if method == VNNI:
        name = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"
        return total.like(call(b, name, sums, [total.raw, row.raw, matrix.raw]))
    if method == SDOT:
        name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
        return total.like(call(b, name, sums, [total.raw, cut(matrix, 8), cut(row, 8)]))
    words = cut(total, 16).type
    if method == SIGNS:
        # With its sign moved to the weight, a byte is at most 128, and two products fit.
        signs = cut(row, 8)
        sizes = call(b, "llvm.abs.v32i8", signs.type, [signs, ll.IntType(1)(0)])
        signed = call(b, "llvm.x86.avx2.psign.b", signs.type, [cut(matrix, 8), signs])
        pairs = call(b, "llvm.x86.avx2.pmadd.ub.sw", words, [sizes, signed])
        return total + total.like(
            call(b, "llvm.x86.avx2.pmadd.wd", sums, [pairs, constant(words, 1)])
        )
    eight, sides = constant(words, 8), (cut(row, 16), cut(matrix, 16))
    for halves in ([b.shl(side, eight) for side in sides], sides):
        total = total + _pairs(total, *(b.ashr(half, eight) for half in halves))
    return total


def _pairs(like: Value, left: Any, right: Any) -> Value:
    """Sums of neighbouring products of 16-bit numbers, as LLVM knows them for one instruction."""
    b, wide = like.builder, ll.VectorType(like.raw.type.element, 2 * like.lanes)
    products = b.mul(b.sext(left, wide), b.sext(right, wide))
    picks = (ll.Constant(like.raw.type, list(range(i, 2 * like.lanes, 2))) for i in (0, 1))
    return like.like(b.add(*(b.shuffle_vector(products, products, pick) for pick in picks)))
