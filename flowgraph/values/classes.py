"""How a stored value names its class, and how that class is found again.

A store is data, so a name in it never causes an import. A class is looked for in the hint, then in its module if that
is loaded, and then among all loaded classes, which is where one that was defined inside a function is found.
"""

import dataclasses
import dis
import functools
import importlib
import operator
import sys
import typing
import weakref
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, NoneType, UnionType
from typing import Any, Literal

from pydantic import BaseModel

from flowgraph.values.errors import Unreadable, Unstorable

_CONTAINERS = (list, tuple, dict, set, frozenset)
_WORDS: dict[str, Any] = {"Any": Any, "None": NoneType, "...": ...}
_last_met: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


class Classes:
    """The classes of one value that is being written or read."""

    def __init__(self, hint: Any) -> None:
        self._hint = hint
        self._found: dict[str, type] = {}
        self._references: dict[type, Any] = {}

    @functools.cached_property
    def _hinted(self) -> list[Any]:
        return _reached_from(self._hint)

    def is_hinted(self, kind: type) -> bool:
        return any(kind is hinted for hinted in self._hinted)

    def reference_to(self, kind: type) -> Any:
        """The JSON that `resolve` turns into this very class."""
        if kind not in self._references:
            self._references[kind] = self._generic_reference(kind) or self._name(kind)
        return self._references[kind]

    def _name(self, kind: type) -> str:
        name = name_of(kind)
        if self._found.setdefault(name, self._declared(name) or kind) is not kind:
            raise Unstorable(
                f"a value of type {kind.__name__}",
                f"Another class is also called {name}, and would be taken for it. Give each class a name of its own, "
                "or, if the class was defined again, make the value anew.",
            )
        if "<locals>" in name and any(_defines(hinted, name) for hinted in self._hinted):
            raise Unstorable(
                f"a value of type {kind.__name__}",
                "Its class is made by the step's function, so a resumed run would not have it. Define it outside.",
            )
        _last_met[name] = kind
        return name

    def _generic_reference(self, kind: type) -> Any:
        # `Page[Item]` exists only once some code has spelled it, so it is stored as `Page` and `Item`.
        if issubclass(kind, BaseModel) and (generic := kind.__pydantic_generic_metadata__)["origin"]:
            with suppress(TypeError):
                reference = [self._name(generic["origin"]), *map(self._argument, generic["args"])]
                if self.resolve(reference) is kind:
                    return reference
        return None

    def _argument(self, argument: Any) -> Any:
        origin, inner = typing.get_origin(argument), typing.get_args(argument)
        for word, meaning in _WORDS.items():
            if argument is meaning:
                return word
        if origin is None and isinstance(argument, type):
            return self.reference_to(argument)
        if origin is Literal and all(type(choice) in (str, int, bool) for choice in inner):
            return ["Literal", *inner]
        if origin in (typing.Union, UnionType):
            return ["Union", *map(self._argument, inner)]
        if origin in _CONTAINERS:
            return [name_of(origin), *map(self._argument, inner)]
        raise TypeError

    def resolve(self, reference: Any) -> Any:
        if isinstance(reference, str):
            if reference in _WORDS:
                return _WORDS[reference]
            if reference not in self._found:
                self._found[reference] = self._find(reference)
            return self._found[reference]
        head, *rest = reference
        if head == "Literal":
            return Literal[tuple(rest)]
        arguments = tuple(map(self.resolve, rest))
        if head == "Union":
            return functools.reduce(operator.or_, arguments)
        origin = self.resolve(head)
        if origin not in _CONTAINERS and not issubclass(origin, BaseModel):
            raise Unreadable(f"The class {head} is no longer a generic model.")
        return origin[arguments]

    def _declared(self, name: str) -> type | None:
        # A class that its module holds is the only one of that name, so the hint need not be searched.
        if found := _in_module(name):
            return found
        return next((kind for kind in self._hinted if isinstance(kind, type) and name_of(kind) == name), None)

    def _find(self, name: str) -> type:
        if found := self._declared(name):
            return found
        module, _, qualified = name.partition(":")
        if module == "pydantic.networks":  # pydantic loads its URL types only on demand
            importlib.import_module("pydantic.networks")
        # The class may have moved, as from a script, where its module was `__main__`, to a module that is imported.
        moved = {kind for kind in self._hinted if isinstance(kind, type) and kind.__qualname__ == qualified}
        if found := _last_met.get(name):
            return found
        for function in self._hinted:
            if isinstance(function, FunctionType):
                _import_as(function, module.partition(".")[0])
        if found := _in_module(name):
            return found
        candidates = {kind for kind in _loaded_classes() if _is_called(kind, module, qualified)} or moved
        if len(candidates) == 1:
            _last_met[name] = found = candidates.pop()
            return found
        if candidates:
            raise Unreadable(
                f"A stored value is of the class {name}, and several classes have that name. "
                "Annotate the step's return type, or define the class at the top of its module."
            )
        raise Unreadable(
            f"A stored value is of the class {name}, which is not loaded. If it still exists, import it before the "
            "run, and define it outside the step's function."
        )


def _defines(function: Any, name: str) -> bool:
    if not isinstance(function, FunctionType):
        return False
    return name.startswith(f"{function.__module__}:{function.__code__.co_qualname}.<locals>.")


def _in_module(name: str) -> type | None:
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # `getattr` itself could make a lazy module import something
    return found if isinstance(found, type) else None


def _is_called(kind: type, module: str, qualified: str) -> bool:
    return kind.__qualname__ == qualified and kind.__module__ == module


def _loaded_classes() -> list[type]:
    classes: list[type] = [object]
    met = set()
    for kind in classes:  # grows as it goes
        subclasses: list[type] = type.__subclasses__(kind)
        for subclass in subclasses:
            if id(subclass) not in met:
                met.add(id(subclass))
                classes.append(subclass)
    return classes


def _reached_from(hint: Any) -> list[Any]:
    """The hint, its type arguments, the types of their fields, and the classes that a function in it refers to."""
    reached, met = [hint], {id(hint)}
    for one in reached:  # grows as it goes
        for inner in _inside(one):
            if id(inner) not in met:
                met.add(id(inner))
                reached.append(inner)
    return reached


def _inside(hint: Any) -> Iterator[Any]:
    if isinstance(hint, tuple):
        yield from hint
    elif isinstance(hint, functools.partial):
        yield from (hint.func, *(given for given in (*hint.args, *hint.keywords.values()) if isinstance(given, type)))
    elif isinstance(hint, MethodType):
        yield hint.__func__
    elif isinstance(hint, FunctionType):
        yield getattr(hint, "__wrapped__", None)
        named = [hint.__globals__.get(name) for code in codes_in(hint.__code__) for name in code.co_names]
        for cell in hint.__closure__ or ():
            with suppress(ValueError):  # a variable that is not yet set
                named.append(cell.cell_contents)
        yield from (thing for thing in named if isinstance(thing, type))
    elif origin := typing.get_origin(hint):
        yield from (origin, *typing.get_args(hint))
    elif isinstance(hint, type) and issubclass(hint, BaseModel):
        yield hint.__pydantic_generic_metadata__["origin"]
        yield from hint.__pydantic_generic_metadata__["args"]
        yield from (field.annotation for field in hint.model_fields.values())
    elif isinstance(hint, type) and dataclasses.is_dataclass(hint):
        yield from (field.type for field in dataclasses.fields(hint))
    elif isinstance(hint, type) and issubclass(hint, tuple | dict):  # a NamedTuple or a TypedDict
        yield from getattr(hint, "__annotations__", {}).values()


def codes_in(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions, classes and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from codes_in(constant)


def _import_as(function: FunctionType, package: str) -> None:
    """Do those of a function's own `import` statements that concern a package, since a replayed function never runs."""
    own_package = function.__globals__.get("__package__") or ""
    for code in codes_in(function.__code__):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname != "IMPORT_NAME":
                continue
            if (own_package if level.argval else step.argval).partition(".")[0] == package:
                with suppress(ImportError):
                    importlib.__import__(step.argval, function.__globals__, None, names.argval or (), level.argval)
