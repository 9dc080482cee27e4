"""The arrays and tables of other libraries as lists and dicts, with nothing left out."""

import sys
from typing import Any


def unpacked(value: Any) -> Any:
    """Plainer values for a value of one of the libraries, and any other value as it is."""
    for library, unpack in _LIBRARIES.items():
        # A value cannot be of a library that the program has not imported.
        if (module := sys.modules.get(library)) and (plainer := unpack(module, value)) is not value:
            return plainer
    return value


def _from_numpy(numpy: Any, value: Any) -> Any:
    if not isinstance(value, numpy.ndarray | numpy.generic):
        return value
    values = numpy.asanyarray(value)
    kind, names = values.dtype.kind, values.dtype.names
    if names:
        return list(values) if values.ndim else {name: values[name] for name in names}
    if kind in "mM" or values.dtype.char in "gG":  # `tolist` gives bare counts for times, and no float is long enough
        return values.astype(str).tolist()
    if kind == "f" and values.dtype.itemsize < 8:  # by way of its shortest text, 0.1 does not become 0.10000000149
        return values.astype(str).astype(float).tolist()
    return values.tolist()


def _from_pandas(pandas: Any, value: Any) -> Any:
    if isinstance(value, pandas.DataFrame | pandas.Series):
        index = value.index
        is_numbering = index.name is None and index.equals(pandas.RangeIndex(len(index)))
        labels = {} if is_numbering else {"index": index}
        if any(name is not None for name in index.names):
            labels = {"index_names": list(index.names), **labels}
        if isinstance(value, pandas.Series):
            return {"name": value.name, **labels, "values": value.array}
        columns = [_from_pandas(pandas, column.array) for _, column in value.items()]
        return {"columns": value.columns, **labels, "rows": list(zip(*columns, strict=True))}
    if isinstance(value, pandas.arrays.NumpyExtensionArray):
        return _from_numpy(sys.modules["numpy"], value.to_numpy())
    if isinstance(value, pandas.Index | pandas.api.extensions.ExtensionArray):
        return value.tolist()
    if value is pandas.NA or value is pandas.NaT:
        return None
    if isinstance(value, pandas.Timestamp | pandas.Timedelta):
        return value.isoformat()  # with its nanoseconds
    return str(value) if isinstance(value, pandas.Period | pandas.Interval) else value


def _from_polars(polars: Any, value: Any) -> Any:
    if isinstance(value, polars.DataFrame):
        return {"columns": value.columns, "rows": value.rows()}
    return {"name": value.name, "values": value.to_list()} if isinstance(value, polars.Series) else value


def _from_pyarrow(pyarrow: Any, value: Any) -> Any:
    if isinstance(value, pyarrow.Table | pyarrow.RecordBatch):
        rows = zip(*(column.to_pylist() for column in value.columns), strict=True)
        return {"columns": value.column_names, "rows": list(rows)}
    return value.to_pylist() if isinstance(value, pyarrow.Array | pyarrow.ChunkedArray) else value


def _from_torch(torch: Any, value: Any) -> Any:
    return value.tolist() if isinstance(value, torch.Tensor) else value


# Each gives plainer values for a value of its library, and any other value as it is.
_LIBRARIES = {
    "numpy": _from_numpy,
    "pandas": _from_pandas,
    "polars": _from_polars,
    "pyarrow": _from_pyarrow,
    "torch": _from_torch,
}
