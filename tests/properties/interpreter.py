"""What a flow means: a plain interpreter of the AST, one step at a time, that shares nothing with the compiler.

It runs every step that does not follow a failure. For each call it notes which calls the text puts before it, and when
it would end if nothing waited for a slot.
"""

import json
import re
from collections import Counter
from dataclasses import dataclass, field, replace

from flowgraph.syntax import ast, parse
from flowgraph.testing.cases import gist, tokens_in

ABSENT = object()


class Failed(Exception):
    def __init__(self, step, item=None):
        self.step, self.item = step, item


@dataclass(eq=False)
class Made:
    """A call, and the calls before it."""

    name: str
    given: str
    after: frozenset
    has_effects: bool
    is_model: bool
    within: tuple  # its node, and the blocks around that


@dataclass(eq=False)
class Node:
    unit: object
    order: tuple
    parents: list = field(default_factory=list)
    ok: bool = False
    value: object = None
    input: object = None
    failure: Failed | None = None
    passes: list = field(default_factory=list)  # a block's runs of its bodies
    calls: frozenset = frozenset()  # its own and all before it
    time: float = 0
    within: tuple = ()
    here: object = None  # the pass that it is in

    @property
    def kind(self):
        return self.unit.kind if isinstance(self.unit, ast.Block) else type(self.unit).__name__.lower()

    @property
    def is_open(self):
        """Whether the steps inside it can be named from outside."""
        return self.kind in ("each", "route", "loop", "try")

    def ancestors(self):
        found = {other for parent in self.parents for other in (parent, *parent.ancestors())}
        return sorted(found, key=lambda node: node.order)


@dataclass(eq=False)
class Pass:
    """One run of one body."""

    input: object
    task: object
    path: tuple = ()
    outer: "Pass | None" = None
    block: Node | None = None
    earlier: list | None = None  # in a loop, the rounds before
    item_name: str | None = None
    item: object = None
    position: tuple = ()
    origins: dict = field(default_factory=dict)  # for each `each` that the item came through, the pass it came from
    named: object = None  # the `One` and the fields in it that hold the list that the item came from
    giver: Node | None = None  # the step whose whole output the item is
    nodes: list = field(default_factory=list)

    @property
    def ok(self):
        return all(node.ok for node in self.nodes)

    @property
    def sinks(self):
        return [node for node in self.nodes if not any(node in other.parents for other in self.nodes)]

    @property
    def output(self):
        return one_or_list([node.value for node in self.sinks])

    @property
    def failure(self):
        return next(node.failure for node in self.nodes if node.failure)


@dataclass
class PerItem:
    each: Node
    name: str | None  # `None` is the body's output


@dataclass
class One:
    value: object
    node: Node | None = None
    whose: object = None  # the pass whose item it is, or "task"


def one_or_list(values):
    return values[0] if len(values) == 1 else values


def own_name(unit):
    if isinstance(unit, ast.Block):
        return unit.label or (unit.kind if unit.kind in ("swarm", "plan") else None)
    return unit.label or getattr(unit, "name", None)


def units_of(expression):
    parts = getattr(expression, "parts", None)
    return [unit for part in parts for unit in units_of(part)] if parts else [expression]


def names_of(unit):
    bodies = [unit.body, unit.fallback, *(arm.body for arm in unit.arms)] if isinstance(unit, ast.Block) else []
    statements = [statement for body in bodies if body for statement in body.statements]
    return {own_name(unit), *(name for s in statements for inner in units_of(s) for name in names_of(inner))} - {None}


def draw(body, order):
    """The nodes of a body in written order, with their parents."""
    mentions = [units_of(statement) for statement in body.statements]
    labelled = {unit.label: unit for units in mentions for unit in units if unit.label}
    spread = Counter(name for units in mentions for name in {u.label or getattr(u, "name", None) for u in units})
    nodes, shared = [], {}

    def ends(expression):
        if isinstance(expression, ast.Group):
            parts = [ends(part) for part in expression.parts]
            return [n for first, _ in parts for n in first], [n for _, last in parts for n in last]
        if isinstance(expression, ast.Chain):
            first, last = ends(expression.parts[0])
            for part in expression.parts[1:]:
                following, next_last = ends(part)
                for node in following:
                    node.parents = sorted({*node.parents, *last}, key=lambda parent: parent.order)
                last = next_last
            return first, last
        name = expression.label or getattr(expression, "name", None)
        if (node := shared.get(name)) is None:
            nodes.append(node := Node(labelled.get(name, expression), (*order, len(nodes))))
            if name and spread[name] > 1:
                shared[name] = node
        return [node], [node]

    for statement in body.statements:
        ends(statement)
    return nodes


def last_holder(nodes, name):
    return next((node for node in reversed(nodes) if name in names_of(node.unit)), None)


def under(node, name, origins):
    if node.kind == "each":
        per_item = PerItem(node, None if node.unit.label == name else name)
        return of_item(per_item, origins[node], origins) if node in origins else per_item
    if own_name(node.unit) == name:
        return One(node.value, node)
    return within(node.passes[-1], name, origins)


def within(done, name, origins):
    holder = last_holder(done.nodes, name)
    return under(holder, name, origins) if holder else ABSENT


def of_item(per_item, done, origins):
    if not done.ok:
        return ABSENT
    if per_item.name:
        return within(done, per_item.name, origins)
    return One(done.output, done.sinks[0] if len(done.sinks) == 1 else None)


def find(name, ancestors, here):
    origins, level = here.origins, here
    while level:
        if holder := last_holder(ancestors, name):
            return under(holder, name, origins)
        if level.item_name == name:
            return One(level.item, whose=level)
        if level.earlier and last_holder(level.nodes, name):
            return within(level.earlier[-1], name, origins)
        ancestors, level = level.block.ancestors() if level.outer else [], level.outer
    return One(here.task, whose="task") if name == "task" else ABSENT


def value_of(found, fields, origins):
    if isinstance(found, PerItem):
        return [value_of(of_item(found, done, origins), fields, origins) for done in found.each.passes]
    value = None if found is ABSENT else found.value
    for name in fields:
        value = None if value is None else value[name]
    return value


def read(text, ancestors, here):
    name, *fields = text.split(".")
    return value_of(find(name, ancestors, here), fields, here.origins)


class Interpreter:
    def __init__(self, case, pace=0):
        self.case, self.pace = case, pace
        self.made, self.caught = [], []
        task = case.task
        self.root = self.run(parse(case.source), Pass(task, task), Node(None, ()))
        self.seconds = max(node.time for node in self.root.nodes)

    @property
    def outputs(self):
        found = [(name, under(node, name, {})) for node in self.root.nodes for name in names_of(node.unit)]
        return {name: value_of(it, (), {}) for name, it in found if it is not ABSENT}

    def run(self, body, here, start):
        """`start` has the time at which the body begins, and the calls before it."""
        here.nodes = draw(body, start.order)
        for node in sorted(here.nodes, key=lambda node: len(node.ancestors())):
            if not all(parent.ok for parent in node.parents):
                continue
            node.input = one_or_list([parent.value for parent in node.parents]) if node.parents else here.input
            node.calls = start.calls.union(*(parent.calls for parent in node.parents))
            node.time = max([start.time, *(parent.time for parent in node.parents)])
            node.here = here
            node.within = (*start.within, node)
            try:
                node.value, node.ok = getattr(self, f"run_{node.kind}")(node, here), True
            except Failed as failure:
                node.failure = failure
        return here

    def run_inside(self, node, body, inside, start=None):
        done = self.run(body, inside, start or node)
        node.calls = node.calls.union(*(inner.calls for inner in done.nodes))
        node.time = max(node.time, *(inner.time for inner in done.nodes))
        return done

    def run_arm(self, node, here, body, start=None, **differences):
        inside = Pass(node.input, here.task, here.path, here, node, item=here.item, origins=here.origins)
        node.passes.append(self.run_inside(node, body, replace(inside, **differences), start))
        return node.passes[-1]

    @staticmethod
    def output_of(done):
        if not done.ok:
            raise done.failure
        return done.output

    def call(self, node, name, given, has_effects, is_model):
        made = Made(name, given, node.calls, has_effects, is_model, node.within)
        self.made.append(made)
        node.calls |= {made}
        node.time += self.case.seconds(name, given, self.pace)

    def answer(self, name, given, here):
        if self.case.fails(name, given):
            raise Failed(name, here.item)
        return self.case.output(name, given)

    def converse(self, node, name, path, seen, *marks):
        """Make an agent's calls, and give what its last one was given."""
        spec, tokens = self.case.specs[name], tokens_in(seen)
        self.call(node, name, given := json.dumps([path, tokens, *marks]), spec.effects, True)
        if spec.has_tool:
            self.call(node, f"{name}_tool", about := self.case.token(name, given), spec.effects, False)
            given = json.dumps([path, [*tokens, self.case.token(f"{name}_tool", about)]])
            self.call(node, name, given, spec.effects, True)
        return given

    def run_pass(self, node, here):
        return node.input

    def run_name(self, node, here):
        name = node.unit.name
        spec = self.case.specs[name]
        try:
            if spec.kind == "approval":
                return node.input
            if spec.kind == "agent":
                return self.answer(name, self.converse(node, name, here.path, self.sight(spec, node, here)), here)
            if spec.kind == "function":
                named = {text: read(text, node.ancestors(), here) for text in spec.reads}
                given = json.dumps(gist([[node.input] * (spec.sees == "input"), named]), sort_keys=True)
                self.call(node, name, given, spec.effects, False)
                return self.answer(name, given, here)
        except Failed:
            raise Failed(own_name(node.unit), here.item) from None
        inside = Pass(node.input, node.input, here.path, item=here.item)
        return self.output_of(self.run_inside(node, parse(spec.source), inside))

    def sight(self, spec, node, here, notes=()):
        if spec.sees == "input":
            return [node.input, *notes]
        if spec.sees != "all":
            values = [read(text, node.ancestors(), here) for text in spec.reads]
            item_is_last = spec.sees == "context" and spec.reads[-1:] == ("item",)
            return [*values[:-1], *notes, values[-1]] if item_is_last else [*values, *notes]
        levels = [(here, node)]
        while levels[0][0].outer:
            levels.insert(0, (levels[0][0].outer, levels[0][0].block))
        items = [level for level, _ in levels if level.item_name]
        behind = [*items, *here.origins.values()]
        givers = {done.giver: done for done in behind if done.giver}
        seen = [("task", here.task)]
        for level, inner in levels:
            for other in [*(n for done in level.earlier or () for n in done.nodes), *inner.ancestors()]:
                seen += [(whose, value) for _, whose, value in self.shown(other, here.origins, givers)]
        seen += [(level, level.item) for level in items[:-1]]
        # The rule: blank out the one place that each of those fan-outs names, and nothing else.
        for found, fields in (done.named for done in behind if done.named):
            named = self.writer_of(found.node) if found.node else found.whose
            named = givers.get(named, named)
            seen = [(whose, blanked(value, fields) if whose == named else value) for whose, value in seen]
        return [*(value for _, value in seen), *notes, *(level.item for level in items[-1:])]

    def is_silent(self, node):
        return node.kind == "pass" or (node.kind == "name" and self.case.specs[node.unit.name].kind == "approval")

    def writer_of(self, node):
        """Whose value the output of `node` is: a block has its last step's, and a silent step its parent's."""
        if node.kind == "each":
            lasts = node.passes[0].sinks if node.passes else []
            return (node, lasts[0].order) if len(lasts) == 1 else None
        if not (node.is_open or self.is_silent(node)):
            return node
        before = node.passes[-1].sinks if node.is_open else node.parents
        if before:
            return self.writer_of(before[0]) if len(before) == 1 else None
        return node.here if node.here.item_name else None if node.here.outer else "task"

    def shown(self, node, origins, givers):
        """What an agent sees of an ancestor: the written order of the step that gave each value, and whose it is."""
        if not node.is_open:
            return [] if self.is_silent(node) or node in givers else [(node.order, node, node.value)]

        def inside(done):
            return [part for inner in done.nodes for part in self.shown(inner, origins, givers)] if done.ok else []

        if node.kind != "each":
            return inside(node.passes[-1])
        if node in origins:
            return [(None, origins[node], origins[node].item), *inside(origins[node])]
        if node in givers:
            return []
        rows = [{order: value for order, _, value in inside(done)} for done in node.passes]
        orders = sorted({order for row in rows for order in row} - {None})
        return [(order, (node, order), [row.get(order) for row in rows]) for order in orders]

    def run_each(self, node, here):
        block = node.unit
        options = {option.name: option.value.text for option in block.options}
        over, start = block.arguments[0].text, replace(node)
        if over.isdigit():
            items = [{"item": n, "position": (n,), "origins": here.origins} for n in range(int(over))]
        else:
            name, *fields = over.split(".")
            found = find(name, node.ancestors(), here)
            items = list(self.items(found, fields, 1 + ("flatten" in options), here.origins, ()))
        if len(items) > int(options.get("max", 10_000)):
            raise Failed(block.label or "each", here.item)
        for item in items:
            path, name = here.path + item["position"], options.get("as", "item")
            self.run_arm(node, here, block.body, start, input=item["item"], path=path, item_name=name, **item)
        if options.get("on_error") != "skip":
            return [self.output_of(done) for done in node.passes]
        self.caught += [(done.failure, done.path) for done in node.passes if not done.ok]
        return [done.output if done.ok else None for done in node.passes]

    def items(self, found, fields, depth, origins, position):
        if depth and isinstance(found, PerItem):
            for done in found.each.passes:
                through = origins | done.origins | {found.each: done}
                inner = of_item(found, done, through)
                yield from self.items(inner, fields, depth - (not fields), through, position + done.position)
            return
        value, giver = value_of(found, fields, origins), getattr(found, "node", None)
        if not depth:
            yield {"item": value, "position": position, "origins": origins, "giver": giver}
            return
        for n, item in enumerate(value or ()):
            yield {
                "item": item,
                "position": (*position, n),
                "origins": origins,
                "named": (found, fields),
            }

    def run_route(self, node, here):
        value = read(node.unit.arguments[0].text, node.ancestors(), here)
        arms = {key.text.lower(): n for n, arm in enumerate(node.unit.arms) for key in arm.keys}
        if (taken := arms.get(value, arms.get("else"))) is None:
            raise Failed(node.unit.label or "route", here.item)
        start = replace(node, order=(*node.order, taken))
        return self.output_of(self.run_arm(node, here, node.unit.arms[taken].body, start))

    def run_try(self, node, here):
        done = self.run_arm(node, here, node.unit.body, replace(node, order=(*node.order, 0)))
        if not done.ok:
            self.caught.append((done.failure, done.path))
            done = self.run_arm(node, here, node.unit.fallback, replace(node, order=(*node.order, 1)))
        return self.output_of(done)

    def run_loop(self, node, here):
        options = {option.name: option.value.text for option in node.unit.options}
        value = node.input
        for number in range(int(options["max"])):
            path = (*here.path, number)
            done = self.run_arm(node, here, node.unit.body, input=value, path=path, earlier=[*node.passes])
            value = self.output_of(done)
            if "until" in options and read(options["until"], done.nodes, done):
                return value
        if "until" in options and "on_limit" not in options:
            raise Failed(node.unit.label or "loop", here.item)
        return value

    def run_swarm(self, node, here):
        options = {option.name: option.value.text for option in node.unit.options}
        name, findings = node.unit.arguments[0].text, []
        for turn in range(int(options["max_handoffs"]) + 1):
            spec, path = self.case.specs[name], (*here.path, turn)
            given = self.converse(node, name, path, self.sight(spec, node, here, findings))
            output = self.answer(name, given, here)
            if not (member := self.case.next_member(name, given)):
                return output
            if spec.has_tool:
                findings += [self.made[-2].given, self.case.token(f"{name}_tool", self.made[-2].given)]
            findings, name = [*findings, output], member
        if "on_limit" not in options:
            raise Failed(node.unit.label or "swarm", here.item)
        return " ".join(findings)

    def run_plan(self, node, here):
        lead = node.unit.arguments[0].text
        spec = self.case.specs[lead]
        task = " ".join(tokens_in(self.sight(spec, node, here)))
        self.answer(lead, self.converse(node, lead, here.path, task, "planning"), here)
        phases = [phase["steps"] for phase in spec.plan["phases"]]
        prompted = {
            step["id"]: replace(self.case.specs[step["id"]], sees="prompt", reads=re.findall("{(.+?)}", step["prompt"]))
            for steps in phases
            for step in steps
        }
        self.case = replace(self.case, specs=self.case.specs | prompted)
        source = " -> ".join(", ".join(map(planned, steps)) for steps in phases)
        already = len(self.caught)
        work = self.run_inside(node, parse(source), Pass(task, task, here.path, item=here.item))
        self.output_of(work)
        outputs = [read(step["id"], work.nodes, work) for step in phases[-1]]
        missing = sorted(self.caught[already:], key=lambda caught: (caught[1], caught[0].step))
        seen = [task, outputs, [failure.item for failure, *_ in missing]]
        return self.answer(lead, self.converse(node, lead, here.path, seen), here)


def planned(step):
    return f"each({step['for_each']}, on_error=skip) {{ {step['id']} }}" if "for_each" in step else step["id"]


def blanked(value, fields):
    return {**value, fields[0]: blanked(value[fields[0]], fields[1:])} if fields and value else None
