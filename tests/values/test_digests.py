import threading

from pydantic import SecretStr

from flowgraph.values.digests import Digests, digest
from values import samples


class Box:
    def __init__(self, content):
        self.content = content


def test_json_values_keep_the_digests_that_0_1_0_gave_them():
    given = [
        ("研究 \ud800",),
        (None, True, 1, -0.0, 2**80, float("nan")),
        ({"b": [1, {"$": 2}], "a": {}},),
        ((1, ["x", ()]), "y"),
    ]
    assert [digest(*parts).hex() for parts in given] == [
        "7261bf90d563042ebee2c2e49f2b8c13",
        "0d92cf975b65190fef81475d70ca299d",
        "92d60430a80952260a6bea993c54d72a",
        "9dfacd282c1f6ed930bc882e36f9d657",
    ]


def test_values_that_a_step_could_tell_apart_differ():
    others = [Box(1), Box(2), Box(threading.Lock()), SecretStr("a"), SecretStr("b"), 10**5000, 10**5000 + 1, len, str]
    values = [*samples.ALL, *others, ["tuple", 1, 2], ["date", "2026-02-01"], {"b": 1, "a": 2}, {"a": 2, "b": 1}]
    assert len(set(map(Digests().of, values))) == len(values)


def test_objects_that_hold_each_other_have_a_digest():
    def ring(last):
        boxes = [Box(None) for _ in range(12)]
        for box in boxes:
            box.content = [*boxes, last]
        return boxes

    assert digest(ring(1)) == digest(ring(1)) != digest(ring(2))
