import pytest

from flowgraph import Flow, RunError, limits


async def one(value):
    return 1


@pytest.mark.parametrize(
    ("source", "items", "cause", "most_built"),
    [
        ("each(task) { one }", 1_000_000, "1,000,000 items, which is past max=10000", 1),
        ("each(2000000, max=2000000) { one }", 0, "too many nodes", 1),
        ("each(task) { each(task) { one } }", 2000, "too many nodes", 2001),
        ("each(20) { each(50) { each(9000) { one } } }", 0, "too many nodes", 1021),
    ],
)
def test_a_fan_out_past_a_limit_is_refused_before_it_is_built(source, items, cause, most_built):
    with pytest.raises(RunError, match=cause) as failed:
        Flow(source, [one]).run([0] * items)
    assert len(list(failed.value.result.frame.walk())) <= most_built


def test_a_run_of_exactly_the_limit_goes_through(monkeypatch):
    flow = Flow("each(3) { each(4) { one } }", [one])
    monkeypatch.setattr(limits, "nodes", 16)
    assert flow.run().output == [[1] * 4] * 3
    monkeypatch.setattr(limits, "nodes", 15)
    with pytest.raises(RunError, match="too many nodes"):
        flow.run()


@pytest.mark.parametrize("inner", ["half.rows", "item.rows"])
def test_a_skipped_item_has_no_rows_under_either_of_its_names(inner):
    flow = Flow(
        f"each(2, on_error=skip) {{ half }} -> each(half) {{ each({inner}) {{ one }} }}",
        {"half": lambda n: {"rows": [1 / n]}, "one": one},
    )
    assert flow.run().output == [[], [1]]
