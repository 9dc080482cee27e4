"""The retry loop, the shared hold after a 429, and RateLimit, on virtual time."""

import asyncio
import copy
import pickle
import threading
from contextlib import suppress
from itertools import pairwise

import looptime
import pytest

from flowgraph.models import InvalidReply, Model, ModelError, RateLimit, Reply, Request, call_model
from flowgraph.runtime.usage import Usage
from model_calls import VERDICT, Caller, acall

GOOD = '{"approved": true, "reason": ""}'


def now():
    return asyncio.get_running_loop().time()


def on_virtual_time(main):
    with asyncio.Runner(loop_factory=looptime.new_event_loop) as runner:
        return runner.run(main)


class Fake(Model):
    """Each entry is a text, an error, or a function of the model and the request that gives one. The last repeats."""

    name = "fake"

    def __init__(self, *script, latency=0.0, tokens=15):
        self.script, self.latency, self.tokens = script, latency, tokens
        self.requests, self.asked, self.served = [], [], []
        self.running = self.most_running = 0

    async def complete(self, request, on_token):
        entry = self.script[min(len(self.asked), len(self.script) - 1)]
        self.requests.append(request)
        self.asked.append(now())
        entry = entry(self, request) if callable(entry) else entry
        if isinstance(entry, BaseException):
            await asyncio.sleep(0.01)
            raise entry
        self.served.append(now())
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        await asyncio.sleep(self.latency)
        self.running -= 1
        message = entry if isinstance(entry, dict) else {"role": "assistant", "content": entry}
        return Reply(message, Usage(1, 1, self.tokens - 1))


def busy(retry_after=None):
    return ModelError("slow down", retryable=True, status=429, retry_after=retry_after)


async def fan_out(model, items, at_once=16, **options):
    slots = asyncio.Semaphore(at_once)

    async def one(item):
        async with slots:
            return (await acall(model, str(item), **options))[1]

    return await asyncio.gather(*map(one, range(items)), return_exceptions=True)


def test_back_off_grows_and_is_jittered():
    def waits():
        model = Fake(ModelError("down", retryable=True, status=503))
        with pytest.raises(ModelError, match=r"^fake: down \(after 5 attempts\)$"):
            on_virtual_time(acall(model, retries=4))
        return [later - earlier for earlier, later in pairwise(model.asked)]

    first = waits()
    assert first == sorted(first)
    assert first[-1] > 4 * first[0] > 0
    assert first != waits()


def test_json_that_breaks_the_schema_is_asked_again_with_the_error():
    model, caller = Fake('{"approved": "yes"}', GOOD), Caller()
    assert on_virtual_time(acall(model, schema=VERDICT, caller=caller))[1]["approved"] is True
    _, shown, correction = model.requests[1].messages
    assert shown["content"] == '{"approved": "yes"}'
    assert "$.approved: 'yes' is not of type 'boolean'" in correction["content"]
    assert [type(error) for error in caller.errors] == [InvalidReply]


@pytest.mark.parametrize(("repairs", "attempts"), [(None, 3), (0, 2), (4, 6)])
def test_asking_again_comes_out_of_retries_unless_it_has_its_own_count(repairs, attempts):
    model = Fake(ModelError("down", retryable=True), "no JSON here")
    with pytest.raises(ModelError, match="fake: invalid reply: it holds no JSON") as raised:
        on_virtual_time(acall(model, schema=VERDICT, repairs=repairs))
    assert len(model.asked) == attempts
    assert isinstance(raised.value.__cause__, InvalidReply)


def test_a_rejected_reply_has_each_of_its_tool_calls_answered():
    calls = [{"id": name, "type": "function", "function": {"name": "f", "arguments": "{}"}} for name in "ab"]
    model = Fake({"role": "assistant", "content": None, "tool_calls": calls}, "fine")

    def accept(reply):
        if reply.tool_calls:
            raise InvalidReply("no tools now")

    on_virtual_time(call_model(model, Request([]), Caller(), retries=1, accept=accept))
    assert [message.get("tool_call_id") for message in model.requests[1].messages] == [None, "a", "b"]


@pytest.mark.parametrize("retries", [0, 2])
@pytest.mark.parametrize("retry_after", [None, 7])
def test_a_lone_call_that_always_gets_429_is_tried_retries_more_times(retries, retry_after):
    model = Fake("an earlier success", busy(retry_after))

    async def main():
        await acall(model)
        await acall(model, retries=retries)

    with pytest.raises(ModelError, match="slow down"):
        on_virtual_time(main())
    assert len(model.asked) == 1 + retries + 1
    assert all(later - earlier >= (retry_after or 0.5) for earlier, later in pairwise(model.asked[1:]))


def test_a_fan_out_that_always_gets_429_ends_with_no_extra_attempts():
    model = Fake(busy())
    assert all(isinstance(result, ModelError) for result in on_virtual_time(fan_out(model, 30)))
    assert len(model.asked) == 30 * 3


def test_one_item_that_always_gets_429_fails_alone():
    model = Fake(lambda _, request: busy(1) if request.messages[0]["content"] == "3" else "ok", latency=1)
    results = on_virtual_time(fan_out(model, 200))
    assert [item for item, result in enumerate(results) if result != "ok"] == [3]


@pytest.mark.parametrize("latency", [0, 0.5, 20])
@pytest.mark.parametrize("retry_after", [None, 1])
@pytest.mark.parametrize(
    "is_full",
    [
        lambda model: model.running >= 2,
        lambda model: sum(at > now() - 1 for at in model.served) >= 3,
        lambda model: sum(at // 60 == now() // 60 for at in model.served) >= 25,
    ],
    ids=["2 at once", "3 a second", "25 a minute"],
)
def test_every_item_of_a_wide_fan_out_finishes(is_full, retry_after, latency):
    model = Fake(lambda model, _: busy(retry_after) if is_full(model) else "ok", latency=latency)
    assert on_virtual_time(fan_out(model, 120, at_once=40)) == ["ok"] * 120
    assert len(model.asked) < 120 * 4


def test_all_calls_hold_off_then_run_fewer_at_once_and_recover_while_other_models_carry_on():
    model, other = Fake(busy(10), "ok", latency=1), Fake("ok")

    async def main():
        first = asyncio.create_task(acall(model))
        await asyncio.sleep(1)
        await asyncio.gather(first, acall(other), fan_out(model, 400))

    on_virtual_time(main())
    assert other.asked == [1]
    assert model.asked[1] >= 10
    assert sum(at < 11 for at in model.served) == 1
    assert model.most_running == 16


class Stop(BaseException):
    pass


@pytest.mark.parametrize("where", ["attempt", "wait"])
def test_a_call_that_the_run_stops_holds_nothing_afterwards(where):
    async def stop(*_, **__):
        raise Stop

    model, limit, caller = Fake(busy(2), "ok"), RateLimit(rpm=3), Caller()
    setattr(caller, where, stop)

    async def main():
        with suppress(ModelError):
            await acall(model, retries=0, rate_limit=limit)
        with pytest.raises(Stop):
            await acall(model, caller=caller, rate_limit=limit)
        await acall(model, rate_limit=limit)

    on_virtual_time(main())
    assert model.served[0] < 3


def most_in_a_minute(times):
    return max(sum(start <= at < start + 59.999 for at in times) for start in times)


def test_rpm_holds_across_models_and_copies_and_counts_retries():
    limit = RateLimit(rpm=10)
    one, two = Fake(ModelError("down", retryable=True), "ok", latency=3), Fake("ok")

    async def main():
        await asyncio.gather(fan_out(one, 20, rate_limit=limit), fan_out(two, 19, rate_limit=copy.deepcopy(limit)))

    for _ in range(2):  # the second loop's clock starts again from 0
        on_virtual_time(main())
        assert most_in_a_minute(one.asked + two.asked) == 10
        assert max(one.asked + two.asked) < 4 * 60
        one.asked, two.asked = [], []


def test_rpm_holds_when_a_429_has_delayed_calls_that_had_their_turn():
    model = Fake(busy(100), "ok")

    async def main():
        limit = RateLimit(rpm=5)
        first = asyncio.create_task(acall(model, rate_limit=limit))
        await asyncio.sleep(1)
        await asyncio.gather(first, fan_out(model, 20, rate_limit=limit))

    on_virtual_time(main())
    assert most_in_a_minute(model.asked) == 5


@pytest.mark.parametrize(("tokens", "calls"), [(1000, 5), (100, 50)])
def test_tpm_counts_what_calls_really_use(tokens, calls):
    model = Fake("ok", tokens=tokens, latency=1)
    on_virtual_time(fan_out(model, 120, rate_limit=RateLimit(tpm=5000)))
    assert calls * 0.8 <= most_in_a_minute(model.asked) <= calls


def test_a_call_larger_than_tpm_still_goes():
    model = Fake("ok", tokens=500)
    assert on_virtual_time(fan_out(model, 3, rate_limit=RateLimit(tpm=100))) == ["ok"] * 3
    assert most_in_a_minute(model.asked) == 1


def test_one_limit_holds_across_threads():
    class Impatient(Caller):
        async def wait(self, waiting, *, queued=False):
            assert queued
            raise Stop

    limit, model = RateLimit(rpm=100), Fake("ok")

    def work():
        asyncio.run(fan_out(model, 50, rate_limit=limit, caller=Impatient()))

    threads = [threading.Thread(target=work) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(model.asked) == 100


def test_a_used_model_and_limit_can_be_pickled():
    model, limit = Fake("ok"), RateLimit(rpm=1)
    on_virtual_time(acall(model, rate_limit=limit))
    model.requests.clear()
    assert pickle.loads(pickle.dumps(limit)).rpm == 1
    assert pickle.loads(pickle.dumps(vars(model))).keys() == vars(model).keys()


@pytest.mark.parametrize("limits", [{}, {"rpm": 0}, {"tpm": -1}, {"rpm": "5"}, {"rpm": True}, {"rpm": float("nan")}])
def test_a_senseless_limit_is_refused(limits):
    with pytest.raises(ValueError, match=r"rpm|tpm"):
        RateLimit(**limits)
