"""What `explain` says that an agent sees is what its prompts hold, on random flows."""

import json
import re
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowgraph.testing import flows
from properties.effort import examples
from properties.laws import Trial

SECTION = re.compile(r'<(task|output|item)(?: \w+="(.*?)")?( round="\d+")?>\n(.*?)\n</\1>', re.DOTALL)
WORDS = re.compile(r"(.*?)(?: without (.*?))?(?: \((.*)\))?")
RECORD = {"id", "ok", "kind", "items"}


def said(line):
    """For each entry: the section that it promises, the fields that are left out, and its notes."""
    for entry in re.split(r", (?![^(]*\))", line):
        name, without, notes = WORDS.fullmatch(entry).groups("")
        if not name.startswith("the earlier"):
            kind = "task" if name == "the task" else "item" if name.startswith(("its ", "the item of")) else name
            yield kind, set(filter(None, without.split(" and "))), notes


def sent(prompt):
    for kind, name, number, text in SECTION.findall(prompt) or [("task", "", "", prompt)]:
        if not number:
            yield name if kind == "output" else kind, set(json.loads(text)) if text.startswith("{") else None


@pytest.mark.parametrize("blocks", [["each"], ["each", "try", "route", "loop"]], ids=" and ".join)
@examples(150)
@given(data=st.data())
def test_explain_names_the_sections_of_each_prompt(blocks, data):
    case = data.draw(flows(blocks=blocks))
    trial = Trial(case, 1, 0)
    rig, requests = trial.rig, trial.plain.requests
    block = rig.flow.explain().partition("What each agent sees\n")[2].partition("\n\n")[0]
    lines = [line.strip().split(": ", 1) for line in block.splitlines()]
    uses = Counter(node.step_name or node.name for node in rig.flow.body.walk())
    nested = " ".join(spec.source for spec in case.specs.values())
    for request in requests:
        own = [line for name, line in lines if name == request.step]
        if case.specs[request.agent].sees != "all" or uses[request.agent] != 1 or request.agent in nested:
            continue
        if len(own) != 1 or re.search("…|first round|through two items", own[0]):
            continue
        sections = list(sent(request.prompt))
        assert fits(list(said(own[0])), sections), (own[0], request.prompt)


def fits(entries, sections):
    """Whether the sections are those entries in order. An entry may be missing only if it says why."""
    if not entries:
        return not sections
    (name, without, notes), *rest = entries
    if sections and sections[0][0] == name:
        fields = sections[0][1]
        as_said = not without if fields is None else fields | {"ok"} == (RECORD - without)
        if as_said and fits(rest, sections[1:]):
            return True
    return ("if it ran" in notes or "of that item" in notes or "of every item" in notes) and fits(rest, sections)
