from hypothesis import given
from hypothesis import strategies as st

from flowgraph import Agent, Flow, FlowError
from flowgraph.syntax import ast, format_flow, parse
from flowgraph.syntax.names import canonical
from flowgraph.testing import flows
from properties.effort import examples

AWKWARD = [
    "a",
    "b c",
    "pass",
    "else",
    "each",
    "gpt-4.1",
    "a-",
    "->",
    "研究员",
    "it's",
    '"',
    "\\",
    "#",
    "1",
    "a.b",
    "“x”",
]
names = st.sampled_from(AWKWARD) | st.text(min_size=1, max_size=6).map(canonical).filter(bool)
labels = st.none() | names
plain = st.sampled_from(["a", "b c", "max", "10", "find.bugs", "研究员", "else", "pass"])
words = st.builds(ast.Word, plain) | st.builds(ast.Word, names, st.just(True))
kinds = st.sampled_from(["each", "route", "loop", "try", "swarm", "plan", "other"])


def several(parts, least):
    return st.lists(parts, min_size=least, max_size=3).map(tuple)


def compound(expressions):
    bodies = st.builds(ast.Body, several(expressions, 1))
    arms = several(st.builds(ast.Arm, several(words, 1), bodies), 1)
    head = (kinds, several(words, 0), several(st.builds(ast.Option, st.sampled_from(["max", "as"]), words), 0))
    return st.one_of(
        st.builds(ast.Chain, several(expressions, 2)),
        st.builds(ast.Group, several(expressions, 2)),
        st.builds(ast.Block, *head, body=st.none() | bodies, label=labels),
        st.builds(ast.Block, *head, body=bodies, fallback=bodies, label=labels),
        st.builds(ast.Block, *head, arms=arms, label=labels),
    )


units = st.builds(ast.Name, names, labels) | st.builds(ast.Pass, labels)
trees = st.builds(ast.Body, several(st.recursive(units, compound, max_leaves=8), 1))

PIECES = [
    *"abc(){},;:=#\"'\n\t .", "->", "=>", "→", "each", "route", "loop", "try", "else", "swarm", "plan", "pass", "max",
    "until", "2", "task", "item", "each(2) {", "loop(max=2) {", "try {", "} else {", "route(a) { x =>", "\u00a0", "\r",
]  # fmt: skip
pieces = st.sampled_from(PIECES)
STEPS = [Agent(name=name) for name in "abc"]


def compiles_or_says_where(text, steps):
    try:
        flow = Flow(text, steps)
    except FlowError as error:
        for mistake in error.errors:
            assert 1 <= mistake.line <= text.count("\n") + text.count("\r") + 1
            assert mistake.column >= 1
    else:
        assert flow.explain().startswith("Stages")
        assert parse(format_flow(parse(text))) == parse(text)


@examples(200)
@given(trees)
def test_format_then_parse_gives_the_same_tree(tree):
    assert parse(format_flow(tree)) == tree


@examples(500)
@given(st.text() | st.lists(pieces, max_size=20).map("".join))
def test_any_text_gives_a_flow_or_a_flow_error(text):
    compiles_or_says_where(text, STEPS)


@examples(300)
@given(flows(), st.lists(st.tuples(st.integers(0, 300), st.integers(0, 6), st.just("") | pieces), max_size=2))
def test_a_damaged_flow_gives_a_flow_or_a_flow_error(case, edits):
    text = case.source
    for place, length, piece in edits:
        place %= len(text) + 1
        text = text[:place] + piece + text[place + length :]
    compiles_or_says_where(text, case.build().steps)
