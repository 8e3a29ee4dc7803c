"""Has a C compiler's driver make a shared library, or a WebAssembly module, of the object file."""

from __future__ import annotations

import importlib.util
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from relayish.backend.target import Target, host
from relayish.deploy.built import Built
from relayish.deploy.targets import target_for
from relayish.diagnostics import error

_ZIG_SYSTEMS = {
    "linux-gnu": "linux-gnu.2.17", "linux-musl": "linux-musl", "macosx": "macos",
    "windows": "windows-gnu", "wasi": "wasi",
}  # fmt: skip
_WASM_STACK = 1 << 20  # which also keeps every block above `abi.SMALL`


def command(target: Target) -> list[str]:
    """The system's, if it has one for this target, and else the extra's."""
    architecture, names = target.triple.partition("-")[0], []
    if target.triple == target_for(host().triple, None, ".a").triple and sys.platform != "win32":
        names = ["cc", "gcc", "clang"]
    elif target.triple.endswith("linux-gnu"):
        names = [f"{architecture}-linux-gnu-gcc"]
    if found := next(filter(None, map(shutil.which, names)), None):
        return [found]
    system = next((own for word, own in _ZIG_SYSTEMS.items() if word in target.triple), None)
    if system is None:
        message = f"relayish has no linker for {target.triple}"
        raise error(
            "bad-argument", message, hint="build a .a, and link it with that system's tools"
        )
    if importlib.util.find_spec("ziglang") is None:
        needs = " or ".join([*names[:1], "the extra `linker`"])
        message = f"linking for {target.triple} needs {needs}"
        raise error("missing-dependency", message, hint='pip install ".[linker]"')
    return [sys.executable, "-m", "ziglang", "cc", f"--target={architecture}-{system}"]


def _options(model: Built, name: str) -> list[str]:
    if "wasi" in (triple := model.target.triple):
        exports = (f"-Wl,--export={symbol}" for symbol in (*model.symbols, "malloc", "free"))
        return ["-O2", "-s", "-mexec-model=reactor", f"-Wl,-z,stack-size={_WASM_STACK}", *exports]
    if "apple" in triple:
        return ["-shared", "-install_name", f"@rpath/{name}"]
    if "windows" in triple:
        return ["-shared", "-s"]
    return ["-shared", "-s", "-Wl,-z,now", "-lm"]


def linked(model: Built, name: str) -> bytes:
    with tempfile.TemporaryDirectory(prefix="relayish-") as folder:
        Path(folder, "model.o").write_bytes(model.object_file)
        words = [
            *command(model.target),
            "model.o",
            "-o",
            out := f"./{name}",
            *_options(model, name),
        ]
        try:
            done = subprocess.run(
                words, cwd=folder, capture_output=True, text=True, errors="replace"
            )
        except OSError as cause:
            raise error("missing-dependency", f"cannot run {words[0]}: {cause.strerror}") from None
        if done.returncode:
            notes = done.stderr.strip().splitlines()[-8:]
            raise error("missing-dependency", f"the linker {words[0]} failed", notes=notes)
        return Path(folder, out).read_bytes()
