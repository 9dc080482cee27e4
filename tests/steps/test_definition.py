"""What counts as an edit of a function."""

import itertools
import operator
import sys
import textwrap
import threading
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import partial
from pathlib import Path

import pytest
from pydantic import SecretStr

from flowgraph import step, tool
from flowgraph.steps.definition import Definition

HEADER = "import functools, math, flowgraph\nfrom dataclasses import dataclass\nfrom flowgraph import step, tool\n"
PAY = "def f(order, rate=2):\n    return math.floor(order * rate)\n"


@pytest.fixture
def load(tmp_path):
    """Runs text as a module's file, and gives its `f`."""
    numbers = itertools.count()

    def load(text, path=None):
        path, scope = path or tmp_path / f"m{next(numbers)}.py", {"__name__": "shop"}
        path.write_text(HEADER + textwrap.dedent(text))
        exec(compile(path.read_text(), str(path), "exec"), scope)
        return scope["f"]

    return load


def code(function):
    return Definition(function).code


def test_comments_layout_names_and_marks_are_no_edit(load):
    same = [
        PAY,
        "# Pays.\ndef f(\n  order,\n  rate = 0x2,\n):\n  'Pay.'\n\n  return (math.floor(  # down\n order*rate))\n",
        PAY.replace("def f", "def pay") + "f = pay",
        "@step(pure=True)\n" + PAY,
        "@flowgraph.tool\n" + PAY,
        "pure = step(pure=True)\n@pure\n" + PAY,
        PAY + "f = step(tool(f), retries=2)",
        "def outer():\n" + textwrap.indent(PAY, "    ") + "    return f\nf = outer()",
    ]
    assert len({(made.code, made.constants) for made in map(Definition, map(load, same))}) == 1
    assert code(load("def f(n): return n and f(n - 1)")) == code(load("def g(n): return n and g(n - 1)\nf = g"))


def test_what_a_function_does_is_an_edit(load):
    edits = [("floor", "ceil"), ("*", "+"), ("=2", "=2.0"), ("order", "row"), ("order,", "order: int,")]
    texts = [PAY, "async " + PAY, "@functools.cache\n" + PAY, *(PAY.replace(*edit) for edit in edits)]
    assert len({code(load(text)) for text in texts}) == len(texts)


def test_the_digest_is_the_same_in_each_version_of_python(load):
    text = """
        async def f(rows, /, *, width: int = 3):
            def inner(): ...
            try:
                return [f"{row!r:>{width}} and " u"more" f"{row=}" for row in rows if row is not None]
            except ValueError:
                pass
    """
    assert code(load(text)) == "85be4d1a35e55229043a085dd7682dfd"


def test_lambdas_on_one_line_are_told_apart(load):
    texts = ["lambda x: x + 1", "lambda x: x + 2", "lambda: 1", "lambda: 2", "lambda x, n=1: n", "lambda x, n=2: n"]
    texts += ["lambda: lambda: 1", "lambda x: [y for y in x]", "lambda: None"]
    together = list(map(code, load(f"f = [{', '.join(texts)}]")))
    assert together == [code(load(f"f = {text}")) for text in texts] and len(set(together)) == len(texts)
    assert code(load("f = (lambda: lambda: 1)()")) == together[2]


@pytest.mark.parametrize("edit", [("floor", "ceil"), ("=2", "=3")])
def test_old_code_is_not_known_by_a_file_that_was_saved_since(load, tmp_path, edit):
    early, late = load(PAY, tmp_path / "early.py"), load(PAY, tmp_path / "late.py")
    built = Definition(early)
    for name in ("early.py", "late.py"):
        (tmp_path / name).write_text(HEADER + PAY.replace(*edit) + "# saved\n")
    assert built.code == code(early) == code(load(PAY))
    assert code(late) != code(load(PAY.replace(*edit)))


def test_a_file_that_no_longer_parses_is_not_believed(load, tmp_path):
    old, other = load(f"{PAY}f = f, lambda: 0", tmp_path / "shop.py")
    (tmp_path / "shop.py").write_text("def f(")
    assert code(old) != code(other)


def test_a_comment_saved_after_the_import_is_no_edit(load, tmp_path):
    old = load(PAY, tmp_path / "shop.py")
    (tmp_path / "shop.py").write_text(HEADER + "# Pays.\n\n" + PAY.replace("    return", "    # Down.\n    return"))
    assert code(old) == code(load(PAY))


def test_a_module_that_is_loaded_again_is_known_by_its_new_text(load, tmp_path):
    code(load("def f(): return 1", tmp_path / "shop.py"))
    assert code(load(PAY, tmp_path / "shop.py")) == code(load(PAY))


def test_a_function_without_source_is_known_by_its_bytecode():
    def made(text):
        exec(text, scope := {})
        return code(scope["f"])

    text = "def f(x):\n    return x in {'a', 'b'} and [y + 1 for y in x]"
    assert made(text) == made("\n# Note.\n" + text.replace(":\n", ":\n    'Doc.'\n"))
    assert len({made(text), made(text.replace("1", "2")), made(text.replace("'b'", "'c'"))}) == 3


def test_a_notebook_cell_is_read_like_a_file(load, monkeypatch, tmp_path):
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # the shell replaces it
    shell = InteractiveShell(config=Config(HistoryManager={"enabled": False}))
    shell.run_cell(f"import math\n%time 1\n{PAY}", store_history=True).raise_error()
    assert code(shell.user_ns["f"]) == code(load(PAY))


def describe(task, low=None, high=None):
    return task, low, high


class Client:
    def __init__(self):
        self.calls, self.lock = 0, threading.Lock()

    def __call__(self, task):
        self.calls += 1

    def send(self, task):
        self.calls += 2


@dataclass(frozen=True)
class Rate:
    percent: int

    def __call__(self, net):
        return net * self.percent


def test_a_partials_arguments_count_with_their_names_and_types():
    lows = [5, 5.0, "5", Decimal(5), Path("5"), date(2027, 1, 5), "2027-01-05", {5}, [5], (5,), {"a": [5]}, Client()]
    lows += [Rate(5), Rate(6), lambda: 5, lambda: 6, int, float, partial(describe, 5), partial(describe, 6)]
    functions = [describe, partial(describe, 5), partial(describe, high=5)]
    functions += [partial(describe, low=low) for low in lows]
    functions += [partial(step(partial(describe, low=low)), high=1) for low in (1, 2)]
    assert len(set(map(code, functions))) == len(functions)
    assert code(partial(describe, low=1, high=2)) == code(tool(partial(partial(describe, high=2), low=1)))


def test_a_client_or_a_secret_counts_by_its_type_alone():
    used = Client()
    used("task")
    for make in (lambda c: c, lambda c: c.send, lambda c: partial(describe, low={"clients": [c]}, high=c.send)):
        assert code(make(used)) == code(make(Client()))
    assert code(partial(describe, SecretStr("old"))) == code(partial(describe, SecretStr("new")))


def test_other_callables_are_told_apart():
    functions = [Client(), Client().send, Client, Rate, Rate(1), Rate(2), str, int, len, ", ".join, "; ".join]
    functions += [type("Other", (Client,), {})().send, str.upper, operator.itemgetter("a"), operator.itemgetter("b")]
    assert len(set(map(code, functions))) == len(functions)


def test_a_class_is_known_by_its_fields_and_methods(load):
    text = "@dataclass\nclass f:\n    n: int\n    def __post_init__(self):\n        self.n += 1\n"
    assert code(load(text)) == code(load(text.replace("    n:", "    'Doc.'\n\n    n:")))
    assert len({code(load(text.replace(*edit))) for edit in [("", ""), ("1", "2"), ("int", "float")]}) == 3


@pytest.mark.parametrize(
    "text",
    [
        "RATE = {}\ndef f(rows): return [row * RATE for row in rows]",
        "def make(rate):\n    return lambda net: net * rate\nf = make({})",
        "RATE = {}\ndef f(net, rate=RATE): return net * rate",
        "RATE = {}\ndef f(net, *, rate=RATE): return net * rate",
        """
        def times(rate):
            return lambda function: functools.wraps(function)(lambda net: function(net) * rate)
        f = times({})(lambda net: net)
        """,
    ],
)
def test_immutable_values_are_constants_and_no_others(load, text):
    imports = "import datetime, decimal, http, pathlib\n"
    fixed = ["1", "1.0", "'1'", "b'1'", "None", "(1, ('a',))", "frozenset('ab')", "pathlib.Path('1')"]
    fixed += ["datetime.date(2027, 1, 1)", "decimal.Decimal(1)", "http.HTTPStatus.OK"]
    changing = ["[1]", "[2]", "([1],)", "object()"]
    made = [Definition(load(imports + textwrap.dedent(text).format(value))) for value in fixed + changing]
    assert len({one.code for one in made}) == 1
    assert len({one.constants for one in made[: len(fixed)]}) == len(fixed)
    assert len({one.constants for one in made[len(fixed) :]}) == 1


def test_constants_are_as_they_were_when_the_flow_was_built(load):
    text = "RATE = 1\nreal = 1\ndef f(net): return net.real * RATE"
    function = load(text)
    built = Definition(function)
    function.__globals__["RATE"] = 2
    assert Definition(function).constants != built.constants == Definition(load(text)).constants
    assert Definition(load(text.replace("real = 1", "real = 2"))).constants == built.constants


def test_counters_that_the_function_assigns_are_no_constants(load):
    function = load("""
        total = 0
        def make():
            calls = 0
            def f():
                global total
                def count():
                    nonlocal calls
                    calls += 1
                total += 1
                count()
            return f
        f = make()
    """)
    before = Definition(function).constants
    function()
    assert Definition(function).constants == before
