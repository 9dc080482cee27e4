"""The rules of docs/edits.md, judged from the ledger and from a call's result, with none of flowgraph's code."""

from dataclasses import dataclass, field
from typing import Any

from properties.edits_outline import WHOLE, WITH_CODE, Part, number_in, walk
from properties.edits_world import TASK, Entry, World, choice_of, tokens_in


class Broken(AssertionError):
    def __init__(self, rule: str, *about: Any) -> None:
        super().__init__(f"{rule}: {', '.join(map(_briefly, about))}")
        self.rule = rule


def _briefly(thing: Any) -> str:
    return f"{thing.part.name}{thing.lane} in call {thing.call}" if isinstance(thing, Entry) else str(thing)


@dataclass
class Yes:
    number: int  # of the approval or the tool
    shown: list[str]
    time: int
    is_spent: bool = False


@dataclass
class Call:
    """What the user asked for, and what came of it."""

    outline: list[Part]
    options: dict[str, Any]
    status: str = ""
    follows_an_answer: bool = False
    redo: set[int] = field(default_factory=set)


class Effects:
    """Reads the ledger in order, and holds each effect to the rules on repeats, approvals and keys."""

    def __init__(self, calls: list[Call], yeses: list[Yes]) -> None:
        self._calls, self._yeses = calls, yeses
        self._finished: dict[tuple, Entry] = {}
        self._unfinished: dict[tuple, Entry] = {}
        self._owners: dict[str, tuple] = {}
        self.redone = 0

    def confirm(self, tokens: list[str]) -> None:
        """An effect that was in doubt after a kill turns out to have been stored, once its output is seen again."""
        for entry in list(self._unfinished.values()):
            if entry.is_effect and not set(entry.made).isdisjoint(tokens):
                self._finished[entry.identity] = self._unfinished.pop(entry.identity)

    def check(self, entry: Entry) -> None:
        self.confirm(entry.given)
        if entry.part.kind == "agent":
            return
        if entry.is_effect and self._owners.setdefault(entry.key, entry.identity) != entry.identity:
            raise Broken("two effects have one key", entry)
        if entry.part.kind == "tool" and entry.part.option:
            self._spend_yes(entry)
        earlier, tried = self._finished.get(entry.identity), self._unfinished.pop(entry.identity, None)
        if earlier and earlier.is_effect and entry.is_effect and _is_recognisable(earlier, entry):
            self._check_repeat(earlier, entry)
        if tried and tried.is_effect and entry.is_effect and _keeps_key(tried, entry):
            may_be_redone = tried.made and self._was_named(tried, entry)  # it was in doubt, and may have been stored
            if tried.key != entry.key and not may_be_redone:
                raise Broken("an unfinished effect got a new key", tried, entry)
        if entry.has_finished:
            self._finished[entry.identity] = entry
        else:
            self._unfinished[entry.identity] = entry
            if entry.made and not entry.is_effect:  # the store may have let this take the place of the effect
                self._finished.pop(entry.identity, None)

    def _check_repeat(self, earlier: Entry, entry: Entry) -> None:
        if _versions(earlier) == _versions(entry) and not self._was_named(earlier, entry):
            raise Broken("an effect was repeated", earlier, entry)
        self.redone += 1
        if entry.key == earlier.key:
            raise Broken("a redone effect has its old key", earlier, entry)
        for gate in _gates_before(entry, self._calls[entry.call].outline):
            if not any(yes.number == gate.number and yes.time > earlier.time for yes in self._yeses):
                raise Broken("one yes served for an effect twice", earlier, entry, gate.name)

    def _spend_yes(self, entry: Entry) -> None:
        fitting = (yes for yes in self._yeses if (yes.number, yes.shown) == (entry.part.number, entry.given))
        if not (yes := next((yes for yes in fitting if not yes.is_spent), None)):
            raise Broken("a tool ran without a yes of its own", entry)
        yes.is_spent = entry.has_finished

    def _was_named(self, earlier: Entry, entry: Entry) -> bool:
        """By this call, or by one that could not get to the effect because its approvals had to be given again."""
        names = {part.number for part in (*entry.around, entry.part)}
        for call in self._calls[earlier.call + 1 : entry.call]:
            was_cut = call.status not in ("completed", "refused", "paused")
            if call.redo & names and (call.status == "paused" or (was_cut and call.follows_an_answer)):
                return True
        return bool(self._calls[entry.call].redo & names)


def _versions(entry: Entry) -> list[int]:
    """A function's version also covers the effects in the runs that it starts."""
    return [part.version for part in (*entry.around, entry.part) if part.kind in WITH_CODE]


def _is_recognisable(earlier: Entry, entry: Entry) -> bool:
    """A step with another name and other code is a new step to anyone who reads the two flows."""
    return earlier.part.name == entry.part.name or earlier.part.code == entry.part.code


def _keeps_key(tried: Entry, entry: Entry) -> bool:
    """A key goes by names and by the values of items, and inside a run that code starts by that run's flow and task."""
    if tried.part.version != entry.part.version:
        return False
    names = [[part.name for part in (*one.around, one.part) if part.kind != "try"] for one in (tried, entry)]
    kinds = [part.kind for part in entry.around]
    is_in_started_run = "starter" in kinds or "plan" in kinds or kinds.count("agent") > 1
    has_worded_item = "chain" in kinds or any(part.before[0].option for part in entry.around if part.kind == "each")
    return names[0] == names[1] and not (is_in_started_run or has_worded_item)


def _gates_before(entry: Entry, outline: list[Part]) -> list[Part]:
    """The approvals that come before it in the sequences that it lies in, and would have stopped it."""
    gates = []
    sequences = [outline, *(arm for part in entry.around for arm in part.arms)]
    for part in (*entry.around, entry.part):
        for sequence in (sequence for sequence in sequences if part in sequence):
            before = sequence[: sequence.index(part)]
            gates += [other for other in before if other.kind == "approval" and not other.option]
    return gates


def check_approvals(trace: dict[str, Any], yeses: list[Yes]) -> None:
    for shown in trace["steps"]:
        if shown["kind"] == "approval" and shown["status"] == "completed":
            output, number = shown["output"], number_in(shown["name"])
            is_yes = any(entry["approved"] for entry in shown["log"])
            if is_yes and not any((yes.number, yes.shown) == (number, tokens_in(output)) for yes in yeses):
                raise Broken("a value passed under an approval of something else", shown["name"])


class _Failed(Exception):
    pass


class FreshRun:
    """Goes through the outline as a fresh run would, and takes each step's output from the call's trace.

    That output must have been made by the step as it is now, from the input that it has now, unless `kept` names it.
    Values are lists of tokens.
    """

    def __init__(self, world: World, trace: dict[str, Any], kept: list[str], retry_failed: bool) -> None:
        self._world, self._retry_failed = world, retry_failed
        self._kept = set(map(number_in, kept))
        self._outputs: dict[tuple, list[str]] = {}
        self._current = {TASK}
        for shown in trace["steps"]:
            if shown["status"] == "completed" and shown["kind"] != "approval":
                self._current.update(tokens := tokens_in(shown.get("output")))
                if tokens and shown["kind"] != "flow":
                    self._outputs[number_in(shown["name"]), *self._lane_of(tokens[0])] = tokens

    def _lane_of(self, token: str) -> list[tuple]:
        maker = self._world.makers[token]
        blocks = [part.number for part in maker.around if part.kind in ("each", "chain", "loop")]
        return [(number, maker.lane[number]) for number in blocks]

    def check(self, outline: list[Part], output: Any) -> None:
        try:
            expected = self._sequence(outline, [TASK], ())
        except _Failed as failed:
            raise Broken("a call completed though a step failed", failed) from None
        if expected != tokens_in(output):
            raise Broken("the output is not that of the last step", expected, output)

    def _sequence(self, parts: list[Part], value: list[str], lane: tuple) -> list[str]:
        for part in parts:
            value = self._part(part, self._sequence(part.before, value, lane), lane)
        return value

    def _part(self, part: Part, value: list[str], lane: tuple) -> list[str]:
        match part.kind:
            case "approval":
                return value
            case "flow":
                return self._sequence(part.inner, value, lane)
            case "side":
                return [token for arm in part.arms for token in self._sequence(arm, value, lane)]
            case "route":
                return self._sequence(part.arms[min(int(choice_of(value[0])[1]), len(part.arms) - 1)], value, lane)
            case "try":
                try:
                    return self._sequence(part.arms[0], value, lane)
                except _Failed:
                    return self._sequence(part.arms[1], value, lane)
            case "loop":
                for number in range(2):
                    value = self._sequence(part.inner, value, (*lane, (part.number, number)))
                    if choice_of(value[0]) == "k0":
                        break
                return value
            case "each" | "chain":
                items = value[1:]
                for arm in part.arms:
                    items = [token for item in items for token in self._item(part, arm, item, lane)]
                return self._step(part.after[0], items + value, lane)
        return self._step(part, value, lane)

    def _item(self, each: Part, arm: list[Part], item: str, lane: tuple) -> list[str]:
        try:
            return self._sequence(arm, [item], (*lane, (each.number, self._world.lanes[item][each.number])))
        except _Failed:
            if not each.option:
                raise
            return []

    def _step(self, part: Part, value: list[str], lane: tuple) -> list[str]:
        now = {inner.number: inner for inner, _ in walk([part])}
        if (output := self._outputs.get((part.number, *lane))) is None:
            self._check_failure(part, now, value, lane)
            raise _Failed(part.name)
        maker = self._world.makers[output[0]]
        if part.number in self._kept:
            return output
        if part.kind in ("function", "starter"):
            # A function is known by its own code, so only one that ran in this call is held to the flow that it ran.
            if (maker.part.revision, maker.given) != (part.revision, value):
                raise Broken("a stale output is not in kept", maker)
            if part.kind == "starter" and maker.call == self._world.call:
                self._sequence(part.inner, value, lane)
        else:
            self._check_conversation(maker, now, value)
        return output

    def _check_conversation(self, last: Entry, now: dict[int, Part], value: list[str]) -> None:
        """Follow the answer back through every reply and tool result, to what the step saw of the flow."""
        pending, seen, is_excused = [last], set(), False
        for entry in pending:
            if any(part.number in self._kept for part in (*entry.around, entry.part) if part.number in now):
                is_excused = True
                continue
            if entry.part.revision != now[entry.part.number].revision:
                raise Broken("a stale reply or tool result is not in kept", entry)
            for token in entry.given:
                maker = self._world.makers.get(token)
                if maker and maker.part.number in now and self._lane_of(token) == self._lane_of(last.made[0]):
                    pending += [maker] * (token not in seen)
                elif token not in self._current:
                    raise Broken("an agent that saw a stale value is not in kept", entry)
                seen.add(token)
        if not (is_excused or seen.issuperset(value)):
            raise Broken("an agent that never saw its input is not in kept", last)

    def _check_failure(self, part: Part, now: dict[int, Part], value: list[str], lane: tuple) -> None:
        if not self._kept.isdisjoint(now):
            return
        for entry in self._world.ledger:
            if entry.raised and entry.part.number in now and entry.lane.items() >= set(lane):
                is_same = entry.part.revision == now[entry.part.number].revision
                is_retried = not self._retry_failed or entry.call == self._world.call
                if is_same and is_retried and (part.kind in WHOLE or entry.given == value):
                    return
        raise Broken("a step has no output, and has not failed as it is now", part.name, lane)


def may_be_built_on(effect: Part, edited: Part, outline: list[Part]) -> bool:
    """False only where it is plain from the text: the effect comes first, or is in a lane beside the edited step."""
    order = [part.number for part, _ in walk(outline)]
    around = {part.number: [*outer, part] for part, outer in walk(outline)}
    if effect.number not in around:
        return True
    shared = [part for part in around[effect.number] if part in around[edited.number]]
    if effect.number == edited.number or any(part.kind in (*WHOLE, "loop") for part in shared):
        return True
    if shared and shared[-1].kind == "side":
        first = {part.number for part, _ in walk(shared[-1].arms[0])}
        if (effect.number in first) != (edited.number in first):
            return False
    return order.index(effect.number) > order.index(edited.number)
