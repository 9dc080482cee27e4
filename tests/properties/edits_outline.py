"""Random flows as plain data, and the edits that a user might make to one. Nothing here imports flowgraph."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from random import Random

WITH_CODE = ("function", "tool", "starter")
WHOLE = ("agent", "swarm", "plan", "starter")  # steps whose insides the flow does not see


@dataclass
class Part:
    """A step, a tool or a block. Its `number` stays the same through every edit, and is a part of each of its names."""

    kind: str
    number: int
    arms: list[list["Part"]] = field(default_factory=list)
    before: list["Part"] = field(default_factory=list)  # the step that a block reads: its list, or its route's key
    after: list["Part"] = field(default_factory=list)  # the step that gathers what a fan-out gave
    role: str = ""  # what a block needs of the function, which is then never deleted or wrapped
    serves: int = 0  # the number of that block
    code: int = 0  # stands for the function's body, or the agent's prompt
    constant: int = 0
    version: int = 0
    comment: int = 0
    renamed: int = 0
    label: int = 0
    pure: bool = False
    fragile: bool = False  # some versions of its code raise for some items
    items: tuple[str, ...] = ()
    option: bool = False  # each skips, a tool needs approval, an approval goes on after a no, an agent sees its input
    twice: bool = False  # a tool is called twice, and an agent calls its tools one at a time

    @property
    def own_name(self) -> str:
        return f"{self.role or self.kind}{self.number}" + "x" * self.renamed

    @property
    def name(self) -> str:
        return f"as{self.number}" + "y" * self.label if self.label else self.own_name

    @property
    def revision(self) -> tuple:
        return self.code, self.constant, self.version, self.items

    @property
    def inner(self) -> list["Part"]:
        return [part for arm in self.arms for part in arm]


def number_in(name: str) -> int | None:
    found = re.search(r"\d+", name)
    return int(found[0]) if found else None


def walk(parts: list[Part], around: tuple[Part, ...] = ()) -> Iterator[tuple[Part, tuple[Part, ...]]]:
    """Each part in written order, with those that it lies in."""
    for part in parts:
        yield from walk(part.before, around)
        yield part, around
        yield from walk(part.inner, (*around, part))
        yield from walk(part.after, around)


class Author:
    """Writes a flow, and then edits it."""

    def __init__(self, random: Random) -> None:
        self._random = random
        self._numbers = count(1)
        self._effects = random.choice([0.15, 0.4, 0.7])

    def _chance(self, share: float) -> bool:
        return self._random.random() < share

    def _new(self, kind: str, **fields) -> Part:
        return Part(kind, next(self._numbers), **fields)

    def flow(self) -> list[Part]:
        return self._sequence(2, self._random.randint(2, 4))

    def _sequence(self, depth: int, length: int = 0) -> list[Part]:
        return [self._part(depth) for _ in range(length or self._random.randint(1, 2))]

    def _function(self) -> Part:
        return self._new("function", pure=not self._chance(self._effects), fragile=self._chance(0.2))

    def _helper(self, role: str, block: Part, **fields) -> Part:
        return self._new("function", role=role, serves=block.number, pure=not self._chance(0.1), **fields)

    def _agent(self, may_delegate: bool = True) -> Part:
        agent = self._new("agent", option=self._chance(0.5), twice=self._chance(0.5))
        tools = []
        for _ in range(self._random.choice([0, 0, 1, 1, 2])):
            if may_delegate and self._chance(0.2):
                tools.append(self._agent(may_delegate=False))
            else:
                pure, twice = not self._chance(self._effects + 0.2), self._chance(0.3)
                tools.append(self._new("tool", pure=pure, option=not pure and self._chance(0.3), twice=twice))
        agent.arms = [tools]
        return agent

    def _part(self, depth: int) -> Part:
        kinds = ["function"] * 6 + ["agent"] * 3 + ["approval"] * 2
        if depth:
            kinds += ["each", "each", "chain", "route", "loop", "try", "side", "flow", "starter", "swarm", "plan"]
        match kind := self._random.choice(kinds):
            case "function":
                return self._function()
            case "agent":
                return self._agent()
            case "approval":
                return self._new(kind, option=self._chance(0.3))
            case "swarm" | "plan":
                block = self._new(kind)
                first = self._agent() if kind == "swarm" else self._new("agent", arms=[[]])
                block.arms = [[first, self._agent()]]
                return block
        block = self._new(kind, option=self._chance(0.5), pure=self._chance(0.5))
        block.arms = [self._sequence(depth - 1) for _ in range(2 if kind in ("chain", "route", "try", "side") else 1)]
        if kind in ("each", "chain"):
            block.before = [self._helper("list", block, items=("a", "b"), option=self._chance(0.5))]
            block.after = [self._helper("gather", block)]
            block.arms[0] += [self._helper("pass_on", block)] * (kind == "chain")
        elif kind == "route":
            block.before = [self._helper("pick", block)]
        elif kind == "loop":
            block.arms = [[self._helper("count", block), *block.arms[0], self._helper("judge", block)]]
        return block

    def edit(self, flow: list[Part]) -> tuple[str, Part]:
        """Change the flow in place, and say how and where."""
        while True:
            how = self._random.choice(_EDITS)
            part, around = self._random.choice(list(walk(flow)))
            holder = around[-1] if around else None
            is_step = not (holder and holder.kind in ("agent", "swarm", "plan"))
            arms = holder.arms if holder else [flow]
            sequence = next((arm for arm in arms if part in arm), None) if is_step and not part.role else None
            if self._edited(how, part, is_step, sequence):
                return how, part

    def _edited(self, how: str, part: Part, is_step: bool, sequence: list[Part] | None) -> bool:
        """`sequence` is the list of steps that holds the part, if it may be moved."""
        at = sequence.index(part) if sequence else 0
        match how:
            case "code" | "constant" | "comment" if part.kind in WITH_CODE:
                setattr(part, how, getattr(part, how) + 1)
            case "version" if part.kind in WITH_CODE:
                part.version += 1
            case "prompt" if part.kind == "agent":
                part.code += 1
            case "pure" if part.kind in WITH_CODE and not (part.kind == "tool" and part.option):
                part.pure = not part.pure
            case "rename" if part.kind in (*WITH_CODE, "agent", "flow", "approval"):
                part.renamed += 1
            case "relabel" if is_step and part.kind in ("function", "agent", "starter", "flow"):
                part.label += 1
            case "wrap" if sequence:
                sequence[at] = self._new("try", arms=[[part], [self._function()]])
            case "unwrap" if sequence and part.kind == "try":
                sequence[at : at + 1] = part.arms[0]
            case "insert" if sequence:
                sequence.insert(at + self._chance(0.5), self._part(0))
            case "delete" if sequence and sum(not other.role for other in sequence) > 1:
                del sequence[at]
            case "arm" if part.kind == "route" and len(part.arms) < 3:
                part.arms.insert(-1, self._sequence(0))
            case "items" if part.role == "list":
                part.items = tuple(self._random.sample("abc", self._random.randint(1, 3)))
            case _:
                return False
        return True


_EDITS = (
    *("code", "code", "constant", "comment", "version", "pure", "rename", "relabel", "wrap", "insert", "delete"),
    *("prompt", "unwrap", "arm", "items") * 4,  # few parts can take these
)
