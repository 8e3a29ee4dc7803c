"""The ES module that goes with a `.wasm` file."""

from __future__ import annotations

import json
from importlib import resources
from urllib.parse import quote

from relayish.deploy import description
from relayish.deploy.built import Built


def of(model: Built, file: str) -> bytes:
    """The file's address is spelt out, so that bundlers find it."""
    text = resources.files(__package__).joinpath("runtimes/module.mjs").read_text("utf-8")
    opening = (
        f"const MODEL = {description.of(model, file)};\n"
        f"const WASM = new URL({json.dumps('./' + quote(file))}, import.meta.url);\n\n"
    )
    return (opening + text).encode()
