"""Which values are data, and so are copied between steps."""

import array
import dataclasses
import functools
import sys
from collections.abc import Callable
from contextlib import suppress
from types import MappingProxyType, SimpleNamespace
from typing import Any, Literal

from pydantic import BaseModel

from flowgraph.values import records, standard
from flowgraph.values.read_only import CONTAINERS, ReadOnly
from flowgraph.values.text import SCALARS

Kind = Literal["twin", "tuple", "flat", "proxy", "array", "table", "index", "model", "record", "subclass", "other"]


@functools.lru_cache(maxsize=1024)
def kind_of_data(kind: Any) -> Kind:
    """For a class that is neither a scalar nor one of `CONTAINERS`. What is "other" is never copied."""
    numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
    if issubclass(kind, ReadOnly):
        return "twin"
    if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
        return "tuple"
    if kind in (bytearray, array.array):
        return "flat"
    if kind is MappingProxyType:
        return "proxy"
    if numpy and issubclass(kind, numpy.ndarray):
        return "array"
    if pandas and issubclass(kind, pandas.DataFrame | pandas.Series):
        return "table"
    if pandas and issubclass(kind, pandas.Index | pandas.api.extensions.ExtensionArray):
        return "index"
    if hasattr(kind, "__del__"):
        return "other"
    if issubclass(kind, BaseModel):
        return "model"
    if dataclasses.is_dataclass(kind) or kind is SimpleNamespace:
        return "record"
    return "subclass" if kind.__hash__ is None and records.built_in_base(kind) else "other"


def is_hashable(value: Any) -> bool:
    """A record that is hashable is frozen throughout, or is known by its identity."""
    if type(value).__hash__ is None:
        return False
    with suppress(TypeError):
        hash(value)
        return True
    return False


def is_only_data(attributes: dict[str, Any], fields: Any) -> bool:
    """False if a hidden attribute ties the object to something else, as an ORM's row is tied to its session."""
    for name, part in attributes.items():
        if name[0] == "_" and name not in fields and name != "__orig_class__":
            kind: Any = type(part)
            is_plain = kind in SCALARS or kind in CONTAINERS or kind in standard.FORMS
            if not is_plain and kind_of_data(kind) == "other":
                return False
    return True


def replace_cells(cells: Any, replace: Callable[[Any], Any]) -> None:
    for number, cell in enumerate(cells.flat):
        if type(cell) not in SCALARS:
            cells[sys.modules["numpy"].unravel_index(number, cells.shape)] = replace(cell)


def replace_objects(table: Any, replace: Callable[[Any], Any]) -> int:
    """Even pandas' deep copy shares the lists and dicts in a column of objects. Gives the number of cells looked at."""
    numpy, pandas = sys.modules["numpy"], sys.modules["pandas"]
    is_series, looked_at = table.ndim == 1, 0
    for number, dtype in enumerate([table.dtype] if is_series else table.dtypes):
        if dtype != numpy.dtype(object):
            continue
        cells = (table if is_series else table.iloc[:, number]).to_numpy()
        looked_at += len(cells)
        if not SCALARS.issuperset(map(type, cells)):
            cells = numpy.fromiter(map(replace, cells), object, len(cells))
            if is_series:
                table.iloc[:] = cells
            else:
                table.isetitem(number, pandas.Series(cells, table.index, object))
    return looked_at


def pandas_copies_on_write() -> bool:
    pandas = sys.modules["pandas"]
    return int(pandas.__version__.partition(".")[0]) >= 3 or pandas.options.mode.copy_on_write is True
