"""How a call and its outcome travel between the driver and a Ray worker.

They go as bytes of our own making, so that a worker can find the driver's modules before it unpickles, and so that an
exception arrives as itself and not wrapped in one of Ray's.

A class from a script or a notebook is pickled by value, and unpickling it again would overwrite the driver's own with
the worker's copy. So the classes that go out are listed, and come back as numbers.
"""

import dataclasses
import io
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ray.cloudpickle import CloudPickler

from flowgraph.common.errors import StepError, describe

Packed = tuple[list[str], bytes]


class Parcel:
    """One side's view of one call. The driver uses `pack` and `outcome`, and the worker the rest."""

    def __init__(self) -> None:
        self._classes: list[type] = []

    def pack(self, *call: Any) -> Packed:
        file = io.BytesIO()
        pickler = _Pickler(file, [])
        try:
            pickler.dump(call)
            self._classes = list(pickler.met)
            pickler.dump(self._classes)
        except Exception as error:
            raise StepError(
                f"The function, its input or the run's deps cannot be sent to Ray ({describe(error)}). "
                "To keep it in this process, mark it with step(driver=True) or tool(driver=True)."
            ) from error
        return [os.path.abspath(folder) for folder in sys.path], file.getvalue()

    def unpack(self, packed: Packed) -> Any:
        folders, data = packed
        sys.path += [folder for folder in folders if folder not in sys.path and os.path.isdir(folder)]
        unpickler = pickle.Unpickler(io.BytesIO(data))
        try:
            call, self._classes = unpickler.load(), unpickler.load()
        except ImportError as error:
            raise StepError(
                f"A Ray worker cannot import what the function needs ({error}). Install it on every node, or call "
                "ray.init with a runtime_env before the run."
            ) from error
        return call

    def success(self, value: Any) -> bytes:
        try:
            return self._dumps((value, None, ""))
        except Exception as error:
            raise StepError(f"Its output cannot be sent back from Ray ({describe(error)}).") from error

    def failure(self, error: BaseException) -> bytes:
        where = "\n" + "".join(traceback.format_exception(error))
        fields = {}
        for name, value in vars(error).items():
            with suppress(Exception):
                fields[name] = self._loads(self._dumps(value))
        # Pickle calls an exception's class with its `args`, which fails or garbles it if `__init__` takes others.
        for form in (error, _Remade(type(error), error.args, fields), _Remade(type(error), (str(error),), fields)):
            with suppress(Exception):
                outcome = self._dumps((None, form, where))
                if describe(self._loads(outcome)[1]) == describe(error):
                    return outcome
        return self._dumps((None, StepError(describe(error)), where))

    def outcome(self, data: bytes) -> Any:
        value, error, where = self._loads(data)
        if error is None:
            return value
        raise error from _WorkerTraceback(where)

    def _dumps(self, value: Any) -> bytes:
        file = io.BytesIO()
        _Pickler(file, self._classes).dump(value)
        return file.getvalue()

    def _loads(self, data: bytes) -> Any:
        return _Unpickler(data, self._classes).load()


class _WorkerTraceback(Exception):
    """Shows, above an error's own traceback, where in the worker it was raised."""


class _Pickler(CloudPickler):
    dump: Callable[[Any], None]

    def __init__(self, file: io.BytesIO, numbered: list[type]) -> None:
        super().__init__(file)  # type: ignore[no-untyped-call]
        self._numbers = {id(kind): number for number, kind in enumerate(numbered)}
        self.met: list[type] = []

    def reducer_override(self, thing: Any) -> Any:
        if id(thing) in self._numbers:
            return _numbered_class, (self._numbers[id(thing)],)
        if thing is dataclasses.MISSING:  # a copy of it would pass for a field's default
            return getattr, (dataclasses, "MISSING")
        reduced = super().reducer_override(thing)  # type: ignore[no-untyped-call]
        if isinstance(thing, type) and reduced is not NotImplemented:
            self.met.append(thing)
        return reduced


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, numbered: list[type]) -> None:
        super().__init__(io.BytesIO(data))
        self._numbered = numbered

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _numbered_class.__name__):
            return self._numbered.__getitem__
        return super().find_class(module, name)


def _numbered_class(number: int) -> type:
    raise pickle.UnpicklingError("only the parcel that listed the classes can look one up")


@dataclasses.dataclass
class _Remade:
    kind: type[BaseException]
    args: tuple[Any, ...]
    fields: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return _without_init, (self.kind, self.args, self.fields)


def _without_init(kind: type[BaseException], args: tuple[Any, ...], fields: dict[str, Any]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(fields)
    return error
