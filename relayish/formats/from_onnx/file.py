"""An ONNX file and its external data, as a checked message and as arrays."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from relayish import limits
from relayish.boundary.ports import held_in
from relayish.diagnostics import Error
from relayish.formats.importing import damaged
from relayish.formats.reading import depends_on
from relayish.ir import dtypes as dt
from relayish.ir import frozen
from relayish.storage.files import read_start, unreadable

OLDEST_OPSET, NEWEST_OPSET = 7, 29
STANDARD = ("", "ai.onnx")
DTYPES = {
    TensorProto.FLOAT: dt.FLOAT32, TensorProto.DOUBLE: dt.FLOAT64, TensorProto.INT32: dt.INT32,
    TensorProto.INT64: dt.INT64, TensorProto.BOOL: dt.BOOL,
}  # fmt: skip
NARROW = {getattr(TensorProto, dtype.upper()): dtype for dtype in dt.NARROW}
HELD = DTYPES | {code: held_in(dtype) for code, dtype in NARROW.items()}
"""The dtype in the model."""
WIDER = {TensorProto.UINT32: dt.INT64, TensorProto.INT4: dt.INT8, TensorProto.UINT4: dt.UINT8}
"""Holds every value of a dtype that relayish lacks. Right only for a constant that is then cast or
dequantized."""


def dtype_name(code: int) -> str:
    if code not in TensorProto.DataType.values():
        return f"number {code}"
    return DTYPES.get(code) or str(TensorProto.DataType.Name(code)).lower()


def narrow_dtype(tensor: Any) -> dt.Element | None:
    """That of the array which `File.array` makes of a dense or a sparse tensor."""
    code = getattr(tensor, "values", tensor).data_type
    return NARROW.get(code) or (WIDER[code] if WIDER.get(code) in dt.NARROW else None)


def required(type_: Any) -> Any:
    """An optional value is read as one that is always there."""
    return type_.optional_type.elem_type if type_.HasField("optional_type") else type_


def shown(name: str | bytes) -> str:
    """A name from the file, on one line."""
    text = name if isinstance(name, str) else name.decode(errors="replace")
    return text if text.isprintable() else ascii(text)[1:-1]


class File:
    def __init__(self, path: Path) -> None:
        self.path, self.model = path, onnx.ModelProto()
        try:
            self.model.ParseFromString(path.read_bytes())
        except (DecodeError, UnicodeDecodeError):
            raise damaged(path, "it does not parse as an ONNX model") from None
        if not self.model.HasField("graph") or not self.model.graph.output:
            raise damaged(path, "it has no graph with outputs")
        if not self.model.opset_import and self.model.ir_version >= 3:
            raise damaged(path, "the list of its opsets, which comes last, is missing")
        if self.model.functions:
            self._inline_functions()
        own = [entry.version for entry in self.model.opset_import if entry.domain in STANDARD]
        self.opset = max(own, default=NEWEST_OPSET if self.model.opset_import else 1)

    def _inline_functions(self) -> None:
        from onnx import inliner

        listed = {entry.domain for entry in self.model.opset_import}
        for function in self.model.functions:
            self.model.opset_import.extend(
                entry for entry in function.opset_import if entry.domain not in listed
            )
            listed |= {entry.domain for entry in function.opset_import}
        try:
            self.model = inliner.inline_local_functions(self.model)
        except (RuntimeError, ValueError, onnx.checker.ValidationError) as cause:
            raise unreadable(self.path, f"its functions cannot be inlined: {cause}") from None

    def array(self, tensor: Any) -> np.ndarray:
        """The contents of a dense or a sparse tensor."""
        if isinstance(tensor, onnx.SparseTensorProto):
            values, places = self.array(tensor.values), self.array(tensor.indices)
            what = f"the sparse tensor `{shown(tensor.values.name)}` of {self.path}"
            limits.TENSOR.check_bytes(math.prod(tensor.dims) * values.itemsize, what)
            try:
                dense = np.zeros(tuple(tensor.dims), values.dtype)
                if places.ndim == 2:
                    dense[tuple(places.T)] = values
                else:
                    dense.reshape(-1)[places] = values
            except (ValueError, IndexError) as problem:
                raise damaged(self.path, f"in `{shown(tensor.values.name)}`, {problem}") from None
            return dense
        try:
            if min(tensor.dims, default=0) < 0:
                raise ValueError("a negative size")
            external = tensor.data_location == TensorProto.EXTERNAL
            array = self._external(tensor) if external else numpy_helper.to_array(tensor)
        except (ValueError, TypeError, OverflowError):
            cause = f"the data of `{shown(tensor.name)}` does not fit its shape {list(tensor.dims)}"
            raise damaged(self.path, cause) from None
        return frozen.adopt(array.astype(WIDER.get(tensor.data_type, array.dtype), copy=False))

    def _external(self, tensor: Any) -> np.ndarray:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = entries.get("location", ""), int(entries.get("offset") or 0)
        dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
        count = math.prod(tensor.dims)
        length = count * dtype.itemsize
        if offset < 0 or int(entries.get("length") or length) not in (0, length):
            raise ValueError("the stated extent is wrong")

        def refusal(problem: str, hint: str | None = None) -> Error:
            what = f"the external data of `{shown(tensor.name)}`, {shown(location)},"
            return unreadable(self.path, f"{what} {problem}", hint)

        # A download cache links both files into one folder elsewhere, which then is the model's.
        folders = Path(os.path.realpath(self.path.parent)), Path(os.path.realpath(self.path)).parent
        source = Path(os.path.realpath(self.path.parent / location))
        if os.path.isabs(location) or not any(map(source.is_relative_to, folders)):
            raise refusal("is outside the model's folder", "save the model with its data beside it")
        if not os.path.isfile(source):
            raise refusal("is missing", f"copy it into {folders[0]}")
        if not count:
            return np.zeros(tuple(tensor.dims), dtype)
        depends_on(self.path.parent / location)
        read_start(source)
        if (size := source.stat().st_size) < offset + length:
            raise refusal(f"is cut off: it has {size:,} bytes, and {offset + length:,} are needed")
        return np.fromfile(source, dtype, count, offset=offset).reshape(tuple(tensor.dims))

    def attribute(self, attribute: Any) -> Any:
        """As numbers, text, an array or a graph."""
        value = helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return self.array(value)
        if attribute.type == attribute.STRINGS:
            return list(map(shown, value))
        return shown(value) if isinstance(value, bytes) else value
