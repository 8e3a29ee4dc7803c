"""A wheel of a shared library and the Python that calls it."""

from __future__ import annotations

import base64
import hashlib
import io
import keyword
import re
import sys
import zipfile
from importlib import resources

from relayish.backend.target import Target
from relayish.deploy import description, linkers
from relayish.deploy.built import Built
from relayish.diagnostics import error

_VERSION = "1.0"
_PLATFORMS = {
    "x86_64": {"linux": "linux_x86_64", "macosx": "macosx_11_0_x86_64", "windows": "win_amd64"},
    "aarch64": {"linux": "linux_aarch64", "macosx": "macosx_11_0_arm64", "windows": "win_arm64"},
}
_LIBRARIES = {"linux": "model.so", "macosx": "model.dylib", "windows": "model.dll"}


def _system(target: Target) -> str:
    if "android" not in target.triple:
        for system in _LIBRARIES:
            if system in target.triple:
                return system
    raise error("bad-argument", f"a wheel cannot be built for {target.triple}")


def check(name: str, target: Target) -> None:
    _system(target)
    if keyword.iskeyword(name) or name in (*sys.stdlib_module_names, "numpy"):
        message = f"a wheel is imported by its file's name, and Python has its own use for `{name}`"
        raise error("bad-argument", message)


def of(model: Built) -> dict[str, bytes]:
    system, project = _system(model.target), re.sub("_+", "_", model.name).rstrip("_").lower()
    tag = f"py3-none-{_PLATFORMS[model.target.triple.partition('-')[0]][system]}"
    library, info = _LIBRARIES[system], f"{project}-{_VERSION}.dist-info"
    files = {
        f"{model.name}/__init__.py": (
            resources.files(__package__) / "runtimes/package.py"
        ).read_bytes(),
        f"{model.name}/model.json": description.of(model, library).encode(),
        f"{model.name}/{library}": linkers.linked(model, library),
        f"{info}/METADATA": (
            f"Metadata-Version: 2.1\nName: {project}\nVersion: {_VERSION}\n"
            "Summary: A model built by relayish\nRequires-Python: >=3.9\nRequires-Dist: numpy\n"
        ).encode(),
        f"{info}/WHEEL": (
            f"Wheel-Version: 1.0\nGenerator: relayish\nRoot-Is-Purelib: false\nTag: {tag}\n"
        ).encode(),
    }
    rows = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{info}/RECORD"] = "".join([*rows, f"{info}/RECORD,,\n"]).encode()
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        for name, data in files.items():
            member = zipfile.ZipInfo(name)  # It has a fixed date.
            member.external_attr = 0o100644 << 16
            archive.writestr(member, data, zipfile.ZIP_DEFLATED, 1)
    return {f"{project}-{_VERSION}-{tag}.whl": packed.getvalue()}


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
