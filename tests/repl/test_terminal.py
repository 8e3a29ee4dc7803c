"""The prompt, through a real pseudo-terminal."""

import functools
import os
import signal
import sys

import pytest
from prompt_toolkit.completion import CompleteEvent
from prompt_toolkit.document import Document

from relayish.repl.commands import COMMANDS
from relayish.repl.session import starting_names
from relayish.repl.terminal import NameCompleter
from tests.repl.transcripts import SAMPLE

pexpect = pytest.importorskip("pexpect")
READY = "\x1b[?2004h"  # each prompt turns bracketed paste on as it starts
UP = "\x1b[A"


class Terminal:
    def __init__(self, history, *args):
        env = {k: v for k, v in os.environ.items() if k != "NO_COLOR"}
        env |= {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "RELAYISH_HISTORY": str(history)}
        command = ["-m", "relayish", "repl", *args]
        # A job that a shell starts in the background ignores Ctrl-C, and so would its children.
        hear = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
        self.child = pexpect.spawn(
            sys.executable, command, env=env, encoding="utf-8", timeout=120, preexec_fn=hear
        )
        self.child.expect_exact(READY)

    def enter(self, keys):
        """Type one entry, and give what it prints."""
        self.child.send(keys)
        self.child.expect_exact("\x1b[?2004l")
        self.echo = self.child.before
        self.child.expect_exact(READY)
        return self.child.before.strip()

    def leave(self):
        self.child.sendeof()
        self.child.expect(pexpect.EOF)
        return self.child.wait()


@pytest.fixture
def start(tmp_path):
    started = []

    def start(*args):
        started.append(Terminal(tmp_path / "history", *args))
        return started[-1]

    yield start
    for terminal in started:
        terminal.child.close(force=True)


def test_editing(start):
    terminal = start()
    assert terminal.enter("ops.sum(ops.ones((3, 2)))\r") == "6.0"
    # The prompt indents by itself, and dedents after `return`.
    terminal.enter("@ry.function\rdef f(n):\rif n < 2:\rreturn 1\rreturn n * f(n - 1)\r\r")
    assert "38;5;" in terminal.echo, "keywords are coloured"
    assert terminal.enter("f(5)\r") == "120"
    # Indentation that is typed, or pasted, is not doubled.
    terminal.enter("@ry.function\rdef f(n):\r    n = n + 1\r    n = n + 1\r    return n\r\r")
    assert terminal.enter("f(5)\r") == "7"
    terminal.enter("\x1b[200~@ry.function\ndef f(n):\n    n = -n\n\n    return n\n\x1b[201~\r")
    assert terminal.enter("f(5)\r") == "-5"
    terminal.child.send("ops.sigm\t")
    terminal.child.expect_exact("oid")
    assert terminal.enter("(0.0)\r") == "0.5"
    assert "\x1b[1;31merror[" in terminal.enter("f(1, 2)\r")
    assert terminal.enter("111 * 3\r") == "333"
    assert terminal.leave() == 0

    later = start()
    later.child.expect_exact(">>>")
    later.child.send(UP)
    later.child.expect_exact("111")
    assert later.enter("\r") == "333"


def test_ctrl_c_and_the_debugger(start):
    terminal = start(str(SAMPLE))
    assert terminal.enter("unfinished(\x03") == "interrupted"
    terminal.enter("@ry.function\rdef spin(n):\rwhile n > 0:\rn = n + 1\r\x7freturn n\r\r")
    terminal.child.send("print('go' * 2); spin(1)\r")
    terminal.child.expect_exact("gogo")
    terminal.child.sendintr()
    terminal.child.expect_exact("interrupted")
    terminal.child.expect_exact(READY)

    terminal.enter(":break cell if _step == 1\r")
    assert "breakpoint 1, in cell" in terminal.enter("len(rnn(np.eye(2), np.zeros(2)))\r")
    assert terminal.enter("\x03") == "interrupted"
    assert terminal.enter("x.tolist()\r") == "[0.0, 1.0]"
    assert "(cell) >>>" in terminal.echo
    assert terminal.enter("continue\r") == "2"
    terminal.enter(":debug spin(0)\r")
    terminal.enter("\x04")
    assert "no run is stopped" in terminal.enter(":locals\r")
    assert terminal.leave() == 0


@pytest.mark.parametrize(
    ("typed", "expected"),
    [(":fin", ["finish"]), ("x = fol", ["foldl", "foldr"]), (":type np.linalg.nor", ["norm"]),
     ("ry.worklo", ["workloads"]), ("nothing.a", []), (f":load {SAMPLE.parent}/sam", ["ple.py"])],
)  # fmt: skip
def test_completion(typed, expected):
    completer = NameCompleter(starting_names, COMMANDS)
    found = completer.get_completions(Document(typed), CompleteEvent())
    assert [completion.text for completion in found] == expected
