"""Writes a flow that compiles, from a series of choices. All zeros give `a1`, so fewer and lower choices shrink it."""

import random
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, TypeVar

from flowgraph.compiler.examples import Choose
from flowgraph.testing.cases import FlowCase, Form, Spec

T = TypeVar("T")
Part = Callable[[Callable[[], Any]], Any]  # calls what it is given, whose choices belong together
BLOCKS = ("each", "route", "loop", "try", "swarm", "plan", "flow")
_DEEPEST = 3
# The only names that stand for several nodes. They read nothing by name, so they fit anywhere.
_RECURRING = {"echo": Spec(sees="input"), "note": Spec("function", sees="input")}


@dataclass(frozen=True, eq=False)
class _FanOut:
    behind: frozenset["_FanOut"] = frozenset()  # those that its items came through


@dataclass(frozen=True)
class _Known:
    """A name in scope. `gives` is `None` where only its whole value is safe to read."""

    gives: Form | None = None
    under: tuple[_FanOut, ...] = ()  # the fan-outs that make it a list, outermost first


_Scope = dict[str, _Known]
_Written = tuple[str, _Scope]  # text, and the names that it adds


def random_flow(seed: int, **options: Any) -> FlowCase:
    """The same flows as the strategy `flows` gives, with no Hypothesis and no shrinking."""
    return write_flow(random.Random(seed).randrange, **options)


def write_flow(
    choose: Choose,
    part: Part = lambda write: write(),
    *,
    max_steps: int = 10,
    blocks: Collection[str] = BLOCKS,
    failures: bool = True,
    approvals: bool = False,
) -> FlowCase:
    if unknown := set(blocks) - set(BLOCKS):
        raise ValueError(f"{min(unknown)!r} is no block. The blocks are {', '.join(BLOCKS)}.")
    writer = _Writer(choose, part, max_steps, blocks, failures, approvals)
    source, _ = writer.body({"task": _Known()})
    return FlowCase(source, writer.specs, choose(8))


class _Writer:
    def __init__(
        self, choose: Choose, part: Part, room: int, blocks: Collection[str], failures: bool, approvals: bool
    ) -> None:
        self.specs: dict[str, Spec] = {}
        self._choose = choose
        self._part = part
        self._room = room
        self._blocks = [*["each"] * 4 * ("each" in blocks), *(kind for kind in BLOCKS if kind in blocks)]
        self._failures = failures
        self._approvals = approvals
        self._numbers = count(1)
        self._depth = 0
        self._caught = False
        self._task_is_record = True

    def _pick(self, options: Sequence[T]) -> T:
        return options[self._choose(len(options)) if len(options) > 1 else 0]

    def _one_in(self, times: int) -> bool:
        return self._choose(times) == times - 1

    def _series(self, write: Callable[[], None], least: int) -> None:
        """Each entry is a part that opens with the choice to go on, so that shrinking can take any one out."""

        def entry(number: int) -> bool:
            wish = self._choose(8)
            if goes_on := number < least or (self._room > 0 and wish > (4 if self._depth or number > 4 else 0)):
                write()
            return goes_on

        number = 0
        while self._part(partial(entry, number)):
            number += 1

    def _name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def _recent(self, options: Sequence[T]) -> T:
        return self._pick([*options[:-3:-1], *options[::-1]])

    def body(self, scope: _Scope) -> _Written:
        written: _Written = self._part(lambda: self._dag(scope) if self._one_in(5) else self._chain(scope))
        return written

    def _inner(self, scope: _Scope, write: Callable[[_Scope], _Written] | None = None, catch: bool = False) -> _Written:
        caught = self._caught
        self._depth, self._caught = self._depth + 1, caught or catch
        written = (write or self.body)(scope)
        self._depth, self._caught = self._depth - 1, caught
        return written

    def _chain(self, scope: _Scope) -> _Written:
        links: list[str] = []
        added: _Scope = {}

        def lane() -> _Written | None:
            if not (self._one_in(5) and self._room > 0):
                return None
            text, names = self._chain(scope | added) if self._one_in(3) else self._unit(scope | added)
            return f"({text})" if "->" in text or "," in text else text, names

        def link() -> None:
            lanes = [self._unit(scope | added)]
            while further := self._part(lane):
                lanes.append(further)
            links.append(", ".join(text for text, _ in lanes))
            added.update((name, known) for _, names in lanes for name, known in names.items())

        self._series(link, 1)
        return " -> ".join(links), added

    def _dag(self, scope: _Scope) -> _Written:
        """A statement for each node. Written backwards, its order on the page is not the order in which it runs."""
        known_after: dict[str, _Scope] = {}
        statements: list[str] = []

        def statement() -> None:
            chosen = self._choose(16)
            parents = [name for back, name in enumerate(reversed(known_after)) if chosen >> back & 1]
            before = {name: known for parent in parents for name, known in known_after[parent].items()}
            text, names = self._unit(scope | before, needs_name=True)
            known_after[text.partition(":")[0]] = before | names
            statements.append(f"{', '.join(parents)} -> {text}" if parents else text)

        self._series(statement, 1)
        added = {name: known for names in known_after.values() for name, known in names.items()}
        return "; ".join(statements[:: self._pick((1, -1))]), added

    def _unit(self, scope: _Scope, needs_name: bool = False) -> _Written:
        self._room -= 1
        kinds = ["plain"] + ["agent"] * 6 + ["function"] * 4 + ["recurring"] * 2 + ["pass"]
        kinds += ["approval"] * 2 * self._approvals
        # A fan-out after a fan-out is what the optimizer has most to do with.
        follows_fan_out = any(known.under for known in [*scope.values()][-2:])
        blocks = self._blocks + ["each"] * 16 * (follows_fan_out and "each" in self._blocks)
        kind = self._pick(kinds + blocks * (self._depth < _DEEPEST and self._room > -2))
        self._room += kind in BLOCKS
        text, names, itself = self._part(partial(getattr(self, f"_{kind}"), scope))
        is_own_name = text in self.specs and text not in _RECURRING
        if self._one_in(8) or (needs_name and not is_own_name):
            label = self._name("n")
            return f"{label}: {text}", {name: known for name, known in names.items() if name != text} | {label: itself}
        return text, names

    def _register(self, name: str, spec: Spec) -> tuple[str, _Scope, _Known]:
        self.specs[name] = spec
        known = _Known(spec.gives if spec.kind in ("agent", "function") and name not in _RECURRING else None)
        return name, {name: known}, known

    def _fails(self) -> Any:
        how_often = ("sometimes", "sometimes", "always")
        return self._pick(how_often) if self._failures and self._one_in(3 if self._caught else 25) else "never"

    def _gives(self) -> Any:
        return self._pick(("text", "record", "record", "record", "list"))

    def _reads(self, scope: _Scope, with_fields: bool) -> tuple[str, ...]:
        reads = []
        for _ in range(self._pick((0, 1, 1, 2))):
            name = self._recent([*scope])
            has_fields = with_fields and scope[name].gives == "record"
            reads.append(name + self._pick(("", ".id", ".items")) if has_fields else name)
        return tuple(dict.fromkeys(reads))

    def _agent_spec(self, scope: _Scope, gives: Form) -> Spec:
        sees: Any = self._pick(("all", "all", "input", "context", "prompt"))
        reads = self._reads(scope, True) if sees in ("context", "prompt") else ()
        has_tool = self._one_in(10)
        return Spec("agent", gives, sees, reads, has_tool and self._one_in(2), has_tool, fails=self._fails())

    def _plain(self, _: _Scope) -> tuple[str, _Scope, _Known]:
        """It takes no further choice, and Hypothesis deletes only short runs of choices."""
        return self._register(self._name("a"), Spec())

    def _agent(self, scope: _Scope) -> tuple[str, _Scope, _Known]:
        return self._register(self._name("a"), self._agent_spec(scope, self._gives()))

    def _function(self, scope: _Scope) -> tuple[str, _Scope, _Known]:
        sees: Any = self._pick(("input", "context"))
        spec = Spec("function", self._gives(), sees, self._reads(scope, False), self._one_in(3))
        return self._register(self._name("f"), replace(spec, is_sync=self._one_in(20), fails=self._fails()))

    def _recurring(self, _: _Scope) -> tuple[str, _Scope, _Known]:
        return self._register(*self._pick([*_RECURRING.items()]))

    def _approval(self, _: _Scope) -> tuple[str, _Scope, _Known]:
        return self._register(self._name("ok"), Spec("approval"))

    def _pass(self, _: _Scope) -> tuple[str, _Scope, _Known]:
        return "pass", {}, _Known()

    def _flow(self, _: _Scope) -> tuple[str, _Scope, _Known]:
        was_record, self._task_is_record = self._task_is_record, False
        source, _ = self._inner({"task": _Known()})
        self._task_is_record = was_record
        return self._register(self._name("flow"), Spec("flow", source=source))

    def _lists(self, scope: _Scope) -> list[tuple[str, tuple[_FanOut, ...], Form | None]]:
        """What an `each` can run over, the fan-outs that its items would come through, and what an item is."""
        lists: list[tuple[str, tuple[_FanOut, ...], Form | None]] = [("2", (), None), ("0", (), None), ("3", (), None)]
        lists += [("task.items", (), None)] * 4 * self._task_is_record
        for name, known in scope.items():
            if known.under:
                lists.append((name, known.under[:1], known.gives if len(known.under) == 1 else None))
            if len(known.under) > 1 or known.gives == "list":
                lists.append((f"{name}, flatten=true" if known.under else name, known.under[:2], None))
            if known.gives == "record":
                lists.append((f"{name}.items", known.under, None))
        return lists

    def _each(self, scope: _Scope) -> tuple[str, _Scope, _Known]:
        lists = self._lists(scope)
        joined = [found for found in lists if found[1]]
        over, through, item = self._recent(joined) if joined and self._choose(3) else self._pick(lists)
        fan_out = _FanOut(frozenset(through).union(*(other.behind for other in through)))
        skips = self._one_in(3)
        item_name = self._name("row") if self._one_in(6) else "item"
        options = [over, *["on_error=skip"] * skips, *[f"as={item_name}"] * (item_name != "item")]
        options += [f"max={self._pick((999, 3) if self._failures else (999,))}"] if self._one_in(10) else []
        own = {n: replace(k, under=tuple(f for f in k.under if f not in fan_out.behind)) for n, k in scope.items()}
        own.pop(item_name, None)
        text, names = self._inner(own | {item_name: _Known(item)}, catch=skips)
        outside = {n: _Known() if n in _RECURRING else replace(k, under=(fan_out, *k.under)) for n, k in names.items()}
        return f"each({', '.join(options)}) {{ {text} }}", outside, _Known(None, (fan_out,))

    def _route(self, scope: _Scope) -> tuple[str, _Scope, _Known]:
        records = [name for name, known in scope.items() if known.gives == "record" and not known.under]
        records = ["task"] * self._task_is_record + records
        if not records:
            return self._register(self._name("a"), Spec(gives="record"))
        on = self._recent(records)
        may_match_none = [("x", "y"), ("x", "y", "z")] * self._failures
        keys = self._pick([("x", "else"), ("X, y", "else"), ("x", "y", "else"), *may_match_none])
        arms = [self._inner(scope) for _ in keys]
        text = "; ".join(f"{key} => {{ {arm} }}" for key, (arm, _) in zip(keys, arms, strict=True))
        return f"route({on}.kind) {{ {text} }}", {n: k for _, names in arms for n, k in names.items()}, _Known()

    def _loop(self, scope: _Scope) -> tuple[str, _Scope, _Known]:
        rounds = f"max={self._pick((2, 1, 3))}"
        if not self._choose(3):
            text, names = self._inner(scope)
            return f"loop({rounds}) {{ {text} }}", names, _Known()
        # The last step is named first, so that those before it can read what it gave in the round before.
        last = "echo" if self._one_in(4) else self._name("a")
        ahead = {last: _Known(None if last in _RECURRING else "record")}
        text, names = self._inner(scope | ahead, self._chain)
        self._register(last, _RECURRING.get(last) or self._agent_spec(scope | ahead | names, "record"))
        if last not in _RECURRING:
            rounds = f"until={last}.ok, {rounds}" + ", on_limit=continue" * (not (self._failures and self._one_in(4)))
        return f"loop({rounds}) {{ {text} -> {last} }}", names | ahead, _Known()

    def _try(self, scope: _Scope) -> tuple[str, _Scope, _Known]:
        (first, names), (second, more) = self._inner(scope, catch=True), self._inner(scope)
        return f"try {{ {first} }} else {{ {second} }}", names | more, _Known()

    def _swarm(self, scope: _Scope) -> tuple[str, _Scope, _Known]:
        self._room -= 1
        members = [self._name("m") for _ in range(self._pick((2, 3)))]
        for name in members:
            others = tuple(other for other in members if other != name)
            self.specs[name] = replace(self._agent_spec(scope, "text"), teammates=others)
        goes_on = ", on_limit=continue" * (not (self._failures and self._one_in(6)))
        return f"swarm({', '.join(members)}, max_handoffs={self._pick((1, 2, 3))}{goes_on})", {}, _Known()

    def _plan(self, scope: _Scope) -> tuple[str, _Scope, _Known]:
        self._room -= 2
        lead, earlier, phases = self._name("lead"), {"task": _Known()}, []
        for _ in range(self._pick((1, 2, 3))):
            steps = [self._plan_step(earlier) for _ in range(self._pick((1, 1, 2)))]
            phases.append({"title": "phase", "steps": steps})
            earlier |= {planned["id"]: _Known("record") for planned in steps}
        spec = self._agent_spec(scope, "text")
        self.specs[lead] = replace(spec, has_tool=False, effects=False, plan={"phases": phases})
        return f"plan({', '.join([lead, *list(earlier)[1:]])})", {}, _Known()

    def _plan_step(self, earlier: _Scope) -> dict[str, Any]:
        name = self._name("w")
        over = self._recent(list(earlier)[1:]) if len(earlier) > 1 and self._choose(3) else None
        reads = self._reads(earlier, True) + ("item",) * bool(over)
        caught, self._caught = self._caught, self._caught or bool(over)
        self.specs[name] = Spec(gives="record", fails=self._fails())
        self._caught = caught
        prompt = " ".join(["Use", *(f"{{{text}}}" for text in reads)])
        return {"id": name, "agent": name, "prompt": prompt} | ({"for_each": f"{over}.items"} if over else {})
