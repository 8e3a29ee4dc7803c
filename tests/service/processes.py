"""Runs a script in a process of its own, under a cap on time and, if asked, on memory."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
OPENING = """\
import os, pickle, sys
import numpy as np
import relayish as ry
from relayish import Cons, List, Nil, Tensor, ops
"""
# Counted from here, since what the libraries map on loading depends on the machine.
_CAP = """
import resource, numba, psutil
resource.setrlimit(resource.RLIMIT_AS, [psutil.Process().memory_info().vms + {}] * 2)
"""


def start(folder, text, *args, memory=None, **variables):
    script = folder / f"script{len(list(folder.glob('script*.py')))}.py"
    script.write_text(OPENING + (_CAP.format(memory) if memory else "") + textwrap.dedent(text))
    env = os.environ | {"PYTHONPATH": str(ROOT), "OPENBLAS_NUM_THREADS": "1"} | variables
    if memory:
        env["RELAYISH_DEBUG"] = "0"  # its map of memory would not fit
    command, pipe = [sys.executable, script, *map(str, args)], subprocess.PIPE
    return subprocess.Popen(command, cwd=folder, env=env, stdout=pipe, stderr=pipe, text=True)


def finish(process, seconds=300):
    """What it printed. It must succeed."""
    try:
        out, errors = process.communicate(timeout=seconds)
    finally:
        process.kill()
    assert process.returncode == 0, f"exit status {process.returncode}\n{out}\n{errors}"
    return out


def run(folder, text, *args, **options):
    return finish(start(folder, text, *args, **options))
