"""What a run was asked to do. It is stored as the run's origin, from which `resume` builds the flow again."""

import math
import os
import shlex
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from flowgraph.cli.tasks import TaskFile
from flowgraph.cli.terminal import warn
from flowgraph.flow import Flow
from flowgraph.models import resolve_model
from flowgraph.runtime.usage import Usage
from flowgraph.workflow.inputs import InputError
from flowgraph.workflow.loader import Loader, secret_in


@dataclass(frozen=True)
class Batch:
    tasks: TaskFile
    output: str | None = None
    key: str | None = None  # the column that identifies a task


@dataclass(frozen=True)
class Invocation:
    file: str
    run_id: str
    store: str | None = None
    options: dict[str, Any] = field(default_factory=dict)  # those of the command line, less the model
    model: str | None = field(default=None, repr=False)
    key_variable: str | None = None
    batch: Batch | None = None

    @classmethod
    def from_origin(
        cls, origin: dict[str, Any], run_id: str, store: str | None, model: str | None, options: dict[str, Any]
    ) -> Self:
        """`model` and `options` take the place of the stored ones."""
        for flag in origin["withheld"]:
            if not (model if flag == "--model" else options.get("images")):
                raise InputError(
                    f"This run's {flag} has credentials in its address, so it was not stored. Give it again."
                )
        options = origin["options"] | options
        batch = (batch := origin["batch"]) and Batch(TaskFile(**batch["tasks"]), batch["output"], batch.get("key"))
        # The key was given for the stored model, and goes to no other.
        key_variable = origin["key_variable"] if model in (None, origin["model"]) else None
        return cls(origin["file"], run_id, store, options, model or origin["model"], key_variable, batch)

    @property
    def origin(self) -> dict[str, Any]:
        batch = self.batch and replace(
            self.batch,
            tasks=replace(self.batch.tasks, path=os.path.abspath(self.batch.tasks.path)),
            output=self.batch.output and os.path.abspath(self.batch.output),
        )
        return {
            "file": os.path.abspath(self.file),
            "folder": os.getcwd(),
            "options": self.options | ({"images": None} if "--image" in self._withheld else {}),
            "model": None if "--model" in self._withheld else self.model,
            "withheld": self._withheld,
            "key_variable": self.key_variable,
            "batch": batch and asdict(batch),
        }

    @property
    def _withheld(self) -> list[str]:
        """The options with a password or a query in an address."""
        given = {"--model": [self.model or ""], "--image": self.options.get("images") or []}
        return [flag for flag, texts in given.items() if any({"@", "?"} & set(t.partition("://")[2]) for t in texts)]

    def load(self, *, dry: bool = False) -> tuple[Flow, dict[str, Any]]:
        """The flow, and the options to run it with."""
        with redirect_stdout(sys.stderr):
            workflow = Loader(Flow, runs=not dry, needs_model_keys=not self.model).load(Path(self.file))
        for warning in workflow.warnings:
            warn(warning)
        options = workflow.run_options | self.options
        if self.key_variable and not self.model:
            raise InputError("--api-key-env goes with --model. For the file's own models, write api_key_env in it.")
        if self.model and not dry:
            key = self.key_variable and secret_in(self.key_variable)
            options["model"] = resolve_model(self.model, api_key=key) if key else self.model
        return workflow.flow, options

    @property
    def storing(self) -> dict[str, Any]:
        return {"store": self.store or True, "run_id": self.run_id, "origin": self.origin}

    def resume_command(self, *more: str) -> str:
        again = (word for flag in self._withheld for word in (flag, flag.lstrip("-").upper()))
        return command("resume", self.run_id, self.store, *again, *more)


def command(verb: str, run_id: str, store: str | None, *more: str) -> str:
    return shlex.join(["flowgraph", verb, run_id, *(["--store", store] if store else []), *more])


def less_spent(options: dict[str, Any], usages: Sequence[Usage]) -> dict[str, Any]:
    """One command has one budget, however often it carries a run on after an approval."""
    spent = sum(usages, Usage())
    used = {"max_calls": spent.calls, "max_cost": math.inf if spent.cost is None else spent.cost}
    return options | {name: max(options[name] - amount, 0) for name, amount in used.items() if options.get(name)}
