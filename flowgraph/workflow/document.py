"""YAML as dicts, lists and text, with the place of each part.

A scalar stays text until a setting asks for a number or a boolean, so an agent may be called `no` or `1`. The tree is
built from the parser's events, because the library's own loader recurses in C and expands aliases without a limit.
"""

import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from flowgraph import limits
from flowgraph.syntax import FlowError
from flowgraph.workflow.inputs import InputError, decode, using

Route = Sequence[str | int]  # the keys and indexes that lead to a part

_MOST_REPORTED = 50
_SAFE_TAGS = {None, "!", *(f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "map", "seq"))}
_SECRETS = re.compile(
    r"""(?i)((?:key|token|secret|password|authorization)["']?\s*[:=]\s*["']?|://(?=[^\s/@]{1,300}@)|\bsk-)([^"',}@]+)"""
)
# What stands for one character between quotes. An escape for white space matches outside a group, and is not counted.
_QUOTED_UNITS = {'"': r"\\[ntr\sLPN_vf]|(\\x..|\\u....|\\U........|\\.)|", "'": "('')|"}
_NEEDS_QUOTES = " Text that holds ': ', or starts with a bracket or a quote, goes in quotes or under '|'."


class Mistakes(InputError):
    """A file's mistakes, each with its place."""

    def __init__(self, errors: list[FlowError]) -> None:
        super().__init__("\n\n".join(map(str, errors)))
        self.errors = errors


class Bare(str):
    """A scalar without quotes, which may stand for a number or a boolean."""

    __slots__ = ()


@dataclass(slots=True)
class _Part:
    value: Any
    start: int
    end: int
    style: str = ""
    size: int = 1  # with aliases expanded
    depth: int = 0
    keys: dict[str, "_Part"] = field(default_factory=dict)
    children: dict[str | int, "_Part"] = field(default_factory=dict)


class Document:
    """One file, and the mistakes found in it so far."""

    def __init__(self, text: str, name: str) -> None:
        self.text = text
        self.name = name
        self._mistakes: dict[str, tuple[int, FlowError]] = {}  # by their text, each with its offset
        self._complaints = 0  # an alias repeats a mistake, which is listed once
        self._characters: dict[int, Sequence[int]] = {}
        self._anchors: dict[str, _Part] = {}
        self._root = self._parse()
        self.value = self._root.value

    @classmethod
    def read(cls, path: Path) -> "Document":
        with using(path, "read"), path.open("rb") as file:
            data = file.read(limits.text_bytes + 1)
        if len(data) > limits.text_bytes:
            raise InputError(limits.past("text_bytes", f"{path} has too many bytes"))
        return cls(decode(data, path), str(path))

    def complain(self, message: str, offset: int, suggestion: str | None = None, upto: int | None = None) -> None:
        error = self.locate(message, offset, suggestion, upto)
        self._mistakes.setdefault(str(error), (offset, error))
        self._complaints += 1
        if self._complaints >= _MOST_REPORTED:
            self.check()

    def include(self, error: InputError, offset: int) -> None:
        """Report the mistakes of another file along with this one's."""
        if isinstance(error, Mistakes):
            self._mistakes |= {str(mistake): (offset, mistake) for mistake in error.errors}
        else:  # it has no place in its own file, so it goes where that file is first named
            self._mistakes.setdefault(str(error), (offset, self.locate(str(error), offset)))

    def check(self) -> None:
        if self._mistakes:
            raise self._refusal()

    def locate(self, message: str, offset: int, suggestion: str | None = None, upto: int | None = None) -> FlowError:
        """The message with its place and its line, as far as `upto`. Keys in the line are blanked out."""
        start = self.text.rfind("\n", 0, offset) + 1
        line = self.text[start : upto or offset + 200].partition("\n")[0]
        line = _SECRETS.sub(lambda found: found[1] + "*" * len(found[2]), line)
        error = FlowError(message, self.text.count("\n", 0, start) + 1, offset - start + 1, line, suggestion)
        error.file = self.name
        return error

    def offset(self, *route: str | int) -> int:
        """Where a value starts, or else the nearest one around it."""
        return self._find(route).start

    def key_span(self, *route: str | int) -> tuple[int, int]:
        holder = self._find(route[:-1])
        key = holder.keys.get(str(route[-1]), holder)
        return key.start, key.end

    def offset_within(self, route: Route, index: int) -> int:
        """Where a text's character at `index` stands in the file.

        Folding and indenting change only white space, so the other characters can be counted off. Counting from the
        end leaves out an anchor and a block's header.
        """
        part = self._find(route)
        if part.start not in self._characters:  # kept, since a long flow may have many mistakes
            pattern = re.compile(rf"{_QUOTED_UNITS.get(part.style, '')}(\S)", re.DOTALL)
            units = pattern.finditer(self.text, part.start, part.end - (part.style in _QUOTED_UNITS))
            self._characters[part.start] = array("q", (unit.start() for unit in units if unit.lastindex))
        starts = self._characters[part.start]
        remaining = max(len("".join(str(part.value)[index:].split())), 1)
        return starts[-remaining] if remaining <= len(starts) else part.start

    def is_folded(self, *route: str | int) -> bool:
        """Whether YAML made one line of a text that the file has on several."""
        part = self._find(route)
        return part.style != "|" and self.text[part.start : part.end].strip().count("\n") > (part.style == ">")

    def cut_by_hash(self, *route: str | int) -> int | None:
        """Where a text without quotes ends at what looks like a part of it, as in `Fix issue #3`."""
        part = self._find(route)
        found = re.compile(r" #[^\s#]").match(self.text, part.end) if isinstance(part.value, Bare) else None
        return found.start() + 1 if found else None

    def _find(self, route: Route) -> _Part:
        part = self._root
        for key in route:
            if key not in part.children:
                break
            part = part.children[key]
        return part

    def _refusal(self) -> InputError:
        return Mistakes([error for _, error in sorted(self._mistakes.values(), key=lambda found: found[0])])

    def _fatal(self, message: str, offset: int) -> InputError:
        self.complain(message, offset)
        return self._refusal()

    def _parse(self) -> _Part:
        if strange := yaml.reader.Reader.NON_PRINTABLE.search(self.text):
            raise self._fatal(f"YAML does not allow the character U+{ord(strange[0]):04X}.", strange.start())
        events = yaml.parse(self.text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        try:
            documents = (self._part(next(events), events, 0) for e in events if isinstance(e, yaml.DocumentStartEvent))
            filled = list(islice((part for part in documents if part.value is not None), 2))
        except yaml.MarkedYAMLError as error:
            raise self._not_yaml(error) from None
        if len(filled) > 1:
            raise self._fatal("A workflow file holds one YAML document, and a second starts here.", filled[1].start)
        return filled[0] if filled else _Part(None, 0, 0)

    def _not_yaml(self, error: yaml.MarkedYAMLError) -> InputError:
        mark, problem = error.problem_mark, error.problem or ""
        if "nesting depth" in problem:  # the parser reads ahead, so it may meet its own limit first
            return self._fatal(limits.past("nesting", "The file is nested too deeply"), mark.index if mark else 0)
        if error.context_mark and ("end of" in problem or "expected ':'" in problem):
            mark = error.context_mark
        offset = min(mark.index if mark else 0, len(self.text))
        line = self.text[self.text.rfind("\n", 0, offset) + 1 :].partition("\n")[0]
        if line[: len(line) - len(line.lstrip())].strip(" "):
            advice = " Indent with plain spaces, not with tabs or no-break spaces."
        elif (pasted := self.text.rfind(":\xa0", 0, offset + 2)) >= 0:
            offset, advice = pasted + 1, " A no-break space follows this colon. Use a plain space."
        else:
            advice = f"{_NEEDS_QUOTES} Check the indentation too."
        return self._fatal(f"This is not valid YAML: {problem}.{advice}", offset)

    def _part(self, event: Any, events: Iterator[Any], depth: int) -> _Part:
        start, end = event.start_mark.index, event.end_mark.index
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._fatal(f"No finished value has the anchor '&{event.anchor}'.", start)
            part = self._anchors[event.anchor]
        elif event.tag not in _SAFE_TAGS:
            raise self._fatal("A workflow file takes no YAML tags. Text that starts with '!' goes in quotes.", start)
        elif isinstance(event, yaml.ScalarEvent):
            part = _Part(_scalar(event), start, end, event.style or "", len(event.value) + 1)
        else:
            part = _Part({} if isinstance(event, yaml.MappingStartEvent) else [], start, end, depth=1)
            if depth < limits.nesting:
                self._fill(part, events, depth + 1)
        if depth + part.depth > limits.nesting:
            raise self._fatal(limits.past("nesting", "The file is nested too deeply"), start)
        if event.anchor:
            self._anchors[event.anchor] = part
        return part

    def _fill(self, part: _Part, events: Iterator[Any], depth: int) -> None:
        merged: list[_Part] = []
        while not isinstance(event := next(events), yaml.CollectionEndEvent):
            child = self._part(event, events, depth)
            if isinstance(part.value, list):
                part.children[len(part.value)] = child
                part.value.append(child.value)
            else:
                key, child = child, self._part(next(events), events, depth)
                part.size += key.size
                if isinstance(key.value, Bare) and key.value == "<<":
                    merged += child.children.values() if isinstance(child.value, list) else [child]
                else:
                    self._put(part, key, child)
            part.size += child.size
            part.depth = max(part.depth, child.depth + 1)
            if part.size > limits.text_bytes:
                message = limits.past("text_bytes", "With its aliases written out, the file has too many bytes")
                raise self._fatal(message, event.start_mark.index)
        for source in merged:
            if not isinstance(source.value, dict):
                raise self._fatal("'<<' merges settings, and this is no mapping.", source.start)
            for name in (name for name in source.keys if name not in part.keys):
                part.keys[name], part.children[name] = source.keys[name], source.children[name]
                part.value[name] = source.value[name]

    def _put(self, part: _Part, key: _Part, child: _Part) -> None:
        if isinstance(key.value, dict | list):
            raise self._fatal(f"A key is text.{_NEEDS_QUOTES}", key.start)
        name = self.text[key.start : key.end] if key.value is None else str(key.value)
        if name in part.keys:
            first = self.text.count("\n", 0, part.keys[name].start) + 1
            self.complain(f"'{name}' is given twice. The first is on line {first}.", key.start, upto=key.end)
        else:
            part.keys[name], part.children[name], part.value[name] = key, child, child.value


def _scalar(event: yaml.ScalarEvent) -> str | None:
    text: str = event.value
    if event.tag.endswith((":str", "!")) if event.tag else event.style:
        return text
    return None if text in ("", "~", "null", "Null", "NULL") else Bare(text)


def as_json(value: Any) -> Any:
    """A part with its scalars typed as in YAML 1.2, where `yes`, `no` and dates are text."""
    match value:
        case dict():
            return {key: as_json(child) for key, child in value.items()}
        case list():
            return [as_json(child) for child in value]
        case Bare() if value.lower() in ("true", "false"):
            return value.lower() == "true"
        case Bare() if number := re.fullmatch(
            r"[-+]?(?=\.?\d)(?:0|[1-9]\d{0,99})?(\.\d*)?([eE][-+]?\d\d?)?", value, re.A
        ):
            return float(value) if any(number.groups()) else int(value)
    return str(value) if isinstance(value, Bare) else value
