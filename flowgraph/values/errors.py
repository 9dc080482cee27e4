"""The two ways in which a value and a store can fail each other."""

from flowgraph.common.errors import StoreError


class Unstorable(StoreError):
    """A value would not come back from a store as it is. The text never holds the value, since errors are stored."""

    def __init__(self, what: str, advice: str) -> None:
        super().__init__(what, advice)
        self.what = what
        self.advice = advice
        self.where = ""

    def __str__(self) -> str:
        where = f" (at {self.where.removeprefix('.')})" if self.where else ""
        return f"{self.what[0].upper()}{self.what[1:]}{where} cannot be stored. {self.advice}"


class Unreadable(StoreError):
    """A stored value cannot be rebuilt, because its class is gone or has other fields now."""
