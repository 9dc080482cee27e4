"""The command line, workflow files and task files."""

from flowgraph.cli.commands import main

__all__ = ["main"]
