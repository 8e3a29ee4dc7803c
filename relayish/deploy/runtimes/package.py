"""A model built by relayish. `run` takes arrays and numbers, by position or by name.

Any thread may call it, and it releases the GIL. Each case of a data type is a class here.
"""

from __future__ import annotations

import array
import contextlib
import ctypes
import json
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

Type = dict[str, Any]
_ITEMS, _FIRST_CASE = -1, -2
_ACCEPTS = {"f": "fiu", "i": "iu", "u": "iu", "b": "b"}
_FOLDER = os.path.dirname(os.path.abspath(__file__))
with open(os.path.join(_FOLDER, "model.json"), encoding="utf-8") as _file:
    _MODEL = json.load(_file)
_LIBRARY = ctypes.CDLL(os.path.join(_FOLDER, _MODEL["library"]))


class Error(Exception):
    """An input does not fit, or the model failed. It still works afterwards."""


class Record:
    """Named fields, read as `r.w`, `r["w"]` or in order."""

    def __init__(self, /, **fields: Any) -> None:
        vars(self).update(fields)

    def __getitem__(self, key: str | int) -> Any:
        return vars(self)[key] if isinstance(key, str) else list(self)[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(vars(self).values())

    def __len__(self) -> int:
        return len(vars(self))

    def keys(self) -> Any:
        return vars(self).keys()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in vars(self).items())})"


class _Case:
    __match_args__: tuple[str, ...] = ()

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        names = self.__match_args__
        vars(self).update(zip(names, _bound(type(self).__name__, names, args, kwargs)))  # noqa: B905

    __repr__ = Record.__repr__


def _bound(title: str, names: Any, args: Any, kwargs: Any) -> Any:
    if len(args) > len(names) or kwargs.keys() != set(names[len(args) :]):
        given = [*(["_"] * len(args)), *kwargs]
        raise Error(f"`{title}` takes ({', '.join(names)}), not ({', '.join(given)})")
    return [*args, *(kwargs[name] for name in names[len(args) :])]


def _function(name: str, result: Any, count: int) -> Any:
    function = getattr(_LIBRARY, f"{_MODEL['name']}_{name}")
    function.restype, function.argtypes = result, [ctypes.c_void_p] * count
    return function


_create, _run = _function("create", ctypes.c_void_p, 0), _function("run", ctypes.c_int, 3)
_error = _function("error", ctypes.c_char_p, 1)
_NAMES = [name for name, _ in _MODEL["inputs"]]
_INPUTS = sum(type_["ports"] for _, type_ in _MODEL["inputs"])
_CLASSES = {
    case["name"]: type(
        case["name"], (_Case,), {"__match_args__": tuple(key for key, _ in case["fields"])}
    )
    for cases in _MODEL["data"]
    for case in cases
}
_idle: list[int] = []


def __getattr__(name: str) -> Any:
    if name not in _CLASSES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _CLASSES[name]


def _array(value: Any, type_: Type, name: str) -> np.ndarray:
    """Its rank and sizes are for the library to check."""
    halved = type_["dtype"] == "bfloat16"
    dtype: Any = np.dtype("float32" if halved else type_["dtype"])
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if "bfloat" in str(value.dtype) else value
    try:
        given = np.asarray(value)
    except (ValueError, TypeError, OverflowError):
        raise Error(f"input `{name}` needs a tensor, not this {type(value).__name__}") from None
    if given.dtype != dtype and given.size:
        if given.dtype.kind not in _ACCEPTS[dtype.kind] and given.dtype.name != type_["dtype"]:
            raise Error(f"input `{name}` needs {type_['dtype']}, not {given.dtype}")
        if dtype.kind in "iu":
            if int(given.min()) < np.iinfo(dtype).min or int(given.max()) > np.iinfo(dtype).max:
                raise Error(f"input `{name}` has an integer that does not fit in {dtype}")
    given = np.asarray(given, dtype, order="C")
    if halved:
        bits = np.where(np.isnan(given), np.float32("nan"), given).view(np.uint32)
        return np.asarray((bits + 0x7FFF + (bits >> 16 & 1)) >> 16, np.uint16, order="C")
    return given


def _case_of(value: Any, type_: Type, name: str) -> tuple[int, Any, list[Any]]:
    """Any class will do that has a case's name and its fields."""
    cases = _MODEL["data"][type_["number"]]
    for tag, case in enumerate(cases):
        if case["name"] == type(value).__name__:
            with contextlib.suppress(AttributeError):
                return tag, case["fields"], [getattr(value, key) for key, _ in case["fields"]]
    listed = ", ".join(case["name"] for case in cases)
    raise Error(f"input `{name}` needs one of {listed}, not this {type(value).__name__}")


def _leaves(value: Any, type_: Type, name: str) -> Iterator[tuple[Any, Type, str]]:
    if type_["kind"] == "data" and type_["flat"]:
        _, fields, values = _case_of(value, type_, name)
    elif "fields" in type_:
        fields, keys = type_["fields"], [key for key, _ in type_["fields"]]
        value = (
            value._asdict() if type_["kind"] == "record" and hasattr(value, "_asdict") else value
        )
        if (isinstance(value, Mapping) or hasattr(value, "keys")) and set(value.keys()) == set(
            keys
        ):
            values = [value[key] for key in keys]
        elif isinstance(value, (tuple, list)) and len(value) == len(keys):
            values = list(value)
        else:
            raise Error(f"input `{name}` needs a {type_['kind']} of ({', '.join(keys)})")
    else:
        yield value, type_, name
        return
    for (key, field), part in zip(fields, values):  # noqa: B905
        yield from _leaves(part, field, f"{name}.{key}")


def _tensor_types(type_: Type) -> Iterator[Type]:
    if type_["kind"] == "tensor":
        yield type_
    else:
        case = type_ if "fields" in type_ else _MODEL["data"][type_["number"]][0]
        for _, field in case["fields"]:
            yield from _tensor_types(field)


class _Inputs:
    """Every ry_tensor and shape, in one array of words. A tree is walked on a stack."""

    def __init__(self, values: Any) -> None:
        self.words, self.held = [0] * (3 * _INPUTS), list[Any]()
        self.inner: list[int] = []
        self.pending: list[Any] = [(0, _MODEL["inputs"], values, None)]
        above = set[int]()
        while self.pending:
            at, fields, parts, owner = self.pending.pop()
            if fields is None:
                above.remove(id(owner))
                continue
            if owner is not None:
                if id(owner) in above:
                    raise Error("an input contains itself")
                above.add(id(owner))
                self.pending.append((0, None, None, owner))
            for (name, type_), part in zip(fields, parts):  # noqa: B905
                for leaf in _leaves(part, type_, name):
                    self.put(at, *leaf)
                    at += 3 * leaf[1]["ports"]
        self.block = array.array("q", self.words or [0])
        self.address = self.block.buffer_info()[0]
        for at in self.inner:
            self.block[at] = self.address + 8 * self.words[at]

    def room(self, at: int, words: Any) -> int:
        """Adds these, and has the word `at` point to them."""
        self.words[at] = start = len(self.words)
        self.words += words
        self.inner.append(at)
        return start

    def tensor(self, at: int, given: np.ndarray) -> None:
        self.held.append(given)
        self.words[at : at + 2] = given.__array_interface__["data"][0], given.ndim
        self.room(at + 2, given.shape)

    def nested(self, at: int, rank: int, fields: Any, parts: Any, owner: Any) -> None:
        self.words[at + 1] = rank
        first = self.room(at, [0] * (3 * sum(type_["ports"] for _, type_ in fields)))
        self.pending.append((first, fields, parts, owner))

    def put(self, at: int, value: Any, type_: Type, name: str) -> None:
        if type_["kind"] == "tensor":
            return self.tensor(at, _array(value, type_, name))
        if type_["kind"] == "data":
            tag, fields, parts = _case_of(value, type_, name)
            return self.nested(at, _FIRST_CASE - tag, fields, parts, value)
        item = type_["item"]
        if item["kind"] == "tensor" and hasattr(value, "shape") and tuple(value.shape) != (0,):
            return self.tensor(at, _array(value, item, name))
        if isinstance(value, (str, Mapping)) or not hasattr(value, "__iter__"):
            raise Error(f"input `{name}` needs a list, not this {type(value).__name__}")
        items = list(value)
        if item["kind"] == "tensor" or not type_["stacks"]:
            self.room(at + 2, [len(items)])
            return self.nested(at, _ITEMS, [(name, item)] * len(items), items, value)
        rows = [[_array(*leaf) for leaf in _leaves(one, item, name)] for one in items]
        for column, part in enumerate(_tensor_types(item)):
            if len({row[column].shape for row in rows}) > 1:
                raise Error(f"the items of input `{name}` differ in shape")
            empty = np.empty([0, *(size or 0 for size in part["shape"])])
            self.tensor(at + 3 * column, np.stack([row[column] for row in rows]) if rows else empty)


def _words(address: int, count: int) -> Any:
    return (ctypes.c_int64 * count).from_address(address)[:] if count else []


def _ports(address: int, count: int) -> Iterator[Any]:
    words = iter(_words(address, 3 * count))
    return zip(words, words, words)  # noqa: B905


def _copied(port: Any, type_: Type) -> Any:
    """bfloat16, which NumPy lacks, comes as float32."""
    (data, rank, shape), halved = port, type_["dtype"] == "bfloat16"
    sizes, dtype = _words(shape, rank), np.dtype("uint16" if halved else type_["dtype"])
    memory: Any = (ctypes.c_char * (math.prod(sizes) * dtype.itemsize)).from_address(data)
    made = np.ndarray(sizes, dtype, memory).copy()
    return ((made.astype(np.uint32) << 16).view(np.float32) if halved else made)[()]


def _result(outputs: int) -> Any:
    """Data values and lists are made empty and filled later, so any depth will do."""
    pending: list[tuple[Any, Any, Iterator[Any]]] = []

    def value(type_: Type, ports: Iterator[Any], tensor: Any = _copied) -> Any:
        if type_["kind"] == "tensor":
            return tensor(next(ports), type_)
        if "fields" in type_:
            parts = {key: value(field, ports, tensor) for key, field in type_["fields"]}
            return Record(**parts) if type_["kind"] == "record" else tuple(parts.values())
        if type_["kind"] == "list":
            return items(type_, [next(ports) for _ in range(type_["ports"])])
        cases = _MODEL["data"][type_["number"]]
        if type_["flat"]:
            values = (value(field, ports, tensor) for _, field in cases[0]["fields"])
            return _CLASSES[cases[0]["name"]](*values)
        data, rank, _ = next(ports)
        case = cases[_FIRST_CASE - rank]
        made: Any = object.__new__(_CLASSES[case["name"]])
        count = sum(field["ports"] for _, field in case["fields"])
        pending.append((vars(made), case["fields"], _ports(data, count)))
        return made

    def items(type_: Type, ports: list[Any]) -> Any:
        item, (data, rank, shape) = type_["item"], ports[0]
        if rank == _ITEMS:
            made = [None] * _words(shape, 1)[0]
            fields = [(at, item) for at in range(len(made))]
            pending.append((made, fields, _ports(data, len(made) * item["ports"])))
            return made
        columns = [_copied(*pair) for pair in zip(ports, _tensor_types(item))]  # noqa: B905
        if item["kind"] == "tensor":
            return columns[0]
        return [value(item, iter(row), lambda x, _: x) for row in zip(*columns)]  # noqa: B905

    result = value(_MODEL["result"], _ports(outputs, _MODEL["result"]["ports"]))
    while pending:
        into, fields, ports = pending.pop()
        for key, field in fields:
            into[key] = value(field, ports)
    return result


def initial_state() -> Any:
    """What to give for the model's state in a first run, if it carries one."""
    name, parts = _MODEL["state"][0], iter(_MODEL["state"][1])

    def value(type_: Type) -> Any:
        if type_["kind"] == "tensor":
            shape, text = next(parts)
            return np.frombuffer(bytearray.fromhex(text), type_["dtype"]).reshape(shape)
        fields = {key: value(field) for key, field in type_["fields"]}
        return fields if type_["kind"] == "record" else tuple(fields.values())

    return value(dict(_MODEL["inputs"])[name]) if name else None


def run(*args: Any, **kwargs: Any) -> Any:
    """A list of tensors of one shape comes back stacked."""
    inputs = _Inputs(_bound("run", _NAMES, args, kwargs))
    try:
        model = _idle.pop()
    except IndexError:
        if not (model := _create()):
            raise Error(_error(None).decode(errors="replace")) from None
    try:
        outputs = (ctypes.c_int64 * (3 * _MODEL["result"]["ports"] + 1))()
        if _run(model, inputs.address, outputs):
            raise Error(_error(model).decode(errors="replace"))
        return _result(ctypes.addressof(outputs))
    finally:
        _idle.append(model)
