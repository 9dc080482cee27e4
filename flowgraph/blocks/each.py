"""`each(list) { body }` runs its body for every item."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from flowgraph import limits
from flowgraph.blocks.form import Block, Form
from flowgraph.common.collector import without_collection
from flowgraph.common.errors import LimitError, StepError
from flowgraph.compiler.bounds import Bounds
from flowgraph.compiler.graph import Node, Schema
from flowgraph.compiler.lists import Holder, read_to_make
from flowgraph.compiler.lower import Lowering
from flowgraph.compiler.schemas import Shape
from flowgraph.compiler.scope import Scope
from flowgraph.runtime.items import Rows
from flowgraph.runtime.outcome import Interrupt
from flowgraph.runtime.reading import Found, Many, find, origins_of, value_of
from flowgraph.runtime.scheduler import Frame, Item, Job, raise_unless_completed
from flowgraph.syntax import ast
from flowgraph.values.text import brief


class _Lot(NamedTuple):
    """Items that are counted before they are made."""

    size: int
    items: Iterable[Item]


class Each(Block):
    kind = "each"
    fans_out = True

    def __init__(self, written: ast.Block, lowering: Lowering, node: Node) -> None:
        form = Form(written, lowering, node, "each(lister.files) { read }")
        self._node = node
        self._over = over = form.argument("list or number")
        is_number = over and not over.quoted and over.text.isascii() and over.text.isdigit() and len(over.text) < 19
        self._count = int(over.text) if over and is_number else None
        self._max: int | None = form.number("max", None, 0)
        self._skips = form.choice("on_error", "fail", "skip") == "skip"
        self._flatten: bool = form.flag("flatten", False)
        item_name = form.word("as")
        if item_name and item_name.text in ("task", ""):
            form.error(f"An item cannot be called '{item_name.text}'.", item_name.position)
        self.arms = [form.body(item_name=item_name.text if item_name else "item", caught=self._skips)]
        self.needs_whole_source = self._max is not None
        self.head = form.done()
        if over and self._count is not None and self._count > self._most:
            form.error(self._too_many(self._count), over.position)
        if self._count is not None and self._flatten:
            form.error("flatten joins lists, and a number has none.")

    @property
    def _most(self) -> int:
        return limits.items if self._max is None else self._max

    @property
    def schema(self) -> Schema | None:
        return {"type": "array", "items": self.arms[0].schema}

    @cached_property
    def read_to_make(self) -> frozenset[Holder]:
        return read_to_make(self.source, self._node) if self.source else frozenset()

    def _too_many(self, count: int) -> str:
        return f"There are {count:,} items, which is past max={self._most}. Raise it with each(..., max={count})."

    def bind(self, scope: Scope) -> None:
        item = Shape()
        over = self._over
        if over and self._count is None and (resolved := scope.resolve(over.text, "each", over.position)):
            self.source, item = resolved.reference, resolved.shape
            fields, fan_outs = self.source.fields, len(resolved.fan_outs)
            self.through = resolved.fan_outs if fields else resolved.fan_outs[: 1 + self._flatten]
            lists = 1 if fields and fan_outs else 1 + self._flatten - fan_outs
            self.takes_whole_outputs = lists <= 0
            for depth in range(lists):
                if not item.allows("array", *["integer"] * (not (depth or fan_outs or fields))):
                    what = f"'{over.text}' gives" if depth == 0 else f"the items of '{over.text}' are"
                    advice = " Give it an output schema." if str(item) == "text" and not fields and not depth else ""
                    lists_there = [name for name in item.fields or () if str(item.field(name)) == "a list"]
                    near = f"{over.text}.{lists_there[0]}" if lists_there and not depth else None
                    scope.error(f"each needs a list, but {what} {item}.{advice}", over.position, near)
                item = item.item()
            if lists < 0:
                item = Shape()
        scope.enter(self.arms[0], item)

    def bounds(self, node: Node) -> Bounds:
        body = self.arms[0]
        if self._count is None:
            return body.bounds.for_items(self._over.text if self._over else "", self._most)
        bounds = body.bounds.times(self._count, self._count)
        return replace(bounds, min_calls=self._count * body.sure_calls) if self._skips else bounds

    def admit(self, job: Job, count: int) -> None:
        """Raise if `count` more items may not start."""
        if len(job.frames) + count > self._most:
            raise StepError(self._too_many(len(job.frames) + count))

    async def run(self, job: Job) -> Any:
        try:
            async for lots in self._arrivals(job):
                await self._make_room(job, sum(lot.size for lot in lots))
                with without_collection():  # which takes a seventh off the time of a wide fan-out
                    for item in (item for lot in lots for item in lot.items):
                        job.check_not_stopped()
                        job.open(self.arms[0], item.value, item)
            for frame in reversed(job.frames):  # the last tends to end last, which saves waking for each
                if frame.status == "running":
                    await frame.ended()
        finally:
            job.frames = sorted(job.frames, key=lambda frame: frame.path)
        raise_unless_completed(job.frames)
        return [frame.output if frame.status == "completed" else None for frame in job.frames]

    async def _make_room(self, job: Job, count: int) -> None:
        """Refuse what is past a limit from its size alone, since building it first could take minutes."""
        job.check_not_stopped()
        self.admit(job, count)
        run, steps = job.run.outermost, count * len(self.arms[0].nodes)
        run.steps_promised += steps
        try:
            if run.steps_opened + run.steps_promised > limits.nodes:
                raise LimitError(limits.past("nodes", "The run has too many nodes"))
            if job.frame.item:
                await asyncio.sleep(0)  # so that the same `each` of the other items adds its share first
        finally:
            run.steps_promised -= steps  # each frame counts its own as it starts

    async def _arrivals(self, job: Job) -> AsyncIterator[list[_Lot]]:
        """All the items at once, or as they leave the `each` before this one if the optimizer started it early."""
        start = Item(None, origins_of(job.frame), ())
        if self.source is None:
            yield list(self._elements(range(self._count or 0), start, job, 1))
            return
        found = find(self.source, job.frame)
        levels = 1 if self.source.fields and isinstance(found, Many) else 1 + self._flatten
        if not isinstance(found, Many) or found.each.status == "completed":
            yield list(self._items(found, levels, start, job))
            return
        feed = found.each
        ended: asyncio.Queue[Frame | None] = asyncio.Queue()
        for frame in feed.frames:
            if frame.status != "running":
                ended.put_nowait(frame)
        feed.watchers = (*feed.watchers, ended.put_nowait)
        if feed.status != "running":
            ended.put_nowait(None)
        while source := await ended.get():
            if source.status == "completed" or (source.owner_catches and source.status == "failed"):
                yield list(self._items_of(found, source, levels, start, job))
        if feed.status != "completed":
            raise Interrupt(feed.status if feed.status in ("paused", "stopped") else "cancelled")

    def _items(self, found: Found, levels: int, so_far: Item, job: Job) -> Iterator[_Lot]:
        """Take `levels` of lists apart, fan-outs first."""
        assert self.source
        if levels and isinstance(found, Many):
            for frame in found.each.frames:
                yield from self._items_of(found, frame, levels, so_far, job)
            return
        value = value_of(found, so_far.origins, self.source)
        giver = None if found is None or isinstance(found, Many) else found.job
        if not levels:
            yield _Lot(1, [replace(so_far, value=value, giver=giver, absent=found is None)])
        elif value is not None or not (found is None or self.source.declared or so_far.sources):
            if isinstance(value, int) and not isinstance(value, bool) and not so_far.sources and value >= 0:
                if value > self._most:
                    raise StepError(self._too_many(value))
                value = range(value)
            yield from self._elements(value, so_far, job, levels)

    def _items_of(self, many: Many, frame: Frame, levels: int, so_far: Item, job: Job) -> Iterator[_Lot]:
        assert self.source and frame.item
        origins = {**so_far.origins, **frame.item.origins, many.each: frame}
        through = Item(None, origins, so_far.position + frame.item.position, sources=(*so_far.sources, frame))
        return self._items(many.of(frame, origins), levels if self.source.fields else levels - 1, through, job)

    def _elements(self, values: Any, so_far: Item, job: Job, levels: int) -> Iterator[_Lot]:
        if not isinstance(values, list | tuple | range):
            holds = "holds" if so_far.rows else "is"
            # Showing an iterator would use it up, and make it look like the list that it is not.
            shown = (
                f"a {type(values).__name__}; pass list(...) of it"
                if isinstance(values, Iterator | set)
                else brief(values)
            )
            raise StepError(f"each needs a list, but '{self._over and self._over.text}' {holds} {shown}.")
        rows = Rows(values)
        items = (
            Item(value, so_far.origins, (*so_far.position, index), (*so_far.rows, (rows, index)), None, so_far.sources)
            for index, value in enumerate(values)
        )
        if levels == 1:
            yield _Lot(len(values), items)
            return
        for item in items:
            if item.value is not None:
                yield from self._elements(item.value, item, job, levels - 1)
