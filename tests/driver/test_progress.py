import io
import time

from relayish.driver import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def shown(monkeypatch, stream, wait):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", stream)
    with progress.compiling("[bold]model") as report:
        report("kernel 3 of 9")
        for _ in range(wait):
            if "kernel" in stream.getvalue():
                break
            time.sleep(0.01)
    return stream.getvalue()


def test_only_a_long_compile_on_a_terminal_shows(monkeypatch):
    monkeypatch.setattr(progress, "_PATIENCE", 600)
    assert not shown(monkeypatch, Terminal(), 0)
    monkeypatch.setattr(progress, "_PATIENCE", 0)
    assert not shown(monkeypatch, io.StringIO(), 30)
    assert "compiling [bold]model: kernel 3 of 9" in shown(monkeypatch, Terminal(), 3000)
