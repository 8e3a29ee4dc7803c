"""The model, inputs and weights that the commands take."""

from __future__ import annotations

import argparse
import ast
import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import relayish as ry
from relayish.bench.command import add_quantize
from relayish.cli.arrays import read_arrays
from relayish.diagnostics import error
from relayish.ir import types as ty
from relayish.ir.data import as_type
from relayish.loading.models import Subject, quantized
from relayish.storage.files import as_path

Resolve = Callable[[str], Subject]
MODEL = "file.py:function, a model file, or a workload such as lstm or lstm:hidden=32"
_TYPE_NAMES = {"Tensor": ry.Tensor, "List": ry.List, "Option": ry.Option, "tuple": tuple}


def add_model(parser: argparse.ArgumentParser, types: bool) -> None:
    parser.add_argument("model", help=MODEL)
    add_inputs(parser, types)


def add_inputs(parser: argparse.ArgumentParser, types: bool) -> None:
    what = (
        "a .npy file, a number or a type such as 'Tensor[3, 4]'"
        if types
        else "a .npy file or a number"
    )
    parser.add_argument(
        "inputs",
        nargs="*",
        default=[],
        metavar="[NAME=]INPUT",
        help=f"{what}; or a .npz file of inputs by name",
    )
    parser.add_argument(
        "--params", metavar="FILE", help="weights to bind by name: a .npz or .safetensors file"
    )
    add_quantize(parser)


def find_model(args: argparse.Namespace, resolve: Resolve, types: bool) -> Subject:
    # What a model's file prints must not mix with a result that is being piped.
    with contextlib.redirect_stdout(sys.stderr):
        subject = resolve(args.model)
    if args.params:
        weights = read_arrays(as_path(args.params))
        if not isinstance(weights, dict):
            raise error("bad-file", f"{args.params} has no names", hint="write it with np.savez")
        subject = replace(subject, params={**subject.params, **_nested(subject, weights)})
    subject = with_inputs(subject, args.inputs, types) if args.inputs else subject
    return quantized(subject, args.quantize) if args.quantize else subject


def with_inputs(subject: Subject, words: Sequence[str], types: bool) -> Subject:
    names = subject.module.parameters.names
    positional: list[Any] = []
    named: list[tuple[str, Any]] = []
    for word in words:
        name = max((n for n in names if word.startswith(n + "=")), key=len, default=None)
        if name is None and word.split("=")[0].isidentifier() and "=" in word:
            name = None if os.path.exists(word) else word.split("=")[0]
        value = _value(word if name is None else word[len(name) + 1 :], types)
        if name is not None:
            named.append((name, _grouped(value) if isinstance(value, dict) else value))
        elif not isinstance(value, dict):
            positional.append(value)
        elif list(value) == [f"arr_{i}" for i in range(len(value))]:
            positional += value.values()
        else:
            named += _nested(subject, value).items()
    keywords = dict(named)
    for name, _ in named:
        if sum(name == other for other, _ in named) > 1:
            raise error("arity", f"the input `{name}` is given twice")
    params = {name: value for name, value in subject.params.items() if name not in keywords}
    return replace(subject, params=params, inputs=tuple(positional), keywords=keywords)


def _nested(subject: Subject, arrays: dict[str, Any]) -> dict[str, Any]:
    """Arrays by parameter. A parameter's own name may have a dot in it."""
    names = subject.module.parameters.names
    whole = {key: value for key, value in arrays.items() if key in names}
    return whole | _split({key: value for key, value in arrays.items() if key not in whole})


def _split(arrays: dict[str, Any]) -> dict[str, Any]:
    groups: dict[str, dict[str, Any]] = {}
    for key, value in arrays.items():
        head, _, rest = key.partition(".")
        groups.setdefault(head, {})[rest] = value
    for head, group in groups.items():
        if "" in group and len(group) > 1:
            raise error("bad-file", f"`{head}` is both an array and a group of arrays")
    return {head: group[""] if "" in group else _grouped(group) for head, group in groups.items()}


def _grouped(arrays: dict[str, Any]) -> Any:
    """`a.w` and `a.b` make a record; `a.0` and `a.1` a tuple."""
    fields = _split(arrays)
    for prefix in ("", "arr_"):
        keys = [f"{prefix}{i}" for i in range(len(fields))]
        if set(fields) == set(keys):
            return tuple(fields[key] for key in keys)
    return fields


def _value(word: str, types: bool) -> Any:
    if Path(word).suffix.lower() in (".npy", ".npz", ".safetensors"):
        return read_arrays(as_path(word))
    try:
        node = ast.parse(word.strip(), mode="eval").body
        head = node.value if isinstance(node, ast.Subscript) else node
        if not (isinstance(head, ast.Name) and (head.id in _TYPE_NAMES or _dtype(head.id))):
            return ast.literal_eval(node)
        found = as_type(_annotation(node))
    except (SyntaxError, ValueError, TypeError, RecursionError):
        hint = "give a .npy or .npz file, a number, or a list such as '[1, 2, 3]'"
        raise error("bad-argument", f"`{word}` is not an input", hint=hint) from None
    if not types:
        hint = "add --seed 0 to run on a seeded value of that type"
        raise error("bad-argument", f"running needs a value, not the type `{word}`", hint=hint)
    return found


def _dtype(name: str) -> ty.DType | None:
    return ty.as_dtype({"int": int, "float": float}.get(name, name))


def _annotation(node: ast.expr) -> Any:
    """A type, in which any name that is not known is a size."""
    match node:
        case ast.Subscript():
            return _annotation(node.value)[_annotation(node.slice)]
        case ast.Tuple():
            return tuple(map(_annotation, node.elts))
        case ast.Name(id=name) | ast.Attribute(value=ast.Name(id="ry" | "np"), attr=name):
            return _TYPE_NAMES.get(name) or _dtype(name) or ry.dims(name)
    return ast.literal_eval(node)
