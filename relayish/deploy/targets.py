"""The `target` and the `cpu` that a user names, as a `Target` whose features can be checked."""

from __future__ import annotations

import re
from typing import Any

from relayish.backend.standalone.processor import X86
from relayish.backend.target import Target, host
from relayish.diagnostics import Error, error, suggest

_ARCHITECTURES = {
    "x86_64": "x86_64", "x86-64": "x86_64", "amd64": "x86_64", "aarch64": "aarch64",
    "arm64": "aarch64", "wasm32": "wasm32",
}  # fmt: skip
_SYSTEMS = {
    "android": "unknown-linux-android", "musl": "unknown-linux-musl", "linux": "unknown-linux-gnu",
    "ios": "apple-ios14.0", "macos|darwin|apple": "apple-macosx11.0",
    "mingw|windows-gnu": "pc-windows-gnu", "windows": "pc-windows-msvc",
}  # fmt: skip
_V2 = "sse3 ssse3 sse4.1 sse4.2 crc32 popcnt cx16 sahf"
_V3 = f"{_V2} avx avx2 fma f16c bmi bmi2 lzcnt movbe xsave"
_V4 = f"{_V3} avx512f avx512dq avx512cd avx512bw avx512vl"
_WASM = "simd128 bulk-memory nontrapping-fptoint sign-ext"
_LEVELS: dict[str, list[tuple[str, str, str, str]]] = {
    "x86_64": [
        (
            "AVX2 and FMA", "x86-64-v3", _V3,
            "x86-64-v3 avx2 haswell broadwell skylake znver1 znver2 znver3",
        ),
        ("SSE2", "x86-64", "", "x86-64 generic"),
        ("SSE4.2", "x86-64-v2", _V2, "x86-64-v2 nehalem westmere sandybridge ivybridge"),
        ("AVX2 and AVX-VNNI", "x86-64-v3", f"{_V3} avxvnni", "alderlake raptorlake meteorlake"),
        ("AVX-512", "x86-64-v4", _V4, "x86-64-v4 avx512 skylake-avx512"),
        (
            "AVX-512 with VNNI", "x86-64-v4", f"{_V4} avx512vnni",
            "cascadelake icelake-client icelake-server tigerlake sapphirerapids znver4 znver5",
        ),
    ],
    "aarch64": [
        ("NEON", "generic", "neon", "generic cortex-a53 cortex-a57 cortex-a72 cortex-a73"),
        (
            "NEON with the dot product", "generic", "neon dotprod",
            "dotprod cortex-a55 cortex-a76 cortex-a77 cortex-a78 cortex-x1 neoverse-n1 neoverse-n2 "
            "neoverse-v1 neoverse-v2 apple-m1 apple-m2 apple-m3 apple-m4",
        ),
    ],
    "wasm32": [("WebAssembly SIMD", "generic", _WASM, "generic")],
}  # fmt: skip
"""What each is called, LLVM's processor, its features, and the names for it. The first is usual."""


def _unknown(what: str, given: Any, known: list[str], more: str = "") -> Error:
    notes = [f"`{what}` is one of {', '.join(known)}{more}"]
    message = f"there is no {what} {given!r}"
    return error("bad-argument", message, hint=suggest(str(given), known), notes=notes)


def _triple(given: Any) -> str:
    """An architecture alone is for Linux, unless it is this machine's."""
    known = "|".join(_ARCHITECTURES)
    parts = re.fullmatch(rf"({known})(?:-([\w.-]+))?", given) if isinstance(given, str) else None
    if parts is not None:
        architecture, rest = _ARCHITECTURES[parts[1]], parts[2]
        if architecture == "wasm32":
            return "wasm32-unknown-wasi"
        if rest is None:
            own = _triple(host().triple)
            return own if own.startswith(architecture) else f"{architecture}-{_SYSTEMS['linux']}"
        for words, system in _SYSTEMS.items():
            if re.search(rf"\b({words})", rest):
                return f"{architecture}-{system}"
    more = "; the first two may end in -linux, -macos or -windows"
    raise _unknown("target", given, list(_LEVELS), more)


def target_for(target: Any, cpu: Any, kind: str) -> Target:
    usual = "wasm32" if kind == ".wasm" else host().triple
    triple = _triple(
        usual if target is None or (target == "native" and kind != ".wasm") else target
    )
    if kind != ".a":  # zig links for Windows against MinGW's runtime, which lacks MSVC's helpers
        triple = triple.replace("windows-msvc", "windows-gnu")
    levels = _LEVELS[architecture := triple.partition("-")[0]]
    if kind != ".a" and (kind == ".wasm") != (architecture == "wasm32"):
        raise error("bad-argument", f"a {kind} file cannot hold code for {architecture}")
    if cpu == "native":
        return _native(triple)
    for title, base, features, names in levels:
        if cpu is None or cpu in names.split():
            listed = ",".join(f"+{feature}" for feature in features.split())
            return Target(triple, base, listed, standalone=True, title=title)
    raise _unknown("cpu", cpu, ["native", *(name for level in levels for name in level[3].split())])


def _native(triple: str) -> Target:
    """Tuned for this processor, with those of its features that `NAME_create` can ask about."""
    own, architecture = host(), triple.partition("-")[0]
    if not _triple(own.triple).startswith(architecture):
        raise error("bad-argument", f'cpu="native" is this processor, which is no {architecture}')
    fitting = (x for x in _LEVELS[architecture] if all(map(own.has, x[2].split())))
    title, base, features, _ = max(fitting, key=lambda level: len(level[2]))
    listed = [f"+{feature}" for feature in features.split()]
    if architecture == "x86_64":
        base, kept = (
            own.cpu,
            {*features.split(), "64bit", "cmov", "cx8", "mmx", "fxsr", "sse", "sse2"},
        )
        others = {*X86, *(feature[1:] for feature in own.features.split(","))} - kept
        listed = [*(f"-{feature}" for feature in sorted(others)), *listed]
    return Target(triple, base, ",".join(listed), own.vector_bits, standalone=True, title=title)
