"""Code that asks whether this processor has the instructions that a model was built for."""

from __future__ import annotations

from llvmlite import ir as ll

from relayish.backend.kernels.code import Code
from relayish.backend.kernels.vectors import WORD, Value, call
from relayish.ir import dtypes as dt

_A, _B, _C, _D = range(4)
_EXTENDED = 0x80000001
X86 = {
    "sse3": (1, 0, _C, 0), "ssse3": (1, 0, _C, 9), "fma": (1, 0, _C, 12), "cx16": (1, 0, _C, 13),
    "sse4.1": (1, 0, _C, 19), "sse4.2": (1, 0, _C, 20), "crc32": (1, 0, _C, 20),
    "movbe": (1, 0, _C, 22), "popcnt": (1, 0, _C, 23), "xsave": (1, 0, _C, 27),
    "avx": (1, 0, _C, 28), "f16c": (1, 0, _C, 29), "bmi": (7, 0, _B, 3), "avx2": (7, 0, _B, 5),
    "bmi2": (7, 0, _B, 8), "avx512f": (7, 0, _B, 16), "avx512dq": (7, 0, _B, 17),
    "avx512cd": (7, 0, _B, 28), "avx512bw": (7, 0, _B, 30), "avx512vl": (7, 0, _B, 31),
    "avx512vnni": (7, 0, _C, 11), "avxvnni": (7, 1, _A, 4), "sahf": (_EXTENDED, 0, _C, 0),
    "lzcnt": (_EXTENDED, 0, _C, 5),
}  # fmt: skip
"""For each feature, CPUID's leaf, sub-leaf, register and bit. xsave's says that it is in use."""
_SAVED_STATE = {"avx": 0x06, "avx512f": 0xE6}
_HWCAP, _HWCAP_DOT, _WINDOWS_DOT = 16, 1 << 20, 43
# cpuid(leaf, sub-leaf, out), in System V's convention. As inline assembly it would need LLVM's x86
# parser, which llvmlite has only on x86.
_CPUID = bytes.fromhex("53 89f8 89f1 4889d7 0fa2 8907 895f04 894f08 89570c 5b c3")
_BYTES = ", ".join(f"i8 {byte}" for byte in _CPUID)
CPUID_MODULE = (
    "define x86_64_sysvcc void @relayish_cpuid(i64, i64, i64) naked noinline nounwind optnone "
    f"prologue [{len(_CPUID)} x i8] [{_BYTES}] {{ unreachable }}"
)


def for_any_processor(k: Code) -> None:
    """Keeps this function to the instructions that all of its kind have."""
    if k.target.triple.startswith("x86_64"):
        features = ",".join("+xsave" if name == "xsave" else f"-{name}" for name in X86)
        for text in ('"target-cpu"="x86-64"', f'"target-features"="{features}"'):
            set.add(k.builder.function.attributes, text)  # llvmlite's own `add` takes only keywords


def suits(k: Code) -> Value:
    triple, has = k.target.triple, k.target.has
    if triple.startswith("x86_64"):
        return _x86_suits(k)
    if not has("dotprod") or "apple" in triple:  # Apple's that are named all have it.
        return k.number(1, dt.BOOL)
    if "windows" in triple:
        return k.call("IsProcessorFeaturePresent", _WINDOWS_DOT).astype(dt.INT32) != 0
    return k.call("getauxval", _HWCAP) & _HWCAP_DOT != 0


def _x86_suits(k: Code) -> Value:
    b, out = k.builder, k.stack(16)
    cpuid = ll.Function(b.module, ll.FunctionType(ll.VoidType(), [WORD] * 3), "relayish_cpuid")
    cpuid.calling_convention = "x86_64_sysvcc"

    def register(leaf: int, part: int, which: int) -> Value:
        b.call(cpuid, [WORD(leaf), WORD(part), out.raw])
        return k.load(out, which, dt.UINT32).to_word()

    masks: dict[tuple[int, int, int], int] = {}
    for name, (leaf, part, which, bit) in X86.items():
        if k.target.has(name):
            masks[leaf, part, which] = masks.get((leaf, part, which), 0) | 1 << bit
    found = k.variable(k.number(1, dt.BOOL))
    for (leaf, part, which), mask in masks.items():
        exists = register(leaf & 0x80000000, 0, _A) >= leaf
        found.set(found.get() & exists & (register(leaf, part, which) & mask == mask))
    if state := max(bits * k.target.has(name) for name, bits in _SAVED_STATE.items()):
        with k.when(found.get()):
            saved = k.word(call(b, "llvm.x86.xgetbv", WORD, [ll.IntType(32)(0)]))
            found.set(saved & state == state)
    return found.get()
