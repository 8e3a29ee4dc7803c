"""Drives a session as a pipe would, in this process."""

import contextlib
import io
import textwrap
from pathlib import Path

from relayish.repl.reading import PipeReader
from relayish.repl.session import Session, starting_names

SAMPLE = Path(__file__).with_name("sample.py")
SETUP = f":load {SAMPLE}\nxs = np.arange(8, dtype=np.float32).reshape(4, 2); h = xs[0] * 0\n"


def line_of(text):
    (number,) = (i for i, line in enumerate(SAMPLE.read_text().split("\n"), 1) if text in line)
    return number


def converse(script, setup=""):
    """What the script prints, and the names that it leaves."""
    session, out = Session(starting_names()), io.StringIO()
    for text, stream in ((setup, io.StringIO()), (textwrap.dedent(script), out)):
        session.reader = PipeReader(io.StringIO(text))
        with contextlib.redirect_stdout(stream), contextlib.suppress(EOFError):
            session.interact(lambda: "", lambda: False)
    return out.getvalue(), session.names


def say(script, setup=""):
    return converse(script, setup)[0]
