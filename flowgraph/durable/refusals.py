"""The ways in which a call can be stopped because it would repeat an effect, and what each tells the user to write."""

import shlex
from collections.abc import Iterable
from typing import Literal

from flowgraph.common.errors import StoreError

Trouble = Literal["reached", "moved", "unmatched", "replaced", "unstorable", "unreadable", "format 1"]

_MOST_NAMES = 8


class EditError(StoreError):
    """An edit, or `retry_failed`, meets a finished effect in a way that only the user can settle."""

    def __init__(self, trouble: Trouble, effects: Iterable[str], edited: Iterable[str] = (), cause: str = "") -> None:
        self.trouble = trouble
        self.effects = sorted(set(effects))
        self.edited = sorted(set(edited))
        self._cause = cause
        super().__init__(self.worded(command_line=False))

    def worded(self, *, command_line: bool) -> str:
        effects = _listed(self.effects)
        redo = (
            " ".join(f"--redo {shlex.quote(name)}" for name in self.effects)
            if command_line
            else f"redo={self.effects!r}"
        )
        keep, pure = ("--keep", "pure: true") if command_line else ("keep=True", "pure=True")
        ways = {redo: "does it again where the edit changes it", keep: "keeps it, and all that it was built on"}
        match self.trouble:
            case "reached":
                through = "" if self.edited == self.effects else f" The change is in {_listed(self.edited)}."
                what = f"An edit or a retry reaches {effects}, which has already had its effect in this run.{through}"
                ways[pure] = "marks a step or tool that changes nothing outside itself, so that it may run again"
            case "moved":
                what = (
                    f"{effects} has already had its effect in this run, and an edit has moved, renamed or removed it."
                )
                ways[redo] = "lets it run in its new place"
                ways[keep] = "keeps it, where its name or code and its input are still the same"
                ways[pure] = "marks a step or tool that changes nothing outside itself, so that it may run again"
            case "unmatched":
                what = (
                    f"{effects} has already had its effect in this run, and after an edit or a redo it is about to run "
                    "with another input. That may be the same effect again."
                )
                ways = {redo: "lets it run, unless you would rather take the edit back"}
            case "replaced":
                what = (
                    f"{effects} has already had its effect in this run, and an edit has removed it. Now "
                    f"{_listed(self.edited)} is about to run with the same input. That may be the same effect again."
                )
                ways = {redo: "lets it run, unless you would rather give the step its old name back"}
            case "unstorable":
                what = f"{effects} has already had its effect in this run, but its output could not be stored."
                ways = {redo: "does it again", keep: "goes on with None as its output"}
            case "unreadable":
                what = f"{effects} has already had its effect in this run, but its output cannot be read. {self._cause}"
                ways = {redo: "does it again, unless you would rather put the type back as it was"}
            case "format 1":
                what = (
                    f"{effects} has already had its effect under flowgraph 0.1, whose records cannot be matched after "
                    "an edit. Take the edit back and resume once; after that, edits are safe."
                )
                ways = {redo: "lets it run wherever no record matches"}
        return "\n".join([what, *(f"  {option} {meaning}" for option, meaning in ways.items())])


def _listed(names: list[str]) -> str:
    return ", ".join(f"'{name}'" for name in names[:_MOST_NAMES]) + ", …" * (len(names) > _MOST_NAMES)
