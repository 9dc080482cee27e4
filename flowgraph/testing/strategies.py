"""Hypothesis strategies: whole flows, values that fit a schema, and runs of a user's own flow."""

import math
import random
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial
from typing import Any

from hypothesis import currently_in_test_context, event
from hypothesis import strategies as st

from flowgraph.agents.output import Output
from flowgraph.compiler.examples import example_of
from flowgraph.compiler.graph import Schema
from flowgraph.flow import Flow
from flowgraph.syntax import nearest
from flowgraph.testing.cases import FlowCase
from flowgraph.testing.clock import run_in_virtual_time
from flowgraph.testing.faults import Fault
from flowgraph.testing.names import check_name, names_in
from flowgraph.testing.random_flows import BLOCKS, write_flow
from flowgraph.testing.scenario import FAULTS, Player, Scenario


@cache
def _below(limit: int) -> st.SearchStrategy[int]:
    return st.integers(0, limit - 1)


def _matching(schema: Schema) -> st.SearchStrategy[str]:
    shortest, longest = schema.get("minLength", 0), schema.get("maxLength", math.inf)
    printable = st.characters(codec="utf-8", exclude_categories=["C"])
    texts = st.from_regex(schema["pattern"], fullmatch=True, alphabet=printable)
    padded = texts.map(lambda text: text.ljust(shortest, "x"))
    return padded.filter(lambda text: len(text) <= longest and re.search(schema["pattern"], text))


@st.composite
def _part(draw: st.DrawFn, write: Callable[[], Any]) -> Any:
    """Hypothesis shrinks by deleting and moving the draws that one strategy made."""
    draw(st.none())  # it warns of a composite that does not draw, and `write` uses the outer `draw`
    return write()


@st.composite
def flows(
    draw: st.DrawFn,
    *,
    max_steps: int = 10,
    blocks: Collection[str] = BLOCKS,
    failures: bool = True,
    approvals: bool = False,
) -> FlowCase:
    """Flows of up to about `max_steps` steps, which shrink to a short text."""
    return write_flow(
        lambda limit: draw(_below(limit)),
        lambda write: draw(_part(write)),
        max_steps=max_steps,
        blocks=blocks,
        failures=failures,
        approvals=approvals,
    )


@st.composite
def values(draw: st.DrawFn, output: Any) -> Any:
    """JSON values that fit an agent's `output`: a JSON Schema or a type."""
    return example_of(Output(output).schema, "example", lambda n: draw(_below(n)), lambda text: draw(_matching(text)))


def runs(
    flow: Flow,
    task: Any = "",
    *,
    replies: Mapping[str, Any] | None = None,
    faults: Sequence[Fault] = FAULTS,
    **options: Any,
) -> st.SearchStrategy[Scenario]:
    """Runs of `flow` in virtual time, with any replies, order of completion, faults and answers to approvals.

    `task`, each agent's entry in `replies` and each of the run `options` is a value or a strategy.
    """
    if not isinstance(flow, Flow):
        raise TypeError(f"runs takes a Flow, not {type(flow).__name__}. Put it in one: Flow('it', {{'it': ...}}).")
    if taken := {"model", "executor", "run_id", "answers"} & options.keys():
        raise TypeError(f"runs sets '{min(taken)}' itself.")
    if options.get("store", True) is not True:
        raise TypeError("runs keeps each run in a temporary store of its own, so store can only be True.")
    known = set(names_in(flow.body))
    for name in replies or ():
        if nearest(name, known):  # any other may be an agent that a function calls
            check_name(name, known)

    @st.composite
    def scenarios(draw: st.DrawFn) -> Scenario:
        drawer = _Drawer(draw)
        scripted: dict[str, Callable[[], Any]] = {name: partial(drawer, r) for name, r in (replies or {}).items()}
        player = Player(lambda limit: drawer(_below(limit)), lambda text: drawer(_matching(text)), scripted, faults)
        # Back-off has jitter, and the same draws must give the same run.
        state = random.getstate()
        random.seed(0)
        try:
            given = {name: drawer(option) for name, option in options.items()}
            scenario = run_in_virtual_time(player.play(flow, drawer(task), given))
        finally:
            random.setstate(state)
            if drawer.stop:
                raise drawer.stop
        if currently_in_test_context():  # for `pytest --hypothesis-show-statistics`
            event(f"run {scenario.result.status}")
            for happening in scenario.happenings:
                event(f"{happening.kind} {happening.name}")
        return scenario

    return scenarios()


class _Drawer:
    """Hypothesis ends an example by raising from `draw`. A run would take that for a failed step, so it is kept."""

    stop: BaseException | None = None

    def __init__(self, draw: st.DrawFn) -> None:
        self._draw = draw

    def __call__(self, source: Any) -> Any:
        if self.stop is None:
            try:
                return self._draw(source) if isinstance(source, st.SearchStrategy) else source
            except BaseException as stop:
                self.stop = stop
        raise RuntimeError("Hypothesis ended this example.")
