import pytest
from hypothesis import given
from hypothesis import strategies as st

from flowgraph.testing import flows
from properties.effort import examples
from properties.laws import LAWS, PLENTY, Trial
from properties.sweep import broken_laws

paces = st.integers(0, 20)
limits = st.sampled_from([PLENTY, 1, 2, 3])


@pytest.mark.parametrize("law", LAWS, ids=lambda law: law.__name__)
@examples(60)
@given(case=flows(), concurrency=limits, pace=paces)
def test_on_any_flow(law, case, concurrency, pace):
    law(Trial(case, concurrency, pace))


@pytest.mark.parametrize("blocks", [["each"], ["each", "try"]], ids=" and ".join)
@examples(100)
@given(data=st.data(), concurrency=limits, pace=paces)
def test_where_the_optimizer_has_most_to_do(blocks, data, concurrency, pace):
    trial = Trial(data.draw(flows(blocks=blocks)), concurrency, pace)
    for law in LAWS:
        law(trial)


def test_the_start_of_the_long_profile():
    assert {seed: broken for seed in range(1000) if (broken := broken_laws(seed))} == {}
