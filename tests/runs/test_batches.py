"""`map` and `imap`: what they take when, and how a stored batch is carried on."""

import asyncio
import gc
import os
import sqlite3
import time
import weakref
from itertools import count, islice

import pytest

from flowgraph import Agent, Approval, Flow, RunError, StoreError, step
from flowgraph.testing import ScriptedModel
from store.support import asked, output_of, prune, python, sql, stored_run

PNG = b"\x89PNG\r\n\x1a\n"


async def double(number):
    return 2 * number


def test_imap_takes_tasks_only_as_there_is_room():
    taken = []
    tasks = (taken.append(number) or number for number in count())
    results = Flow("double", [double]).imap(tasks, concurrency=4)
    assert taken == []
    assert [result.output for result in islice(results, 50)] == list(range(0, 100, 2))
    time.sleep(0.1)
    assert len(taken) < 80
    results.close()


def test_results_come_in_order_and_a_slow_task_holds_back_only_so_many():
    started = []

    async def work(number):
        started.append(number)
        if number == 0:
            while len(started) <= 500:
                await asyncio.sleep(0.01)
            await asyncio.sleep(0.5)
        return len(started)

    outputs = [result.output for result in Flow("work", [work]).imap(range(3000))]
    assert len(outputs) == 3000 and 500 < outputs[0] < 1100


def test_imap_keeps_no_result_that_it_has_given(store):
    given, alive = [], 0
    for number, result in enumerate(Flow("double", [double]).imap(iter(range(600)), store=store)):
        given.append(weakref.ref(result.frame.run))
        if number == 500:
            gc.collect()
            alive = sum(reference() is not None for reference in given)
    assert 0 < alive < 100


def test_tasks_are_read_on_the_callers_thread():
    rows = sqlite3.connect(":memory:").execute("SELECT 1 UNION SELECT 2")  # refuses every other thread
    assert [result.output for result in Flow("double", [double]).imap(number for (number,) in rows)] == [2, 4]


def test_aimap_takes_an_async_iterable_and_starts_a_task_before_the_next_arrives():
    async def main():
        seen = asyncio.Event()

        async def tasks():
            yield 1
            await seen.wait()
            yield 2

        async def note(number):
            seen.set()
            return number

        return [result.output async for result in Flow("note", [note]).aimap(tasks())]

    assert asyncio.run(asyncio.wait_for(main(), 30)) == [1, 2]


def test_an_error_in_the_tasks_comes_after_the_results_before_it():
    def tasks():
        yield from (1, 2)
        raise OSError("the cursor is gone")

    outputs = []
    with pytest.raises(OSError, match="cursor"):
        outputs += (result.output for result in Flow("double", [double]).imap(tasks()))
    assert outputs == [2, 4]


def test_imap_inside_a_step_joins_the_run_even_with_one_slot():
    inner = Flow("a", [Agent(name="a", model=ScriptedModel("ok"))])
    flow = Flow("all", {"all": lambda: [result.output for result in inner.imap(iter("xyz"))]})
    result = flow.run(concurrency=1)
    assert (result.output, result.usage.calls) == (["ok"] * 3, 3)


def test_a_lazy_batch_is_carried_on_by_calling_it_again(stored):
    ran = []
    flow = Flow("note", {"note": lambda task: ran.append(task) or task})
    tasks = ["a", "b", "a"] * 40
    list(flow.imap(iter(tasks[:60]), **stored))
    assert [result.output for result in flow.imap(iter(tasks), **stored)] == tasks
    assert sorted(ran) == sorted(tasks)
    assert [result.output for result in flow.resume("x", stored["store"])] == tasks


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
def test_the_hint_after_an_interrupted_map_works_as_pasted(store):
    code = """
        import asyncio, os, signal, sys
        from flowgraph import Flow
        signal.signal(signal.SIGINT, signal.default_int_handler)
        ran, is_first = [], [True]
        async def work(number):
            if number == 10 and is_first: os.kill(os.getpid(), signal.SIGINT)
            if number >= 10 and is_first: await asyncio.sleep(600)
            ran.append(number)
            return number
        flow = Flow("work", [work])
        try: flow.map(range(40), store=sys.argv[1], concurrency=1, progress=True)
        except KeyboardInterrupt as interrupt: (hint,) = interrupt.__notes__
        is_first.clear()
        results = eval("flow." + hint.partition("To carry on: ")[2])
        print([result.output for result in results] == sorted(ran) == list(range(40)))
    """
    output, progress = python(code, store).communicate(timeout=120)
    assert output == "True\n", progress
    assert "10 of 40 tasks" in progress


def test_resume_answers_a_batchs_requests_by_id(stored):
    flow = Flow("ok -> double", [Approval("ok"), double])
    first, second = (result.pending[0].id for result in flow.map([1, 2], **stored))
    results = flow.resume("x", stored["store"], {second: True})
    assert [(result.status, result.output) for result in results] == [("paused", None), ("completed", 4)]
    assert [result.output for result in flow.resume("x", stored["store"], {first: True})] == [2, 4]


def test_a_task_is_known_by_its_images_too(stored, tmp_path):
    model = ScriptedModel()
    flow = Flow("a", [Agent(name="a", model=model)])
    images = [tmp_path / f"{name}.png" for name in "abc"]
    for image in images:
        image.write_bytes(PNG + image.name.encode())
    flow.map(["Read it."] * 2, images_by_task=images[1:], **stored)
    asked(model)
    flow.map(["Read it."] * 3, images_by_task=images, **stored)
    assert asked(model) == ["a"]
    assert len(flow.resume("x", stored["store"])) == 3
    assert asked(model) == []


@pytest.mark.parametrize(
    ("tasks", "key", "message"),
    [
        ([{"id": 1}, {"id": 1, "note": "again"}], "id", "index 1 has the key 1, as an earlier one does"),
        ([{"id": 1}, {"ID": 2}], "id", "index 1 has no field 'id'"),
        ([{"id": ""}], "id", "empty key"),
        (["a", "A"], str.lower, 'index 1 has the key "a"'),
    ],
)
def test_a_key_that_does_not_tell_the_tasks_apart_is_refused_before_any_runs(tasks, key, message, stored):
    ran = []
    with pytest.raises(ValueError, match=message):
        Flow("note", {"note": ran.append}).map(tasks, key=key, **stored)
    assert ran == []


def test_a_batch_keeps_the_key_that_it_began_with(store):
    ran = []
    flow = Flow("note", {"note": step(lambda task: ran.append(task["seen"]), pure=True)})
    flow.map([{"id": 1, "seen": "Monday"}], store=store, run_id="keyed", key="id")
    (again,) = flow.map([{"id": 1, "seen": "Friday"}], store=store, run_id="keyed")
    assert stored_run(store, "keyed")["runs"][0]["run_id"] == again.run_id
    assert sql(store, "SELECT count(*) FROM runs") == [(1,)]
    flow.map([{"id": 1, "seen": "Sunday"}], store=store, run_id="whole")
    with pytest.raises(StoreError, match="began with no key"):
        flow.map([{"id": 1, "seen": "Sunday"}], store=store, run_id="whole", key="id")
    assert ran == ["Monday", "Friday", "Sunday"]


def test_a_batch_is_pruned_whole_or_not_at_all(store):
    paid = []
    steps = {"ok": Approval("ok"), "pay": lambda task: paid.append(task)}
    flow = Flow("route(task) { big => ok; else => pass } -> pay", steps)
    flow.map(["a", "big", "b"], store=store, run_id="waits")
    flow.map(["c", "d"], store=store, run_id="done")
    assert prune(store) == 2
    flow.resume("waits", store, {"ok": True})
    assert sorted(paid) == ["a", "b", "big", "c", "d"]
    assert prune(store) == 3
    assert [sql(store, f"SELECT count(*) FROM {table}") for table in ("runs", "batches", "events")] == [[(0,)]] * 3


def test_a_batch_stops_when_its_store_fails(stored):
    paid = []
    flow = Flow("pay", {"pay": paid.append})
    flow.run("first", store=stored["store"])
    sql(stored["store"], "CREATE TRIGGER full BEFORE INSERT ON records BEGIN SELECT RAISE(FAIL, 'full'); END")
    with pytest.raises(RunError, match="The batch has stopped"):
        flow.map(range(200), concurrency=4, **stored)
    assert len(paid) <= 1 + 4


@pytest.mark.skipif(os.name != "posix", reason="needs resource limits")
def test_a_stored_batch_holds_no_file_for_each_task(store):
    code = """
        import asyncio, resource, sys
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        from flowgraph import Flow
        async def wait(task): await asyncio.sleep(0.5)
        print({result.status for result in Flow("wait", [wait]).map(range(300), concurrency=300, store=sys.argv[1])})
    """
    assert output_of(python(code, store)) == "{'completed'}"


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="reads Linux's count of memory")
def test_the_commands_memory_does_not_grow_with_the_batch(write):
    write("work.py", "async def work(row):\n    return row\n")
    write("flow.yaml", 'flow: work\nsteps: {work: {use: "work:work", pure: true}}\n')
    code = """
        import sys
        from flowgraph.cli import main
        try: main(sys.argv[1:])
        finally: print("\\npeak", open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
    """

    def peaks(rows):
        write("rows.txt", "".join(f"{number}\n" for number in range(rows)))
        commands = [["run", "flow.yaml", "--tasks", "rows.txt", "-o", "out.csv", "-q"], ["show", "last"], ["runs"]]
        return [int(output_of(python(code, *command)).split()[-1]) for command in commands]

    for small, large in zip(peaks(500), peaks(8000), strict=True):
        assert large - small < 15_000  # KB, where holding each row's run would take 100,000


@pytest.fixture
def paying():
    paid = []

    def pay(row):
        paid.append(row["id"])

    return Flow("pay", [pay]), paid


def test_the_order_of_a_rows_fields_does_not_make_it_a_new_task(paying, stored):
    flow, paid = paying
    flow.map([{"id": 1, "to": {"bank": "x", "account": 7}}], **stored)
    [result] = flow.map([{"to": {"account": 7, "bank": "x"}, "id": 1}], **stored)
    assert (result.status, paid) == ("completed", [1])


@pytest.mark.parametrize("other", [lambda row: row["email"], lambda row: row.get("id") + 1, lambda row: row["uuid"]])
def test_a_batch_refuses_a_key_function_that_names_its_tasks_differently(other, paying, stored):
    flow, paid = paying
    flow.map([{"id": 1, "email": "a"}], key=lambda row: row["id"], **stored)
    rows = [{"id": 1, "email": "a", "uuid": "u"}]
    with pytest.raises(StoreError, match="another function as its key"):
        flow.map(rows, key=other, **stored)
    flow.map([*rows, {"id": 2}], key=lambda row: row.get("id"), keep=True, **stored)
    assert paid == [1, 2]


def test_a_misspelt_key_can_be_mended(paying, stored):
    flow, paid = paying
    with pytest.raises(ValueError, match="Did you mean 'id'"):
        list(flow.imap(iter([{"id": 1}]), key="idd", **stored))
    assert (len(list(flow.imap(iter([{"id": 1}]), key="id", **stored))), paid) == (1, [1])


def test_a_single_run_cannot_take_a_batchs_id(paying, stored):
    flow, paid = paying
    flow.map([{"id": 1}], **stored)
    with pytest.raises(StoreError, match="A batch has the id"):
        flow.run({"id": 1}, **stored)
    assert (len(flow.resume(stored["run_id"], stored["store"])), paid) == (1, [1])


def test_a_batch_is_not_resumed_without_an_image_that_one_task_had(stored):
    flow = Flow("a", [Agent(name="a", model=ScriptedModel("seen"))])
    flow.map(["one", "two"], images_by_task=["https://example.com/a.png", "https://example.com/b.png?sig=1"], **stored)
    with pytest.raises(StoreError, match="had an image that was not stored"):
        flow.resume(stored["run_id"], stored["store"])


def test_resume_uses_the_store_in_the_flows_defaults(paying, store):
    flow, paid = paying
    flow.defaults["store"] = store
    assert (flow.resume(flow.run({"id": 1}).run_id).status, paid) == ("completed", [1])


def test_a_run_pauses_when_the_first_of_two_chained_fan_outs_does(stored):
    flow = Flow(
        "each(task) { ok -> double } -> each(double) { again: double }", [Approval("ok"), step(double, pure=True)]
    )
    assert flow.run([1, 2], **stored).status == "paused"
