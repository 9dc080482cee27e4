"""Over any series of edits, kills and resumes, no effect runs twice without `redo`, and `kept` names what is stale.

`edits.py` has the series, and the command for a long sweep.
"""

from collections import Counter

import pytest

from flowgraph.durable import journal, kept, requests
from properties.edits import play
from properties.edits_oracle import Broken

SERIES = 50


def test_random_series_keep_the_rules():
    tally = sum((play(seed).tally for seed in range(SERIES)), Counter())
    assert tally["series"] == SERIES
    for happened in ("effects redone", "calls that kept something", "ended: refused", "cut: kill", "cut: full disk"):
        assert tally[happened], f"no series had any of this: {happened}"


@pytest.mark.parametrize(
    ("owner", "name", "fault", "rule"),
    [
        (journal, "is_let_go", lambda *_: True, "an effect was repeated|one yes served|without a yes"),
        (kept.Kept, "add", lambda *_: None, "not in kept"),
        (requests.Question, "given", lambda *_: "the same", "approval of something else"),
    ],
)
def test_a_planted_fault_is_found(monkeypatch, owner, name, fault, rule):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(Broken, match=rule):
        for seed in range(SERIES):
            play(seed)
