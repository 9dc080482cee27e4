"""The stored forms of numpy's arrays and scalars. This module imports numpy, so it is itself imported on demand."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np

_SIMPLE = {
    kind.__name__: kind
    for kind in (
        *(np.bool_, np.float16, np.float32, np.float64, np.complex64, np.complex128, np.longlong, np.ulonglong),
        *(np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64),
    )
}


def take_apart(value: Any) -> list[Any] | None:
    kind = type(value)
    if _SIMPLE.get(kind.__name__) is kind:
        return ["numpy.number", kind.__name__, value.item()]
    if kind is np.str_ or kind is np.bytes_:
        return ["numpy.text", value[:]]
    if kind is np.ma.MaskedArray:
        return ["numpy.masked", value.data, np.ma.getmaskarray(value), value.fill_value]
    if isinstance(value, np.generic) and kind is not np.record:
        return ["numpy.scalar", np.asarray(value)]
    if kind is not np.ndarray or value.dtype.metadata:
        return None
    if value.dtype == object:
        return ["numpy.objects", list(value.shape), *value.flat]
    if value.dtype.kind == "T":
        missing = {"na_object": value.dtype.na_object} if hasattr(value.dtype, "na_object") else {}
        return ["numpy.strings", list(value.shape), {"coerce": value.dtype.coerce, **missing}, *value.flat]
    if value.dtype.hasobject or value.dtype.isbuiltin == 2:  # numpy could write these only as a pickle
        return None
    file = io.BytesIO()
    np.save(file, np.asarray(value, order="C"), allow_pickle=False)
    return ["numpy.array", file.getvalue()]


def _objects(shape: list[int], *elements: Any) -> Any:
    return np.fromiter(elements, dtype=object, count=len(elements)).reshape(shape)


def _strings(shape: list[int], options: dict[str, Any], *elements: Any) -> Any:
    return np.array(elements, dtype=np.dtypes.StringDType(**options)).reshape(shape)


BUILDERS: dict[str, Callable[..., Any]] = {
    "numpy.number": lambda name, number: _SIMPLE[name](number),
    "numpy.text": lambda text: np.str_(text) if isinstance(text, str) else np.bytes_(text),
    "numpy.masked": lambda data, mask, fill: np.ma.MaskedArray(data, mask, fill_value=fill),
    "numpy.scalar": lambda array: array[()],
    "numpy.objects": _objects,
    "numpy.strings": _strings,
    "numpy.array": lambda data: np.load(io.BytesIO(data), allow_pickle=False),
}
