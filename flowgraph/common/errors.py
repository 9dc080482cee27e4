"""The errors that any package may raise."""


class StepError(Exception):
    """A failure whose text says it all, so that its type is left out of messages."""


class LimitError(StepError):
    """`max_calls`, `max_cost` or a limit on input was reached. No `skip` or `try` catches it."""

    def __init__(self, message: str, limit: str = "limit") -> None:
        super().__init__(message)
        self.limit = limit


class StoreError(StepError):
    """The store cannot be opened, read or written."""


def describe(error: BaseException) -> str:
    if isinstance(error, StepError):
        return str(error)
    return f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
