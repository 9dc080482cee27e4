"""A flow's text with no file: each name in it is taken for an agent that may give anything."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from flowgraph.agents.agent import Agent
from flowgraph.cli.workflow import FILE_ENDINGS, Loader, Workflow
from flowgraph.flow import Flow
from flowgraph.syntax import ast, parse


def is_flow_text(argument: str) -> bool:
    if os.path.exists(argument) or argument.lower().endswith(FILE_ENDINGS):
        return False
    return not argument.strip() or bool(re.search(r"[>→,;({\n]", argument))


def inspected(file_or_text: str, imports: bool) -> Workflow:
    """For the commands that run nothing."""
    if not is_flow_text(file_or_text):
        return Loader(imports=imports, runs=False).load(Path(file_or_text))
    flow = Flow(file_or_text, [Agent(name, output=Any) for name in set(_names(parse(file_or_text))) if name.strip()])
    return Workflow(flow, warnings=[f"warning: {warning}" for warning in flow.warnings])


def _names(written: ast.Body | ast.Expression) -> Iterator[str]:
    match written:
        case ast.Name(name):
            yield name
        case ast.Body(parts) | ast.Chain(parts) | ast.Group(parts):
            for part in parts:
                yield from _names(part)
        case ast.Block():
            bodies = [*filter(None, (written.body, written.fallback)), *(arm.body for arm in written.arms)]
            if not bodies:  # a swarm or a plan, whose arguments are its members
                yield from (word.text for word in written.arguments)
            for body in bodies:
                yield from _names(body)
