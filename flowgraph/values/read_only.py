"""Read-only twins of large values, which the items of a fan-out share in place of a copy each.

A twin is an instance of its original's class, so it reads, compares and serializes as the original does. Whatever is
made from one, by `copy`, `pickle` or its own methods, is of the ordinary class.
"""

import copy
import functools
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any, NoReturn

from flowgraph.common.errors import StepError

ADVICE = (
    "This value is large and several items are given it, so it is read-only. Change a copy: "
    "value = copy.deepcopy(value), or value.copy() for an array or for the top level alone."
)
_CHANGING = (
    *("__setitem__", "__delitem__", "__iadd__", "__imul__", "__ior__", "__iand__", "__isub__", "__ixor__"),
    *("append", "appendleft", "extend", "extendleft", "insert", "remove", "reverse", "rotate", "sort", "clear"),
    *("pop", "popleft", "popitem", "setdefault", "update", "subtract", "move_to_end", "add", "discard"),
    *("difference_update", "intersection_update", "symmetric_difference_update"),
)
CONTAINERS = frozenset({list, dict, set, deque, OrderedDict, Counter, defaultdict})


class ReadOnlyError(StepError, TypeError):
    """A function tried to change a value that it shares with other items."""


class ReadOnly:
    """The first base of every twin's class. The second is the ordinary class."""

    __slots__ = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls.__bases__[1](*args, **kwargs)  # for code that makes another of a kind with `type(value)(...)`

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self).__bases__[1]  # a dataclass is equal only to what has the same `__class__`

    def __copy__(self) -> Any:
        return ordinary(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.copy, (ordinary(self),)

    def __repr__(self) -> str:
        return repr(ordinary(self))

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ReadOnlyError(ADVICE)

    __setattr__ = __delattr__ = _refuse


def _default(self: Any, key: Any) -> Any:
    """A defaultdict's missing key can be read, though it is not added."""
    if self.default_factory is None:
        raise KeyError(key)
    made = self.default_factory()
    return container_twin(made) if type(made) in CONTAINERS else made


@functools.lru_cache(maxsize=256)
def _twin_class(kind: type) -> Any:
    members: dict[str, Any] = {"__slots__": ()}
    if kind in CONTAINERS:
        members |= {name: ReadOnly._refuse for name in _CHANGING if hasattr(kind, name)} | {"copy": ordinary}
    if kind is defaultdict:
        members["__missing__"] = _default
    return type(f"ReadOnly[{kind.__name__}]", (ReadOnly, kind), members)


def container_twin(value: Any) -> Any:
    """A twin of one of `CONTAINERS`, with the same parts."""
    kind: Any = type(value)
    twin = kind.__new__(_twin_class(kind))
    if kind is OrderedDict:
        for key, part in value.items():
            OrderedDict.__setitem__(twin, key, part)
    elif kind is defaultdict:
        kind.__init__(twin, value.default_factory, value)
    elif kind is deque:
        kind.__init__(twin, value, value.maxlen)
    else:
        (dict if kind is Counter else kind).__init__(twin, value)
    return twin


def has_twin(kind: type) -> bool:
    """Whether a dataclass can be subclassed without its noticing, as one that registers its subclasses would."""
    return type(kind) is type and not any(
        "__init_subclass__" in vars(base) for base in kind.__mro__ if base.__module__ not in ("builtins", "typing")
    )


def dataclass_twin(kind: Any, attributes: dict[str, Any]) -> Any:
    return with_attributes(object.__new__(_twin_class(kind)), attributes)


def ordinary(twin: Any) -> Any:
    """A shallow copy of a twin, of the ordinary class."""
    kind = twin.__class__
    if kind is defaultdict:
        return defaultdict(twin.default_factory, twin)
    if kind is deque:
        return deque(twin, twin.maxlen)
    return kind(twin) if kind in CONTAINERS else with_attributes(object.__new__(kind), attributes_of(twin))


def attributes_of(value: Any) -> dict[str, Any]:
    """What an object holds in its `__dict__` and its slots."""
    state: Any = object.__getstate__(value)
    return (state[0] or {}) | state[1] if isinstance(state, tuple) else dict(state or ())


def with_attributes(made: Any, attributes: dict[str, Any]) -> Any:
    for name, attribute in attributes.items():
        object.__setattr__(made, name, attribute)
    return made
