"""A digest of what a function does, whatever its comments, layout, docstring and name.

It is taken from the syntax tree, which is the same in each version of Python. But a file may have been saved since it
was imported, so its text is believed only if it compiles to the code that really runs. Otherwise, and where there is no
text, the digest is taken from the bytecode.
"""

import __future__

import ast
import dis
import functools
import linecache
import warnings
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType
from typing import Any

from flowgraph.steps import marks
from flowgraph.values.classes import codes_in
from flowgraph.values.digests import digest

_Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_NO_MEANING = ("ctx", "kind", "type_comment")
_KIND_FLAGS = sum(flag for flag, name in dis.COMPILER_FLAG_NAMES.items() if "VAR" in name or "COROUTINE" in name)


def source_of(function: FunctionType) -> "Source":
    # Equal code objects may come from different files, so the identity is part of the key.
    return _source(function.__code__, id(function.__code__))


@functools.lru_cache(maxsize=4096)
def _source(code: CodeType, identity: int) -> "Source":
    return Source(code)


class Source:
    """The text of a function's file, as it was when the function was first made a step."""

    def __init__(self, code: CodeType) -> None:
        self._code = code
        remembered = linecache.getlines(code.co_filename)
        linecache.checkcache(code.co_filename)
        current = linecache.getlines(code.co_filename)
        self._versions = [current] if current is remembered else [remembered, current]
        self._digests: dict[tuple[bool, ...], str] = {}

    def digest_for(self, function: FunctionType) -> str:
        node = self._node
        if node is None or not _has_defaults_of(node, function):
            return self._bytecode_digest
        decorators = getattr(node, "decorator_list", [])
        counted = tuple(not _is_mark(decorator, function.__globals__) for decorator in decorators)
        if counted not in self._digests:
            kept = [decorator for decorator, counts in zip(decorators, counted, strict=True) if counts]
            parts = [type(node).__name__, kept, node.args, getattr(node, "returns", None), node.body]
            self._digests[counted] = digest(_tree(parts, _own_name(self._code))).hex()
        return self._digests[counted]

    @functools.cached_property
    def _bytecode_digest(self) -> str:
        return digest(_bytecode(self._code)).hex()

    @functools.cached_property
    def _node(self) -> _Function | None:
        flags = self._code.co_flags & __future__.annotations.compiler_flag
        for lines in self._versions:
            # A notebook compiles each statement of a cell by itself, which can give other bytecode.
            for by_statement in (False, True):
                file = _compiled("".join(lines), flags, by_statement)
                if node := file.node_of(self._code):
                    return node
        return None


class _File:
    def __init__(self, tree: ast.Module, modules: list[CodeType]) -> None:
        self._codes: dict[str, list[CodeType]] = {}
        for module in modules:
            for code in codes_in(module):
                self._codes.setdefault(code.co_qualname, []).append(code)
        self._nodes: dict[tuple[str, int], list[_Function]] = {}
        for node in ast.walk(tree):
            if isinstance(node, _Function):
                first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
                self._nodes.setdefault((getattr(node, "name", "<lambda>"), first), []).append(node)

    def node_of(self, running: CodeType) -> _Function | None:
        namesakes = self._codes.get(running.co_qualname, [])
        same = [code for code in namesakes if code == running and code.co_linetable == running.co_linetable]
        if namesakes and not same:  # it may only have moved, as when a comment was added above it
            wanted = _bytecode(running)
            same = [code for code in namesakes if code.co_names == running.co_names and _bytecode(code) == wanted]
        nodes = [self._written_as(code) for code in same]
        return nodes[0] if len({node and ast.dump(node) for node in nodes}) == 1 else None

    def _written_as(self, code: CodeType) -> _Function | None:
        nodes = self._nodes.get((code.co_name, code.co_firstlineno), [])
        if len(nodes) > 1:  # of several lambdas on a line, it is the innermost whose body holds all its instructions
            spans = list(_spans(code))
            around = [node for node in nodes if isinstance(node, ast.Lambda) and spans and _holds(node.body, spans)]
            nodes = sorted(around, key=lambda node: node.col_offset)
        return nodes[-1] if nodes else None


@functools.lru_cache(maxsize=16)
def _compiled(text: str, flags: int, by_statement: bool) -> _File:
    flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
    with suppress(SyntaxError, ValueError), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="<definition>")  # they were shown when the file was imported
        tree = ast.parse(text, "<definition>")
        units = [ast.Module([statement], []) for statement in tree.body] if by_statement else [tree]
        return _File(tree, [compile(unit, "<definition>", "exec", flags, dont_inherit=True) for unit in units])
    return _File(ast.Module([], []), [])


def _spans(code: CodeType) -> Iterator[tuple[Any, Any]]:
    for step in dis.get_instructions(code):
        at = step.positions
        if at and at.end_col_offset and step.opname != "RETURN_VALUE":
            yield (at.lineno, at.col_offset), (at.end_lineno, at.end_col_offset)


def _holds(node: ast.expr, spans: list[tuple[Any, Any]]) -> bool:
    first, last = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    return all(first <= start and end <= last for start, end in spans)


def _has_defaults_of(node: _Function, function: FunctionType) -> bool:
    """Defaults are no part of a code object, so those that are written out are compared with the function's own."""
    values, by_name = function.__defaults__ or (), function.__kwdefaults__ or {}
    keywords = zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
    written = {argument.arg: default for argument, default in keywords if default}
    if len(node.args.defaults) != len(values) or written.keys() != by_name.keys():
        return False
    for default, value in (*zip(node.args.defaults, values, strict=True), *((written[n], by_name[n]) for n in written)):
        with suppress(ValueError, TypeError):  # it is no literal, or it is a list or a dict, which calls may change
            hash(literal := ast.literal_eval(default))
            if type(literal) is not type(value) or literal != value:
                return False
    return True


def _is_mark(decorator: ast.expr, scope: dict[str, Any]) -> bool:
    """Whether it is `step` or `tool`. A name that the module does not know was imported inside a function."""
    first, *rest = ast.unparse(decorator.func if isinstance(decorator, ast.Call) else decorator).split(".")
    if first not in scope:
        return [first, *rest][-1] in ("step", "tool")
    found = functools.reduce(lambda owner, name: getattr(owner, name, None), rest, scope[first])
    return getattr(found, "__module__", None) == marks.__name__


def _own_name(code: CodeType) -> str | None:
    """The name by which a function calls itself. In a method, its name means something else."""
    return code.co_name if code.co_qualname.rpartition("<locals>.")[2] == code.co_name else None


def _tree(node: Any, own_name: str | None) -> Any:
    """A syntax tree as lists and dicts. Empty fields are left out, since each version of Python adds some."""
    match node:
        case list():
            return [_tree(part, own_name) for part in node if not _does_nothing(part)]
        case ast.Constant(value):
            return ["Constant", value]
        case ast.Name(name) if name == own_name:
            return ["itself"]
        case ast.JoinedStr(parts):  # Python 3.12 leaves empty texts among them
            return ["JoinedStr", [_tree(part, own_name) for part in parts if getattr(part, "value", None) != ""]]
        case ast.AST():
            fields = {name: _tree(field, own_name) for name, field in ast.iter_fields(node) if name not in _NO_MEANING}
            return [type(node).__name__, {name: field for name, field in fields.items() if field not in (None, [])}]
    return node


def _does_nothing(node: Any) -> bool:
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _bytecode(code: CodeType) -> list[Any]:
    """Its instructions, without the line numbers and the padding that come from the layout."""
    listing: Any = dis.Bytecode(code)
    steps = [step for step in listing if step.opname not in ("NOP", "EXTENDED_ARG")]
    position = functools.partial(bisect_left, [step.offset for step in steps])

    def argument(step: dis.Instruction) -> Any:
        if step.opcode in dis.hasjrel:
            return position(step.argval)
        if step.opcode in dis.hasconst:
            constant = code.co_consts[step.arg or 0]
            return _bytecode(constant) if isinstance(constant, CodeType) else digest(constant).hex()
        return step.argrepr or step.arg

    handlers = [
        (position(entry.start), position(entry.end), position(entry.target)) for entry in listing.exception_entries
    ]
    counts = code.co_posonlyargcount, code.co_argcount, code.co_kwonlyargcount, code.co_flags & _KIND_FLAGS
    return [counts, code.co_varnames, [(step.opname, argument(step)) for step in steps], handlers]
