"""The stored forms of pandas' values. This module imports pandas, so it is itself imported on demand.

A frame is taken apart into its labels and one array a column, and those into numpy's arrays. Parquet and JSON would
each change some frames: a column of mixed objects, labels that are not text, an index's frequency.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

from flowgraph.values.errors import Unstorable

_MASKED = (pd.arrays.IntegerArray, pd.arrays.FloatingArray, pd.arrays.BooleanArray)
_INDEXES = (pd.Index, pd.CategoricalIndex, pd.IntervalIndex, pd.PeriodIndex)


def take_apart(value: Any) -> list[Any] | None:
    kind = type(value)
    if kind is pd.DataFrame:
        columns = [_values(column) for _, column in value.items()]
        return ["pandas.frame", value.index, value.columns, *_settings(value), *columns]
    if kind is pd.Series:
        return ["pandas.series", value.index, value.name, *_settings(value), _values(value)]
    if isinstance(value, pd.Index):
        return _index_parts(value)
    if isinstance(value, pd.api.extensions.ExtensionArray):
        return _array_parts(value)
    if value is pd.NA or value is pd.NaT:
        return ["pandas.NA" if value is pd.NA else "pandas.NaT"]
    if kind is pd.Timestamp:
        return ["pandas.Timestamp", value.to_datetime64(), value.tz]
    if kind is pd.Timedelta:
        return ["pandas.Timedelta", value.to_timedelta64()]
    if kind is pd.Period:
        return ["pandas.Period", value.ordinal, value.freqstr]
    if kind is pd.Interval:
        return ["pandas.Interval", value.left, value.right, value.closed]
    return None


def _settings(table: Any) -> list[Any]:
    return [table.attrs, table.flags.allows_duplicate_labels]


def _values(column: Any) -> Any:
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def _index_parts(index: Any) -> list[Any] | None:
    kind = type(index)
    if kind is pd.RangeIndex:
        return ["pandas.range", range(index.start, index.stop, index.step), index.name]
    if kind is pd.MultiIndex:
        return ["pandas.levels", list(index.levels), list(index.codes), list(index.names)]
    if kind is pd.DatetimeIndex or kind is pd.TimedeltaIndex:
        return ["pandas.times", _values(index), index.name, _frequency(index)]
    return ["pandas.index", _values(index), index.name] if kind in _INDEXES else None


def _frequency(index: Any) -> str | None:
    try:
        if index.freq is None or to_offset(index.freqstr) == index.freq:
            return index.freqstr  # type: ignore[no-any-return]
    except ValueError:
        pass
    raise Unstorable("an index with a frequency that has no name", "Set index.freq = None.")


def _array_parts(array: Any) -> list[Any] | None:
    kind, dtype = type(array), array.dtype
    if isinstance(dtype, pd.StringDtype):
        texts = array.to_numpy(dtype=object, na_value=None).tolist()
        return ["pandas.strings", dtype.storage, dtype.na_value is pd.NA, texts]
    if kind is pd.Categorical:
        return ["pandas.categories", array.codes, array.categories, array.ordered]
    if kind in _MASKED:
        return ["pandas.masked", array.to_numpy(dtype=dtype.numpy_dtype, na_value=dtype.type(0)), array.isna()]
    if isinstance(dtype, pd.DatetimeTZDtype):
        return ["pandas.zoned", array.tz_convert(None).to_numpy(), array.tz]
    if kind in (pd.arrays.DatetimeArray, pd.arrays.TimedeltaArray, pd.arrays.NumpyExtensionArray):
        return ["pandas.array", array.to_numpy()]
    if kind is pd.arrays.PeriodArray:
        return ["pandas.periods", array.asi8, dtype.name]
    if kind is pd.arrays.IntervalArray:
        return ["pandas.intervals", _values(array.left), _values(array.right), array.closed]
    if kind is pd.arrays.SparseArray:
        return ["pandas.sparse", array.to_dense().astype(dtype.subtype), array.fill_value, array.kind]
    if kind is pd.arrays.ArrowExtensionArray:
        return ["pandas.arrow", _arrow_bytes(array)]
    return None


def _arrow_bytes(array: Any) -> bytes:
    import pyarrow as pa

    # Taking every row leaves behind how the array happened to be sliced and chunked.
    table = pa.table({"": pa.chunked_array(pa.array(array)).combine_chunks().take(np.arange(len(array)))})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def _arrow(data: bytes) -> Any:
    import pyarrow as pa

    return pd.arrays.ArrowExtensionArray(pa.ipc.open_stream(data).read_all().column(0))


def _with_settings(table: Any, attrs: dict[Any, Any], allows_duplicates: bool) -> Any:
    table.attrs = attrs
    table.flags.allows_duplicate_labels = allows_duplicates
    return table


def _frame(index: Any, labels: Any, attrs: dict[Any, Any], allows_duplicates: bool, *columns: Any) -> Any:
    # Each dtype is given, or pandas would infer text or dates from a column of objects.
    numbered = {number: pd.Series(column, dtype=column.dtype) for number, column in enumerate(columns)}
    frame = pd.DataFrame(numbered, index=pd.RangeIndex(len(index)))
    frame.index, frame.columns = index, labels
    return _with_settings(frame, attrs, allows_duplicates)


def _series(index: Any, name: Any, attrs: dict[Any, Any], allows_duplicates: bool, values: Any) -> Any:
    return _with_settings(pd.Series(values, index, values.dtype, name), attrs, allows_duplicates)


def _times(values: Any, name: Any, frequency: str | None) -> Any:
    return (pd.TimedeltaIndex if values.dtype.kind == "m" else pd.DatetimeIndex)(values, freq=frequency, name=name)


def _strings(storage: str, missing_is_na: bool, texts: list[str | None]) -> Any:
    return pd.array(texts, dtype=pd.StringDtype(storage) if missing_is_na else pd.StringDtype(storage, np.nan))


def _masked(values: Any, mask: Any) -> Any:
    integers, floats, booleans = _MASKED
    return {"f": floats, "b": booleans}.get(values.dtype.kind, integers)(values, mask)


def _in_zone(utc: Any, zone: Any) -> Any:
    return utc if zone is None else utc.tz_localize("UTC").tz_convert(zone)


BUILDERS: dict[str, Callable[..., Any]] = {
    "pandas.frame": _frame,
    "pandas.series": _series,
    "pandas.range": lambda numbers, name: pd.RangeIndex(numbers.start, numbers.stop, numbers.step, name=name),
    "pandas.levels": lambda levels, codes, names: pd.MultiIndex(levels, codes, names=names),
    "pandas.times": _times,
    "pandas.index": lambda values, name: pd.Index(values, dtype=values.dtype, name=name, tupleize_cols=False),
    "pandas.strings": _strings,
    "pandas.categories": lambda codes, categories, ordered: pd.Categorical.from_codes(codes, categories, ordered),
    "pandas.masked": _masked,
    "pandas.zoned": lambda utc, zone: _in_zone(pd.array(utc), zone),
    "pandas.array": lambda values: pd.array(values, dtype=values.dtype),
    "pandas.periods": lambda ordinals, name: pd.arrays.PeriodArray(ordinals, dtype=pd.PeriodDtype(name)),
    "pandas.intervals": pd.arrays.IntervalArray.from_arrays,
    "pandas.sparse": lambda dense, fill, kind: pd.arrays.SparseArray(
        dense, kind=kind, dtype=pd.SparseDtype(dense.dtype, fill)
    ),
    "pandas.arrow": _arrow,
    "pandas.NA": lambda: pd.NA,
    "pandas.NaT": lambda: pd.NaT,
    "pandas.Timestamp": lambda utc, zone: _in_zone(pd.Timestamp(utc), zone),
    "pandas.Timedelta": pd.Timedelta,
    "pandas.Period": lambda ordinal, frequency: pd.Period(ordinal=ordinal, freq=frequency),
    "pandas.Interval": pd.Interval,
}
