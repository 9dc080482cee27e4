"""What a function is, so that a stored run can tell whether it has been edited."""

import dataclasses
import datetime as dt
import dis
import enum
import functools
import inspect
import re
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any
from uuid import UUID

from pydantic import BaseModel

from flowgraph.steps.source import Source, source_of
from flowgraph.values.classes import codes_in
from flowgraph.values.digests import Speller, digest

_IMMUTABLE = (
    *(NoneType, int, float, complex, str, bytes, range, Decimal, Fraction, UUID, PurePath, enum.Enum, re.Pattern),
    *(dt.date, dt.time, dt.timedelta, dt.tzinfo),
)


class Definition:
    """Made when a flow is built. It notes whatever could change later, and leaves the parsing until it is asked."""

    def __init__(self, function: Any) -> None:
        self._functions: list[tuple[FunctionType, Source]] = []
        self._given: list[Any] = []
        self._variables: list[_Variables] = []
        self._attributes: list[dict[str, Any]] = []
        self._note(function)

    @functools.cached_property
    def code(self) -> str:
        """Changes with what the function does, and with the arguments of a `partial`."""
        return digest([source.digest_for(function) for function, source in self._functions], self._given).hex()

    @functools.cached_property
    def constants(self) -> str:
        """Changes with the immutable values that the function takes from its closure, its module or its defaults."""
        groups = [*(variables.read() for variables in self._variables), *self._attributes]
        found = [sorted(pair for pair in group.items() if _is_immutable(pair[1])) for group in groups]
        return digest([group for group in found if group]).hex()

    def _note(self, function: Any) -> None:
        if isinstance(function, MethodType):
            self._note_owner(function.__self__)
            self._note(function.__func__)
        elif isinstance(function, type):
            self._note_class(function)
        elif "__wrapped__" in getattr(function, "__dict__", ()):
            if isinstance(function, FunctionType):  # a decorator's arguments are in its wrapper's closure
                self._variables.append(_Variables(function, with_module=False))
            self._note(function.__wrapped__)
        elif isinstance(function, functools.partial):
            self._note_partial(function)
        elif isinstance(function, FunctionType):
            self._functions.append((function, source_of(function)))
            self._variables.append(_Variables(function, with_module=True))
        elif inspect.isroutine(function):  # written in C, as `len` and `", ".join` are
            self._given.append(getattr(function, "__qualname__", ""))
            if not isinstance(owner := getattr(function, "__self__", None), ModuleType):
                self._note_owner(owner)
        elif isinstance(call := type(function).__call__, FunctionType):
            self._note_owner(function)
            self._note(call)
        else:  # an object written in C, as `itemgetter("id")` is
            self._given.append(digest(function).hex() if type(function).__module__ == "operator" else _data(function))

    def _note_partial(self, partial: functools.partial[Any]) -> None:
        function: Any = partial.func
        args, keywords = partial.args, partial.keywords
        while isinstance(function, functools.partial):
            function, args, keywords = function.func, function.args + args, function.keywords | keywords
        self._given.append([self._argument(value) for value in args])
        self._given.append({name: self._argument(keywords[name]) for name in sorted(keywords)})
        self._note(function)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, FunctionType | MethodType | functools.partial):
            self._note(value)
            return "a function"
        return _data(value)

    def _note_owner(self, owner: Any) -> None:
        """A method's object counts by its type alone if it may change as it is used."""
        is_fixed = isinstance(owner, type) or _is_immutable(owner) or _is_frozen_record(owner)
        self._given.append(_data(owner) if is_fixed else type(owner).__name__)

    def _note_class(self, kind: type) -> None:
        self._given.append(kind.__name__)
        for base in kind.__mro__:
            if base.__module__.partition(".")[0] in ("builtins", "pydantic", "typing", "enum"):
                continue
            members = dict(sorted(vars(base).items()))
            self._given.append([(name, _hint_text(hint)) for name, hint in inspect.get_annotations(base).items()])
            self._attributes.append({name: value for name, value in members.items() if not name.startswith("_")})
            for name, member in members.items():
                function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
                if isinstance(function, FunctionType) and _is_written_in(base, function):
                    self._given.append(name)
                    self._functions.append((function, source_of(function)))
                    self._variables.append(_Variables(function, with_module=True))
        if issubclass(kind, BaseModel):
            self._attributes.append({name: field.default for name, field in kind.model_fields.items()})
        elif dataclasses.is_dataclass(kind):
            self._attributes.append({field.name: field.default for field in dataclasses.fields(kind)})


class _Variables:
    """What a function's outer names stood for when the flow was built."""

    def __init__(self, function: FunctionType, with_module: bool) -> None:
        self._code = code = function.__code__
        self._closure: dict[str, Any] = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is not yet set
                self._closure[name] = cell.cell_contents
        scope = function.__globals__ if with_module else {}
        self._module = {name: scope[name] for inner in codes_in(code) for name in inner.co_names if name in scope}
        self._defaults = function.__defaults__ or ()
        self._keyword_defaults = dict(function.__kwdefaults__ or ())

    def read(self) -> dict[str, Any]:
        loaded, assigned = _uses(self._code)
        parameters = reversed(self._code.co_varnames[: self._code.co_argcount])
        return (
            {name: value for name, value in self._module.items() if name in loaded and not name.startswith("__")}
            | {name: value for name, value in self._closure.items() if name not in assigned}
            | {f"{name}=": value for name, value in zip(parameters, reversed(self._defaults), strict=False)}
            | {f"{name}=": value for name, value in self._keyword_defaults.items()}
        )


@functools.lru_cache(maxsize=4096)
def _uses(code: CodeType) -> tuple[set[str], set[str]]:
    """The module's variables that the code only reads, and the closure's variables that it assigns."""
    steps = [step for inner in codes_in(code) for step in dis.get_instructions(inner)]
    loaded = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    stored = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL")}
    return loaded - stored, _assigned(code, set(code.co_freevars))


def _assigned(code: CodeType, names: set[str]) -> set[str]:
    steps = dis.get_instructions(code)
    assigned = {step.argval for step in steps if step.opname in ("STORE_DEREF", "DELETE_DEREF")} & names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            assigned |= _assigned(inner, names.intersection(inner.co_freevars))
    return assigned


def _is_immutable(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_immutable, value))
    return isinstance(value, _IMMUTABLE)


def _is_frozen_record(value: Any) -> bool:
    """A frozen dataclass or model. One that holds a list is not hashable, and that list may change."""
    if isinstance(value, BaseModel):
        frozen = value.model_config.get("frozen")
    else:
        frozen = dataclasses.is_dataclass(type(value)) and value.__dataclass_params__.frozen
    with suppress(TypeError):
        return bool(frozen) and isinstance(hash(value), int)
    return False


def _is_written_in(kind: type, function: FunctionType) -> bool:
    """False for the methods that `dataclass` and `namedtuple` generate, which differ between versions of Python."""
    return inspect.unwrap(function).__code__.co_qualname.startswith(f"{kind.__qualname__}.")  # type: ignore[no-any-return]


def _hint_text(hint: Any) -> str:
    """An annotation without the modules of its classes, or the addresses of the objects in it."""
    return re.sub(r"[\w.<>]+\.(?=[A-Za-z_])| at 0x\w+", "", hint.__name__ if type(hint) is type else str(hint))


class _DataSpeller(Speller):
    """Spells data by its content, and any other object, such as a client or a secret, by its type alone."""

    def parts_of(self, value: Any) -> list[Any]:
        kind: Any = type(value)
        if kind.__eq__ is object.__eq__ and dataclasses.is_dataclass(kind):  # it is known by its identity
            return ["object", type(value).__name__]
        parts = super().parts_of(value)
        # A record's private attributes, and those that are no fields, are its working state.
        return parts[:5] if parts[0] == "model" else parts[:3] if parts[0] == "dataclass" else parts

    def state_of(self, value: Any) -> list[Any]:
        if isinstance(value, dict):
            return [dict(value)]
        return [getattr(value, "__name__", "")] if isinstance(value, type) or inspect.isroutine(value) else []


def _data(value: Any) -> Any:
    try:
        return _DataSpeller().spell(value)
    except RecursionError:  # it holds itself, as objects that work together do
        return type(value).__name__
