"""Optional dependencies."""

from importlib.util import find_spec


def require_extra(extra: str, package: str, wanted_for: str) -> None:
    """Raise `ImportError` if `package` is missing, without paying for its import."""
    if find_spec(package) is None:
        raise ImportError(f'{wanted_for} needs the extra `{extra}`; run: pip install "flowgraph-agents[{extra}]"')
