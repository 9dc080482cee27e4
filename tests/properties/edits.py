"""A random series of edits, kills and resumes of one stored run, held to the rules in `edits_oracle.py`.

From tests/: python -m properties.edits 5000, or with --show the story of each series, from --first on.
"""

import argparse
import ast
import asyncio
import re
import sqlite3
import sys
import tempfile
from collections import Counter
from contextlib import closing
from copy import deepcopy
from itertools import count
from pathlib import Path
from random import Random
from typing import Any

from flowgraph import Flow, RunError, SetupError, StoreError
from flowgraph.durable.refusals import EditError
from properties.edits_oracle import Broken, Call, Effects, FreshRun, Yes, check_approvals, may_be_built_on
from properties.edits_outline import Author, number_in, walk
from properties.edits_world import TASK, Entry, World, tokens_in

_CUTS = ("failure", "cancel", "kill", "full disk")


def _sql(store: Path, statement: str) -> list[Any]:
    with closing(sqlite3.connect(store, isolation_level=None)) as connection:
        return connection.execute(statement).fetchall()


class Series:
    def __init__(self, seed: int, folder: Path) -> None:
        self.tally: Counter[str] = Counter()
        self.story: list[str] = []
        self._random = Random(seed)
        self._author = Author(Random(seed))
        self._stores = (folder / f"{number}.db" for number in count())
        self._store = next(self._stores)
        self._world = World()
        self._outlines = [self._author.flow()]
        self._calls: list[Call] = []
        self._yeses: list[Yes] = []
        self._effects = Effects(self._calls, self._yeses)
        self._pending: list[Any] = []
        self._concurrency = self._random.choice([1, 2, 16])
        # What has been edited since the run last was wholly up to date: "nothing", "free work" or "anything".
        self._edited = "nothing"
        self._unedited_since = 0  # as a time in the ledger
        self._is_complete = False
        self._to_redo: list[str] = []

    async def play(self) -> None:
        random = self._random
        for _ in range(random.randint(4, 8)):
            for _ in range(random.choice([0, 1, 1, 1, 2]) if self._calls else 0):
                self._edit()
            await self._get_through(self._options(), random.choice(_CUTS) if random.random() < 0.3 else None)
            if self._pending and random.random() < 0.5:
                await self._get_through({"answers": self._answers(1)}, None)
            if self._is_complete and self._to_redo and random.random() < 0.4:
                await self._apply_what_was_kept()
        self._world.is_mended = True
        for _ in range(60):
            if await self._get_through({"answers": self._answers(1)}, None) in ("completed", "stopped"):
                await self._get_through({}, None)
                self.tally.update({"series": 1, "effects redone": self._effects.redone})
                return
        raise Broken("there is no way forward", "the run never ends")

    async def _apply_what_was_kept(self) -> None:
        """The command line's hint names `to_redo`, and says that the edits will then apply."""
        self.tally["hints followed"] += 1
        ending = await self._call({"redo": self._to_redo}, None)
        if isinstance(ending, EditError) or (ending == "completed" and self._to_redo):
            raise Broken("the hint for what was kept does not work", ending)

    def _edit(self) -> None:
        if len(self._outlines) > 1 and self._random.random() < 0.15:
            self._outlines.pop()
            how, self._edited = "take back", "anything"
            self.story.append("edit: take the last back")
        else:
            self._outlines.append(outline := deepcopy(self._outlines[-1]))
            how, part = self._author.edit(outline)
            self.story.append(f"edit: {how} {part.name}")
            effects = [entry.part for entry in self._world.ledger if entry.is_effect]
            is_free = how in ("code", "constant", "prompt", "items") and self._is_complete
            is_free = is_free and not any(may_be_built_on(effect, part, outline) for effect in effects)
            if how != "comment":
                self._edited = "free work" if is_free and self._edited != "anything" else "anything"
        self.tally[f"edit: {how}"] += 1

    def _options(self) -> dict[str, Any]:
        random, options = self._random, {}
        if self._calls and random.random() < 0.15:
            options["retry_failed"], self._edited = True, "anything"
        if self._calls and random.random() < 0.1:
            options["keep"] = True
        ran = {entry.part.name for entry in self._world.ledger if entry.made and not entry.around}
        effects = [
            part.name
            for part, around in walk(self._outlines[-1])
            if part.name in ran
            or (part.kind in ("function", "tool") and not any(outer.kind in ("starter", "plan") for outer in around))
        ]
        if self._calls and effects and random.random() < 0.1:
            options["redo"] = [random.choice(effects)]
        return options | {"answers": self._answers(0.7)}

    def _answers(self, share: float) -> dict[str, bool]:
        random = self._random
        return {request.id: random.random() < 0.93 for request in self._pending if random.random() < share}

    async def _get_through(self, options: dict[str, Any], cut: str | None) -> str:
        """Make the call. If it is refused, take one of the ways offered, which must get past that error."""
        refusals = []
        while isinstance(ending := await self._call(options, cut), EditError):
            if str(ending) in refusals:
                raise Broken("there is no way forward", ending)
            refusals.append(str(ending))
            options = {name: value for name, value in options.items() if name != "answers"}
            if "keep=True" in str(ending) and self._random.random() < 0.5:
                options["keep"] = True
            else:
                offered = ast.literal_eval(re.search(r"redo=(\[.*?\])", str(ending))[1])
                options["redo"] = [*options.get("redo", ()), *offered]
        return ending

    async def _call(self, options: dict[str, Any], cut: str | None) -> str | EditError:
        world, outline = self._world, self._outlines[-1]
        world.call, start = len(self._calls), len(world.ledger)
        self._calls.append(call := Call(outline, options, redo=set(map(number_in, options.get("redo", ())))))
        call.follows_an_answer = any(earlier.options.get("answers") for earlier in self._calls)
        for request in self._pending:
            if options.get("answers", {}).get(request.id):
                self._yeses.append(Yes(number_in(request.tool or request.step), tokens_in(request.input), start))
        self._pending = []
        flow = world.build(outline)
        self.story.append(f"call {world.call}: {world.source_of(outline)}\n    {options}, cut: {cut}")
        result, error, was_cut = await self._run(flow, options, cut)
        entries = world.ledger[start:]
        refusal = error.cause if error and isinstance(error.cause, EditError) else None
        call.status = "refused" if isinstance(error, SetupError) else result.status if result else cut
        self.story.append(f"    {call.status} {error or ''} kept={result and result.kept} ran={_names(entries)}")
        self.tally.update(["calls", f"ended: {call.status}", *[f"cut: {cut}"] * was_cut])
        if was_cut and cut in ("kill", "full disk"):
            used = {token for entry in entries for token in entry.given}
            for entry in entries:
                entry.in_doubt = used.isdisjoint(entry.made)
        self._judge(call, entries, result, refusal)
        if error and not (refusal or was_cut or "The code is wrong" in str(error) or "outage" in str(error)):
            raise Broken("the call failed for no reason", error)
        self._to_redo = result.to_redo if result else []
        self._pending = result.pending if result and not error else []
        return refusal or call.status

    def _judge(self, call: Call, entries: list[Entry], result: Any, refusal: EditError | None) -> None:
        world = self._world
        for entry in entries:
            self._effects.check(entry)
        if call.status == "refused" and entries:
            raise Broken("a refused call spent something", *entries)
        if refusal and call.status != "refused":
            self.tally[f"stopped on the way: {refusal.trouble}"] += 1
        if self._edited == "nothing" or (self._edited == "free work" and "keep" not in call.options):
            self.tally[f"calls after an edit to {self._edited}"] += 1
            if refusal or (result and result.kept):
                raise Broken(f"an edit to {self._edited} was refused or kept", refusal or result.kept)
        if self._edited == "nothing":
            self._check_nothing_repeats(entries)
        if result:
            self._effects.confirm(tokens_in([shown.get("output") for shown in result.trace["steps"]]))
            check_approvals(result.trace, self._yeses)
            self.tally["calls that kept something"] += bool(result.kept)
        self._is_complete = call.status == "completed"
        if self._is_complete:
            FreshRun(world, result.trace, result.kept, "retry_failed" in call.options).check(
                call.outline, result.output
            )
            if not result.kept:
                self._edited, self._unedited_since = "nothing", len(world.ledger)
        elif self._edited == "free work":
            self._edited = "anything"

    def _check_nothing_repeats(self, entries: list[Entry]) -> None:
        if entries and self._is_complete:
            raise Broken("an unedited resume repeated work", *entries)
        done = set()
        for entry in self._world.ledger[self._unedited_since :]:
            if (entry.identity, entry.turn) in done:
                raise Broken("an unedited resume repeated work", entry)
            if entry.has_finished:
                done.add((entry.identity, entry.turn))

    async def _run(self, flow: Flow, options: dict[str, Any], cut: str | None) -> tuple[Any, RunError | None, bool]:
        """The result if the caller got one, the error, and whether the cut came before the end."""
        world, store, moments, has_struck = self._world, self._store, self._random.randrange(10), False

        def at_each_moment(starting: bool) -> None:
            nonlocal moments, has_struck
            moments -= 1
            if moments >= 0 or has_struck or cut in (None, "full disk") or (cut == "failure" and not starting):
                return
            has_struck = True
            if cut == "failure":
                raise OSError("An outage.")
            if cut == "kill":  # the series goes on with a copy of all that has been committed
                self._store, world.is_dead = next(self._stores), True
                _sql(store, f"VACUUM INTO '{self._store}'")
            running.cancel()

        world.at_each_moment = at_each_moment
        if is_full := cut == "full disk" and store.exists():
            full = (
                f"(SELECT count(*) FROM records) >= {_sql(store, 'SELECT count(*) FROM records')[0][0] + moments // 2}"
            )
            _sql(store, f"CREATE TRIGGER cut BEFORE INSERT ON records WHEN {full} BEGIN SELECT RAISE(FAIL, 'cut'); END")
        running = asyncio.create_task(
            flow.arun(TASK, store=store, run_id="x", concurrency=self._concurrency, **options)
        )
        try:
            return await running, None, has_struck
        except RunError as error:
            errors = [error, *(shown.get("error") for shown in error.result.trace["steps"])]
            has_struck |= is_full and "cannot be used: cut" in str(errors)
            return None if world.is_dead else error.result, error, has_struck
        except asyncio.CancelledError:
            return None, None, True
        except StoreError:
            if not is_full:
                raise
            return None, None, True
        finally:
            world.is_dead = False
            if is_full:
                _sql(store, "DROP TRIGGER cut")


def _names(entries: list[Entry]) -> str:
    return " ".join(f"{e.part.name}{list(e.lane.values()) or ''}{'' if e.made else '!'}" for e in entries)


def play(seed: int) -> Series:
    """Raises `Broken`, with the story of the series as a note."""
    with tempfile.TemporaryDirectory() as folder:
        series = Series(seed, Path(folder))
        try:
            asyncio.run(series.play())
        except Exception as error:
            error.add_note("\n".join([f"Seed {seed}:", *series.story]))
            raise
    return series


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("series", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--show", action="store_true", help="tell the story of each series that breaks a rule")
    arguments = parser.parse_args()
    tally: Counter[str] = Counter()
    broken: Counter[str] = Counter()
    for seed in range(arguments.first, arguments.first + arguments.series):
        try:
            tally += play(seed).tally
        except Exception as error:
            broken[getattr(error, "rule", type(error).__name__)] += 1
            print(f"seed {seed}: {error!r:.200}", *error.__notes__[-1:] * arguments.show, sep="\n", flush=True)
    print(*(f"{number:>9,} {what}" for what, number in sorted(tally.items())), sep="\n")
    print(f"Broken: {dict(broken) or 'nothing'}")
    sys.exit(bool(broken))


if __name__ == "__main__":
    main()
