"""Builds a model, and calls it from C, from Node or through its wheel."""

import importlib.util
import io
import json
import os
import shutil
import struct
import subprocess
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import relayish as ry
from relayish.ir.data import fields_of

HERE = Path(__file__).parent
STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic"]
VALGRIND = ["valgrind", "-q", "--error-exitcode=9", "--leak-check=full"]


def lacking(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def run(tool, *words, check=True, **options):
    if not shutil.which(tool):
        lacking(f"{tool} is not installed")
    done = subprocess.run([tool, *map(str, words)], capture_output=True, **options)
    assert not (check and done.returncode), (done.returncode, done.stderr.decode())
    return done


class Nested(NamedTuple):
    rank: int
    shape: tuple
    ports: list


class Output(NamedTuple):
    """In place of an input: this output of the last call that succeeded, just as it was given."""

    number: int


class Call(NamedTuple):
    """A `result` of None is a failure. `malloc` then refuses more than `allowed` bytes."""

    args: tuple
    result: object = None
    allowed: int = -1


class Outcome(NamedTuple):
    status: int
    requests: int
    report: str
    arrays: list


def ports(value):
    """As docs/deploy.md says, going by the value alone."""
    if isinstance(value, Nested | Output):
        return [value]
    if isinstance(value, list | ry.List):
        rows = [ports(item) for item in value]
        if not rows:
            return [np.asarray(value)]
        if all(isinstance(x, np.ndarray) for row in rows for x in row):
            if not isinstance(next(iter(value)), list | ry.List):
                if len({tuple(x.shape for x in row) for row in rows}) == 1:
                    return [np.stack(column) for column in zip(*rows, strict=True)]
        return [Nested(-1, (len(rows),), [x for row in rows for x in row])]
    if isinstance(value, ry.Data):
        inner, case = ports(tuple(fields_of(value))), value._constructor
        return inner if len(case.data.constructors) == 1 else [Nested(-2 - case.tag, (), inner)]
    if isinstance(value, tuple | ry.Record):
        return [port for part in value for port in ports(part)]
    return [np.asarray(np.float32(value) if type(value) is float else value)]


def arrays_in(found):
    return [x for p in found for x in (arrays_in(p.ports) if isinstance(p, Nested) else [p])]


def _words(*numbers):
    return struct.pack(f"<{len(numbers)}q", *numbers)


def _encoded(found, with_data):
    for port in found:
        if isinstance(port, Output):
            yield _words(0, -1 - port.number)
        elif isinstance(port, Nested):
            yield _words(port.rank, len(port.shape), *port.shape, len(port.ports))
            yield from _encoded(port.ports, with_data)
        else:
            yield (
                _words(port.ndim, port.ndim, *port.shape, port.nbytes) + port.tobytes() * with_data
            )


class Program:
    """driver.c, linked with the model's static library."""

    def __init__(self, folder, model, *args, target=None, cpu=None):
        library = ry.build(model, folder / "m.a", *args, target=target, cpu=cpu)
        self.path, self.emulator = folder / "driver", ["qemu-aarch64"] * (target == "aarch64")
        wraps = ["-Wl,--wrap=malloc,--wrap=free", *["-static"] * bool(self.emulator)]
        words = "-std=c99", *STRICT, "-I", folder, HERE / "driver.c", library, *wraps, "-lm"
        run("aarch64-linux-gnu-gcc" if self.emulator else "gcc", *words, "-o", self.path)

    def start(self, *calls, under=None, check=True):
        parts = [_words(len(calls))]
        for args, result, allowed in calls:
            parts += [*_encoded(ports(args), True), _words(allowed, result is not None)]
            parts += [] if result is None else _encoded(ports(result), False)
        return run(*(under or self.emulator), self.path, input=b"".join(parts), check=check)

    def __call__(self, *calls, under=None):
        written, outcomes = io.BytesIO(self.start(*calls, under=under).stdout), []
        for call in calls:
            status, requests = struct.unpack("<2q", written.read(16))
            if status:
                report = written.read(*struct.unpack("<q", written.read(8))).decode()
                outcomes.append(Outcome(status, requests, report, []))
                continue
            like = arrays_in(ports(call.result))
            got = [np.frombuffer(written.read(x.nbytes), x.dtype).reshape(x.shape) for x in like]
            outcomes.append(Outcome(0, requests, "", got))
        return outcomes


def assert_arrays(got, expected, tolerance=1e-5):
    for a, b in zip(got, arrays_in(ports(expected)), strict=True):
        np.testing.assert_allclose(a, b, tolerance, tolerance, strict=True)


def as_json(value):
    """As the ES module takes and gives it, with plain arrays for typed ones."""
    if isinstance(value, list | ry.List):
        if not len(value) and isinstance(value, list):
            return []
        found = ports(value)
        plain = len(found) == 1 and isinstance(found[0], np.ndarray)
        stacks = plain and all(isinstance(x, np.ndarray | np.generic | int | float) for x in value)
        return as_json(found[0]) if stacks else list(map(as_json, value))
    if isinstance(value, ry.Data):
        fields = zip(value._constructor.field_names, fields_of(value), strict=True)
        return {"$": type(value).__name__, **{key: as_json(x) for key, x in fields}}
    if isinstance(value, ry.Record):
        return {key: as_json(value[key]) for key in value.keys()}
    if isinstance(value, tuple):
        return list(map(as_json, value))
    return {"data": (np.ravel(value) + 0).tolist(), "shape": list(np.shape(value))}


def assert_json(got, expected, tolerance):
    assert type(got) is type(expected), got
    if isinstance(expected, dict) and expected.keys() == {"data", "shape"}:
        assert got["shape"] == expected["shape"]
        np.testing.assert_allclose(np.float64(got["data"]), expected["data"], tolerance, tolerance)
    elif isinstance(expected, dict | list):
        assert len(got) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_json(got[key], expected[key], tolerance)
    else:
        assert got == expected


def in_node(folder, calls):
    """Each call's result, or the message of its error. The calls are already JSON's values."""
    (folder / "calls.mjs").write_text(f"""
        import {{ load }} from "./m.mjs";
        const model = await load();
        const plain = (_, x) => ArrayBuffer.isView(x) ? Array.from(x, String) : x;
        console.log(JSON.stringify({json.dumps(calls)}.map((args) => {{
            try {{ return model.run(...args); }} catch (failure) {{ return failure.message; }}
        }}), plain));
    """)
    return json.loads(run("node", folder / "calls.mjs").stdout)


def package(folder, model, *args):
    """The wheel's package, imported where it is unpacked."""
    with zipfile.ZipFile(ry.build(model, folder / "m.whl", *args)) as wheel:
        wheel.extractall(folder)
    spec = importlib.util.spec_from_file_location("m", folder / "m" / "__init__.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def assert_alike(got, expected, tolerance=1e-5):
    """The wheel's result, and relayish's."""
    if isinstance(expected, ry.List) and isinstance(got, np.ndarray):
        expected = np.asarray(expected)
    if isinstance(expected, list | ry.List | tuple | ry.Record):
        assert not isinstance(expected, ry.Record) or list(got.keys()) == list(expected.keys())
        for pair in zip(got, expected, strict=True):
            assert_alike(*pair, tolerance)
    elif isinstance(expected, ry.Data):
        assert type(got).__name__ == type(expected).__name__
        assert_alike(list(vars(got).values()), list(fields_of(expected)), tolerance)
    else:
        np.testing.assert_allclose(got, expected, tolerance, tolerance, strict=True)


def agrees(where, folder, model, args, calls, tolerance=1e-5):
    """`calls` are pairs of arguments and their result, on the model that is built for `args`."""
    if where == "wheel":
        built = package(folder, model, *args)
        for given, result in calls:
            assert_alike(built.run(*given), result, tolerance)
    elif where == "wasm32":
        ry.build(model, folder / "m.wasm", *args)
        results = in_node(folder, [as_json(given) for given, _ in calls])
        for got, (_, result) in zip(results, calls, strict=True):
            assert_json(got, as_json(result), tolerance)
    else:
        program = Program(folder, model, *args, target=where)
        outcomes = program(*(Call(*call) for call in calls), under=VALGRIND * (where == "x86_64"))
        for outcome, (_, result) in zip(outcomes, calls, strict=True):
            assert_arrays(outcome.arrays, result, tolerance)
