"""Runs a file in onert or in tflite-micro. Both may end their process, so each run has its own.

As a script it is the server that forks those.
"""

import atexit
import functools
import importlib.util
import os
import pickle
import signal
import subprocess
import sys
import tempfile

import numpy as np

PACKAGES = {"onert": "onert", "tflite-micro": "tflite_micro"}


def onert(path, inputs):
    from onert import infer

    session = infer.session(path, "cpu")
    return [np.array(x) for x in session.infer(inputs)]


def micro(path, inputs):
    from tflite_micro import runtime

    interpreter = runtime.Interpreter.from_file(path, arena_size=1 << 24)
    for position, x in enumerate(inputs):
        dtype = interpreter.get_input_details(position)["dtype"]
        interpreter.set_input(np.asarray(x, dtype), position)
    interpreter.invoke()
    outputs = []
    while True:
        try:
            outputs.append(np.array(interpreter.get_output(len(outputs))))
        except IndexError:
            return outputs


def serve():
    replies = os.fdopen(os.dup(1), "wb")
    for package in filter(importlib.util.find_spec, PACKAGES.values()):
        __import__(package)
    while sys.stdin.buffer.peek(1):
        runtime, *args = pickle.load(sys.stdin.buffer)
        with tempfile.TemporaryFile() as result, tempfile.TemporaryFile() as said:
            if not (child := os.fork()):
                os.dup2(said.fileno(), 1), os.dup2(said.fileno(), 2), signal.alarm(10)
                try:
                    pickle.dump((onert if runtime == "onert" else micro)(*args), result)
                    result.flush()
                except Exception as failure:
                    os.write(2, str(failure).encode())
                os._exit(0)
            os.waitpid(child, 0)
            result.seek(0), said.seek(0)
            data = result.read()
            pickle.dump(
                pickle.loads(data) if data else said.read().decode(errors="replace"), replies
            )
        replies.flush()


@functools.cache
def _server():
    server = subprocess.Popen(
        [sys.executable, __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    atexit.register(server.communicate)
    return server


def installed():
    return [name for name, package in PACKAGES.items() if importlib.util.find_spec(package)]


def run(runtime, path, inputs):
    """The outputs, or else the text of the runtime's complaint."""
    pickle.dump((runtime, str(path), inputs), _server().stdin)
    _server().stdin.flush()
    return pickle.load(_server().stdout)


if __name__ == "__main__":
    serve()
