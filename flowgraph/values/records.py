"""The stored forms of values whose class is the user's: models, dataclasses, enums and subclasses of built-in types.

An instance is rebuilt from its state. Its constructor, validators and default factories ran when it was made, and
could give something else if they ran again.
"""

import copy
import dataclasses
import enum
import functools
import json
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection
from typing import Any

from pydantic import BaseModel, ImportString, TypeAdapter
from pydantic_core import PydanticUndefined

from flowgraph.values.errors import Unreadable, Unstorable
from flowgraph.values.read_only import attributes_of, with_attributes

_BUILT_IN: tuple[Any, ...] = (str, int, float, bytes, tuple, frozenset, list, set, Counter, OrderedDict, dict)
_COPY_HOOKS = ("__reduce__", "__reduce_ex__", "__getstate__")
_IMMUTABLE_TYPE = 1 << 8  # the flag that CPython sets on the types that are written in C


def take_apart(value: Any) -> list[Any] | None:
    """`[tag, class, *parts]`, or `None` if the value is no record."""
    kind = type(value)
    if isinstance(value, enum.Flag):
        return ["flag", kind, value.value]
    if isinstance(value, enum.Enum):
        return ["enum", kind, value.name] if kind.__members__.get(value.name) is value else None
    if hasattr(kind, "__del__"):  # it owns something outside the process's memory
        return None
    if isinstance(value, BaseModel):
        return _model_parts(value)
    if _is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind)]
        fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
        _require_all(kind, fields, names)
        return ["dataclass", kind, fields, _other_attributes(value, fields)]
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return ["namedtuple", kind, dict(zip(kind._fields, value, strict=True)), _other_attributes(value)]
    if built_in_base(kind):
        return ["subclass", kind, *subclass_parts(value)]
    if _parses_itself(kind):
        return _parsed_parts(value)
    return None


def _is_dataclass(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) and _native_base(kind) is object


def _native_base(kind: type) -> type:
    return next(base for base in kind.__mro__ if base.__flags__ & _IMMUTABLE_TYPE and base.__name__ != "Generic")


def built_in_base(kind: type) -> Any:
    """The built-in type that a class extends, unless it has state of its own that its attributes do not show."""
    base = next((base for base in _BUILT_IN if issubclass(kind, base)), None)
    if base is None or base is kind or _native_base(kind) is not _native_base(base):
        return None
    return base if all(getattr(kind, hook) is getattr(base, hook) for hook in _COPY_HOOKS) else None


def subclass_parts(value: Any) -> tuple[Any, dict[str, Any]]:
    """Its content as a value of the built-in type, and its attributes."""
    return _as_base(value, built_in_base(type(value))), _other_attributes(value)


def _as_base(value: Any, base: Any) -> Any:
    if issubclass(base, dict):
        return dict(base.items(value))
    if base in (str, int, float, bytes):
        return base.__getnewargs__(value)[0]  # `str(value)` would ask the subclass
    return base(base.__iter__(value))


def _other_attributes(value: Any, fields: Collection[str] = ()) -> dict[str, Any]:
    """What was set beside the fields, as by `__post_init__`. What a `cached_property` holds can be worked out again."""
    state = vars(value) if isinstance(value, BaseModel) else attributes_of(value)
    return {
        name: attribute
        for name, attribute in state.items()
        if name not in fields
        and name != "__orig_class__"
        and not isinstance(getattr(type(value), name, None), functools.cached_property)
    }


def _require_all(kind: type, fields: Collection[str], names: Collection[str]) -> None:
    if len(fields) < len(names):
        missing = next(name for name in names if name not in fields)
        raise Unstorable(f"a value of type {kind.__name__} that lacks its field '{missing}'", "Set that field.")


def _model_parts(model: BaseModel) -> list[Any]:
    kind, state = type(model), vars(model)
    names = kind.__pydantic_fields__
    fields = {name: state[name] for name in names if name in state}
    _require_all(kind, fields, names)
    others = _other_attributes(model, fields) if len(state) > len(fields) else {}
    private = model.__pydantic_private__
    if private:
        private = dict(sorted(private.items()))
    return ["model", kind, fields, sorted(model.model_fields_set), model.__pydantic_extra__, private, others]


def _parses_itself(kind: type) -> bool:
    """Whether it tells pydantic how to write and read it, as a URL does. Reading an `ImportString` would import."""
    return hasattr(kind, "__get_pydantic_core_schema__") and ImportString not in kind.__mro__


@functools.lru_cache(maxsize=256)
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _parsed_parts(value: Any) -> list[Any] | None:
    kind: type = type(value)
    try:
        dumped = _adapter(kind).dump_python(value, mode="json", round_trip=True, warnings="error")
        back = _parsed(kind, dumped)
        return ["parsed", kind, dumped] if type(back) is kind and back == value else None
    except Exception:  # the class's own code may raise anything, and the caller then refuses the value
        return None


def _require(fits: bool, kind: type, what: str) -> None:
    if not fits or hasattr(kind, "__del__"):
        raise Unreadable(f"A value of type {kind.__name__} was stored as {what}, and that class is no longer one.")


def _fitted(kind: type, stored: dict[str, Any], declared: dict[str, Any], missing: Any) -> dict[str, Any]:
    """The stored fields, with the default of any field that the class has gained since."""
    if stored.keys() == declared.keys():
        return {name: stored[name] for name in declared}
    for name in stored.keys() - declared.keys():
        raise Unreadable(f"A stored value of type {kind.__name__} has the field '{name}', which that class has lost.")
    fields = {}
    for name, field in declared.items():
        if name in stored:
            fields[name] = stored[name]
        elif field.default is not missing:
            fields[name] = copy.deepcopy(field.default)
        elif field.default_factory in (list, dict, set):  # any other might give something new at each reading
            fields[name] = field.default_factory()
        else:
            raise Unreadable(
                f"A stored value of type {kind.__name__} lacks the field '{name}', which that class has gained. "
                "Give the field a fixed default."
            )
    return fields


def _model(kind: Any, fields: Any, fields_set: list[str], extra: Any, private: Any, others: Any) -> Any:
    _require(issubclass(kind, BaseModel), kind, "a pydantic model")
    for name, attribute in kind.__private_attributes__.items():
        if name not in (private or ()) and attribute.default is not PydanticUndefined:
            private = (private or {}) | {name: copy.deepcopy(attribute.default)}
    state = {
        "__dict__": _fitted(kind, fields, kind.__pydantic_fields__, PydanticUndefined) | others,
        "__pydantic_fields_set__": set(fields_set),
    }
    if not kind.__pydantic_root_model__:
        state["__pydantic_extra__"] = extra
    if private is not None or not kind.__pydantic_root_model__:
        state["__pydantic_private__"] = private
    return with_attributes(object.__new__(kind), state)


def _dataclass(kind: Any, fields: dict[str, Any], others: dict[str, Any]) -> Any:
    _require(_is_dataclass(kind), kind, "a dataclass")
    declared = {field.name: field for field in dataclasses.fields(kind)}
    return with_attributes(object.__new__(kind), _fitted(kind, fields, declared, dataclasses.MISSING) | others)


def _namedtuple(kind: Any, fields: dict[str, Any], others: dict[str, Any]) -> Any:
    _require(issubclass(kind, tuple) and hasattr(kind, "_fields"), kind, "a named tuple")
    if tuple(fields) != kind._fields:
        defaults, missing = kind._field_defaults, dataclasses.MISSING
        declared = {name: dataclasses.field(default=defaults.get(name, missing)) for name in kind._fields}
        fields = _fitted(kind, fields, declared, missing)
    return with_attributes(tuple.__new__(kind, fields.values()), others)


def _subclass(kind: Any, content: Any, others: dict[str, Any]) -> Any:
    base = built_in_base(kind)
    _require(base is not None and issubclass(base, type(content)), kind, f"a kind of {type(content).__name__}")
    made = base.__new__(kind, content)
    if isinstance(content, dict):
        for key, part in content.items():
            base.__setitem__(made, key, part)
    elif isinstance(content, list | set):
        base.__init__(made, content)
    return with_attributes(made, others)


def _enum(kind: Any, name: str) -> Any:
    _require(issubclass(kind, enum.Enum), kind, "an enum")
    if name not in kind.__members__:
        raise Unreadable(f"A stored value is {kind.__name__}.{name}, which that enum has lost.")
    return kind.__members__[name]


def _flag(kind: Any, bits: int) -> Any:
    _require(issubclass(kind, enum.Flag), kind, "a flag")
    return kind(bits)


def _parsed(kind: Any, dumped: Any) -> Any:
    _require(_parses_itself(kind), kind, "a pydantic type")
    return _adapter(kind).validate_json(json.dumps(dumped))


BUILDERS: dict[str, Callable[..., Any]] = {
    "model": _model,
    "dataclass": _dataclass,
    "namedtuple": _namedtuple,
    "subclass": _subclass,
    "enum": _enum,
    "flag": _flag,
    "parsed": _parsed,
}
