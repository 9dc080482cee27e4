"""A flow's text with no file: each name in it is taken for an agent that may give anything."""

import os
import re
from pathlib import Path
from typing import Any

from flowgraph.agents.agent import Agent
from flowgraph.flow import Flow
from flowgraph.syntax import ast, parse
from flowgraph.workflow.loader import FILE_ENDINGS, Loader, Workflow


def is_flow_text(argument: str) -> bool:
    if os.path.exists(argument) or argument.lower().endswith(FILE_ENDINGS):
        return False
    return not argument.strip() or bool(re.search(r"[>→,;({\n]", argument))


def inspected(file_or_text: str, imports: bool) -> Workflow[Flow]:
    """For the commands that run nothing."""
    if not is_flow_text(file_or_text):
        return Loader(Flow, imports=imports, runs=False).load(Path(file_or_text))
    flow = Flow(
        file_or_text, [Agent(name, output=Any) for name in set(ast.step_names(parse(file_or_text))) if name.strip()]
    )
    return Workflow(flow, warnings=flow.warnings)
