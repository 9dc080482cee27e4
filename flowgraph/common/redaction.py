"""What a run may say of its errors and its settings: no key, and in the store nothing of `deps`."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cached_property
from typing import Any

from flowgraph.common.errors import LimitError, StoreError, describe
from flowgraph.common.secrets import SHORTEST_KEY, without_secrets


class Redaction:
    def __init__(self, read_environment: Callable[[], list[str]]) -> None:
        self._read_environment = read_environment
        self.keys: set[str] = set()  # grows as the run meets more agents
        self._withheld: dict[str, str] = {}
        self._keys_met = 0

    @cached_property
    def _ambient(self) -> list[str]:
        return self._read_environment()

    def withhold(self, error: BaseException) -> None:
        """For what a user's code raised in a run with `deps`. Its text may hold those, so only its type is stored."""
        if str(error) and not isinstance(error, StoreError | LimitError):
            self._withheld[self.describe(error)] = f"{type(error).__name__} (its text is not stored: the run has deps)"

    def describe(self, error: BaseException) -> str:
        return self.message(describe(error))

    def message(self, text: str) -> str:
        """For people and models to read, so a stand-in for a key, such as "none", is left alone."""
        return without_secrets(text, [*(key for key in self.keys if len(key) >= SHORTEST_KEY), *self._ambient])

    def text(self, text: str) -> str:
        return without_secrets(text, [*self.keys, *self._ambient])

    def error(self, text: str) -> str:
        if self._withheld:  # a key that was met since would be starred in one text and not in the other
            if self._keys_met != len(self.keys):
                self._keys_met = len(self.keys)
                self._withheld = {self.message(raised): stored for raised, stored in list(self._withheld.items())}
            text = self.message(text)
        if text in self._withheld:
            return self._withheld[text]
        for withheld in sorted(filter(text.__contains__, [*self._withheld]), key=len, reverse=True):
            text = text.replace(withheld, self._withheld[withheld])
        return self.text(text)

    def settings(self, value: Any) -> Any:
        """JSON with every text in it cleaned."""
        if isinstance(value, dict):
            return {name: self.settings(field) for name, field in value.items()}
        if isinstance(value, list):
            return list(map(self.settings, value))
        # A path has to be found again, even if a folder in it is named like a key.
        return self.text(value) if isinstance(value, str) and not os.path.exists(value) else value

    def report(self, report: dict[str, Any]) -> dict[str, Any]:
        """A copy of a result's summary or trace. Outputs, prompts and replies are the run's data, and stay whole."""
        cleaned = dict(report)
        for name in ("error", "flow", "head"):
            if isinstance(report.get(name), str):
                cleaned[name] = self.error(report[name])
        if "heading" in report:
            cleaned["heading"] = self.settings(report["heading"])
        for name in ("failures", "steps", "log"):
            if name in report:
                cleaned[name] = list(map(self.report, report[name]))
        return cleaned
