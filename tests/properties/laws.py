"""The properties of one flow. Each raises `AssertionError`; `Trial` runs the flow only as often as they need."""

import asyncio
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from flowgraph import Result, RunError
from flowgraph.testing import run_in_virtual_time
from flowgraph.testing.cases import gist
from properties.interpreter import Interpreter

PLENTY = 100_000  # slots, and virtual seconds


@dataclass
class Seen:
    result: Result
    calls: list
    requests: list
    concurrency: int

    @cached_property
    def counted(self):
        return Counter((call.name, call.given) for call in self.calls)


class Trial:
    """`plain` is the flow as written with a slot for everything; `tuned` is optimized, at another pace and limit."""

    def __init__(self, case, concurrency, pace):
        self.case, self.concurrency, self.pace = case, concurrency, pace
        self.rig = case.build()

    def run(self, pace, concurrency, **options):
        rig = self.rig
        rig.pace, rig.calls, rig.model.requests = pace, [], []

        async def to_the_end():
            try:
                result = await rig.flow.arun(self.case.task, concurrency=concurrency, timeout=PLENTY, **options)
            except RunError as error:
                result = error.result
            await asyncio.sleep(0)
            assert asyncio.all_tasks() == {asyncio.current_task()}, "a task outlived its run"
            return result

        return Seen(run_in_virtual_time(to_the_end()), rig.calls, rig.model.requests, concurrency)

    @cached_property
    def meaning(self):
        return Interpreter(self.case, pace=1)

    @cached_property
    def plain(self):
        return self.run(1, PLENTY, optimize=False)

    @cached_property
    def tuned(self):
        return self.run(self.pace, self.concurrency)


def has_nothing(value):
    return value is None or (isinstance(value, list) and all(map(has_nothing, value)))


def agrees_with_the_interpreter(trial):
    meaning = trial.meaning
    expected = Counter((made.name, made.given) for made in meaning.made)
    for seen in (trial.plain, trial.tuned):
        result = seen.result
        assert result.status == ("completed" if meaning.root.ok else "failed"), result.error
        if not meaning.root.ok:
            continue
        assert seen.counted == expected, (sorted(seen.counted - expected)[:1], sorted(expected - seen.counted)[:1])
        assert gist(result.output) == meaning.root.output
        assert Counter(f.step for f in result.failures) == Counter(failure.step for failure, _ in meaning.caught)
        for name, value in (outputs := meaning.outputs).items():
            # A step that ran for no item may be left out.
            assert has_nothing(value) or gist(result.outputs[name]) == value, name
        assert result.outputs.keys() <= outputs.keys()


def the_optimizer_changes_no_request_or_output(trial):
    plain, tuned = trial.plain, trial.tuned
    assert plain.result.status == tuned.result.status
    if plain.result.status == "completed":
        assert sent(plain) == sent(tuned)
        assert plain.counted == tuned.counted
        assert (plain.result.output, plain.result.outputs) == (tuned.result.output, tuned.result.outputs)
        assert plain.result.failures == tuned.result.failures


def sent(seen):
    return Counter((r.agent, r.step, r.path, repr(r.messages)) for r in seen.requests)


def nothing_runs_twice(trial):
    expected = Counter((made.name, made.given) for made in trial.meaning.made)
    assert not trial.plain.counted - expected
    # In a run that fails, the optimizer may have started pure steps that follow the failure.
    extra = {name for name, _ in trial.tuned.counted - expected}
    assert not any(trial.meaning.root.ok or trial.case.specs[name.removesuffix("_tool")].effects for name in extra)


def nothing_runs_early(trial):
    for seen in (trial.plain, trial.tuned):
        # Two nodes may make equal calls. Then the last to begin and the first to end stand for both.
        began, ended = {}, {}
        for call in seen.calls:
            began[call.name, call.given] = call.began
            ended[call.name, call.given] = min(call.ended, ended.get((call.name, call.given), call.ended))
        made_once = Counter((made.name, made.given) for made in trial.meaning.made)
        for made in trial.meaning.made:
            key = (made.name, made.given)
            if key not in began or (made_once[key] > 1 and not trial.meaning.root.ok):
                continue
            for earlier in made.after:
                if seen is trial.plain or made.has_effects or earlier.has_effects or crosses_a_decision(earlier, made):
                    assert ended.get((earlier.name, earlier.given), 1e9) < began[key], f"{made.name} < {earlier.name}"


def crosses_a_decision(earlier, later):
    return any(block.kind in ("route", "loop", "swarm") for block in {*earlier.within} - {*later.within})


def nothing_waits_longer_than_it_must(trial):
    if trial.meaning.root.ok:
        assert trial.plain.result.seconds == trial.meaning.seconds
        if (trial.pace, trial.concurrency) == (1, PLENTY):
            assert trial.tuned.result.seconds <= trial.meaning.seconds


def concurrency_is_never_passed(trial):
    calls = trial.tuned.calls
    changes = sorted([*((call.began, 1) for call in calls), *((call.ended, -1) for call in calls)])
    assert max(accumulate(change for _, change in changes), default=0) <= trial.concurrency


def every_run_ends(trial):
    for seen in (trial.plain, trial.tuned):
        assert seen.result.status in ("completed", "failed"), seen.result.error
        assert seen.result.seconds < PLENTY
        assert all(call.ended is not None for call in seen.calls)


def calls_stay_within_bounds(trial):
    bounds = trial.rig.flow.bounds
    for seen in (trial.plain, trial.tuned):
        assert seen.result.usage.calls == len(seen.requests) <= bounds.max_calls
        assert seen.result.status != "completed" or bounds.min_calls <= len(seen.requests)


def max_calls_is_exact(trial):
    needed = sum(made.is_model for made in trial.meaning.made)
    allowed = max(0, needed - trial.pace % 3 * (1 + needed // 4))
    seen = trial.run(trial.pace, trial.concurrency, max_calls=allowed)
    assert len(seen.requests) <= allowed
    assert seen.result.status == ("completed" if trial.meaning.root.ok and allowed == needed else "failed")


LAWS = [
    agrees_with_the_interpreter,
    the_optimizer_changes_no_request_or_output,
    nothing_runs_twice,
    nothing_runs_early,
    nothing_waits_longer_than_it_must,
    concurrency_is_never_passed,
    every_run_ends,
    calls_stay_within_bounds,
    max_calls_is_exact,
]
