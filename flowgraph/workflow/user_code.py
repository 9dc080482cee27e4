"""`module:name`, found beside a workflow file, and what stands in for it where no code is imported."""

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from flowgraph.agents.tools import Tool, ToolError
from flowgraph.common.errors import describe
from flowgraph.compiler.lower import Unknown
from flowgraph.compiler.scope import Scope, ScopedStep
from flowgraph.durable.work import Work
from flowgraph.runtime.scheduler import Job
from flowgraph.syntax import did_you_mean, nearest
from flowgraph.workflow.inputs import InputError

_folders: list[str] = []  # those of the workflow files that have named code, the latest last


def is_reference(text: str) -> bool:
    module, _, name = text.partition(":")
    return all(part.isidentifier() for part in (*module.split("."), *name.split(".")))


def is_findable(reference: str, folder: Path) -> bool:
    """Whether the module's top package is there. Nothing is imported."""
    top = _top(reference)
    return top in sys.modules or bool(PathFinder.find_spec(top, [str(folder)]) or importlib.util.find_spec(top))


def load(reference: str, folder: Path) -> Any:
    module_name, _, name = reference.partition(":")
    _look_first_in(str(folder))
    top = _top(reference)
    if not is_findable(reference, folder):
        near = nearest(top, (path.stem for path in folder.glob("*.py")))
        raise InputError(f"There is no module '{top}' beside the file, or installed.{did_you_mean(near)}")
    if top in sys.modules and _is_shadowing(top, str(folder)):
        raise InputError(f"Python has already loaded another module called '{top}'. Rename yours.")
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(str(folder))]
        place = f" at {own[-1].filename}:{own[-1].lineno}" if own else ""
        raise InputError(f"Importing '{module_name}' failed{place}: {describe(error)}") from error
    try:
        return reduce(getattr, name.split("."), module)
    except AttributeError:
        raise InputError(f"'{module_name}' has no '{name}'.{did_you_mean(nearest(name, vars(module)))}") from None


@contextmanager
def keeping_own_imports() -> Iterator[None]:
    """After the block, every name that the program could import before means what it did.

    A workflow's folder stays at the end of `sys.path`, for functions that import when they are called, and for Ray.
    """
    path, modules = list(sys.path), dict(sys.modules)
    try:
        yield
    finally:
        sys.path[:] = [*path, *(entry for entry in sys.path if entry not in path)]
        displaced = {name for name, module in modules.items() if _is_displaced(name, module)}
        for name in [name for name in sys.modules if name.partition(".")[0] in displaced]:
            del sys.modules[name]
        sys.modules.update({name: module for name, module in modules.items() if name.partition(".")[0] in displaced})


def _is_displaced(name: str, module: Any) -> bool:
    return "." not in name and sys.modules.get(name) is not module and _home(module) in _folders


def _home(module: Any) -> str | None:
    """The folder in which a top-level module or package was found."""
    file = getattr(module, "__dict__", {}).get("__file__")
    return str(Path(file).parents[Path(file).stem == "__init__"]) if file else None


def _top(reference: str) -> str:
    return reference.partition(":")[0].partition(".")[0]


def _is_shadowing(name: str, folder: str) -> bool:
    """Whether the folder has a module of that name, and the one that is loaded is another."""
    spec = PathFinder.find_spec(name, [folder])
    return bool(spec and spec.origin and spec.origin != getattr(sys.modules[name], "__file__", None))


def _look_first_in(folder: str) -> None:
    """Nested workflow files may each have a `tools.py`, so one folder's modules make way for another's."""
    if sys.path[:1] == _folders[-1:] == [folder]:
        return
    sys.path[:] = [folder, *(entry for entry in sys.path if entry != folder)]
    others = [other for other in _folders if other != folder]
    _folders[:] = [*others, folder]
    for name, module in list(sys.modules.items()) if others else ():
        if "." not in name and _home(module) in others and _is_shadowing(name, folder):
            for loaded in [loaded for loaded in sys.modules if loaded.partition(".")[0] == name]:
                del sys.modules[loaded]


class UnreadStep(Unknown, ScopedStep):
    """It may read anything, give anything and have effects, so no check can go wrong on its account."""

    kind = "function"

    @property
    def barrier(self) -> bool:
        return True

    def bind(self, scope: Scope) -> None:
        scope.read_input()
        scope.read_all()


class UnreadTool(Tool):
    def __init__(self, name: str, *, pure: bool) -> None:
        self.name, self.description, self.parameters, self.pure = name, "", {"type": "object"}, pure

    async def call(self, job: Job, arguments: dict[str, Any], use: Work[Any]) -> Any:
        raise ToolError(f"The tool '{self.name}' was not loaded.")
