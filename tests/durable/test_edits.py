"""An example of each rule in docs/edits.md, through each interface. tests/properties/test_edits.py mixes them."""

import json
import shlex
import threading
from functools import partial
from itertools import count
from pathlib import Path

import pytest

from flowgraph import (
    Agent,
    AgentRearrange,
    Approval,
    Context,
    Flow,
    PhasedFanOutWorkflow,
    RunError,
    SetupError,
    StoreError,
    Swarm,
    step,
    tool,
)
from flowgraph.testing import ScriptedModel, call_tool, handoff


class Shop:
    """Steps that note what they do. Each argument that a method takes stands for an edit to the step that it gives."""

    def __init__(self):
        self.quoted, self.paid, self.keys = [], [], []
        self.out_of_order = set()
        self._wordings = count(1)
        self.model = ScriptedModel(self._reply)

    def quote(self, rate=1):
        def quote(order, rate):
            self.quoted.append(order)
            return (order["amount"] if isinstance(order, dict) else order) * rate

        return step(partial(quote, rate=rate), pure=True)

    def pay(self, fee=0, **marks):
        def pay(amount: int, context: Context, fee):
            """Pay an amount."""
            self.keys.append(context.key)
            if amount in self.out_of_order:
                raise OSError("The bank is closed.")
            self.paid.append(amount + fee)
            return f"paid {amount + fee}"

        return step(partial(pay, fee=fee), **marks)

    def flow(self, text="quote -> pay", rate=1, fee=0, **marks):
        def report(receipt):
            if "report" in self.out_of_order:
                raise OSError("The printer is jammed.")
            return f"{receipt}!"

        steps = [self.quote(rate), self.pay(fee, **marks), step(report, pure=True), Approval("review")]
        return Flow(text, steps)

    def clerk(self, prompt="Be fair.", name="clerk", **marks):
        return Agent(name=name, system_prompt=prompt, model=self.model, tools=[tool(self.pay(), **marks)])

    def _reply(self, request):
        """A clerk never asks for the same amount twice."""
        if request.agent == "desk":
            return handoff("clerk")
        if request.agent == "lead":
            work = {"id": "settle", "agent": "clerk", "prompt": "{task}"}
            return {"phases": [{"title": "Pay", "steps": [work]}]} if request.schema else "Settled."
        if request.messages[-1]["role"] != "tool":
            return call_tool(request.tools[0].name, amount=next(self._wordings))
        return request.messages[-1]["content"]


@pytest.fixture
def shop():
    return Shop()


def refusal(call, *arguments, **options):
    with pytest.raises(SetupError) as refused:
        call(*arguments, **options)
    return str(refused.value)


# A finished effect is never done again, unless redo names it or its version changes.


def test_an_edit_that_reaches_an_effect_stops_the_call_before_anything_is_spent(shop, stored):
    shop.flow().run(10, **stored)
    message = refusal(shop.flow(rate=2).run, 10, **stored)
    assert all(part in message for part in ("'pay'", "'quote'", "redo=['pay']", "keep=True", "pure=True"))
    assert (shop.quoted, shop.paid) == ([10], [10])


@pytest.mark.parametrize(
    ("marks", "options", "output", "kept", "paid"),
    [
        ({}, {"keep": True}, "paid 10", ["quote"], [10]),
        ({}, {"redo": ["pay"]}, "paid 20", [], [10, 20]),
        ({"pure": True}, {}, "paid 20", [], [10, 20]),
        ({"version": 2}, {}, "paid 20", [], [10, 20]),
    ],
)
def test_each_way_forward(shop, stored, marks, options, output, kept, paid):
    shop.flow().run(10, **stored)
    result = shop.flow(rate=2, **marks).run(10, **stored, **options)
    assert (result.output, result.kept, shop.paid) == (output, kept, paid)


def test_redo_covers_only_what_is_stale_and_holds_for_one_call(shop, stored):
    shop.flow().run(10, **stored)
    shop.flow().run(10, redo=["pay"], **stored)
    assert shop.paid == [10]
    shop.flow(fee=1).run(10, redo=["pay"], **stored)
    refusal(shop.flow(fee=2).run, 10, **stored)
    assert shop.paid == [10, 11]


def test_a_misspelt_redo_is_an_error(shop, stored):
    shop.flow().run(10, **stored)
    with pytest.raises(ValueError, match="Did you mean 'pay'"):
        shop.flow(fee=1).run(10, redo=["pya"], **stored)


def test_redo_asks_for_approval_again_and_is_remembered_until_the_answer(shop, stored):
    text = "quote -> review -> pay"
    shop.flow(text).run(10, **stored)
    shop.flow(text).run(10, answers={"review": True}, **stored)
    edited = shop.flow(text, fee=1)
    assert (edited.run(10, redo=["pay"], **stored).status, shop.paid) == ("paused", [10])
    assert edited.run(10, answers={"review": True}, **stored).output == "paid 11"


def test_edited_work_that_no_effect_was_built_on_is_done_again(shop, stored):
    text = "pay, (quote -> report)"
    shop.flow(text).run(10, **stored)
    result = shop.flow(text, rate=3).run(10, **stored)
    assert (result.output, result.kept, shop.paid) == (["paid 10", "30!"], [], [10])


def test_a_redo_that_is_cut_short_does_not_let_the_next_call_repeat_the_effect(shop, stored):
    Flow("clerk", [shop.clerk()]).run("Refund it.", **stored)
    edited = Flow("clerk", [shop.clerk("Be kind.")])
    stream = edited.stream("Refund it.", redo=["pay"], max_calls=0, **stored)
    with pytest.raises(RunError):
        list(stream)
    assert edited.run("Refund it.", **stored).kept == ["clerk"]
    assert shop.paid == [1]


def test_an_effect_whose_item_was_replaced_by_a_redo_that_failed_needs_redo_again(shop, stored):
    def flow(rate):
        return Flow("quote -> split -> each(split) { pay }", {**steps, "quote": shop.quote(rate)})

    steps = {"split": step(lambda amount: [amount], pure=True), "pay": shop.pay()}
    flow(1).run(10, **stored)
    shop.out_of_order = {20}
    with pytest.raises(RunError, match="closed"):
        flow(2).run(10, redo=["pay"], **stored)
    shop.out_of_order = set()
    assert "redo=['pay']" in refusal(flow(2).run, 10, **stored)
    with pytest.raises(RunError, match="with another input") as stopped:
        flow(2).run(10, keep=True, **stored)
    assert "keep=True" not in str(stopped.value)
    assert (flow(2).run(10, redo=["pay"], **stored).output, shop.paid) == (["paid 20"], [10, 20])


# A call that has something to finish keeps the effects and answers, and all that they were built on.


def test_a_failed_run_keeps_what_its_effect_was_built_on(shop, stored):
    shop.out_of_order = {"report"}
    with pytest.raises(RunError, match="jammed"):
        shop.flow("quote -> pay -> report").run(10, **stored)
    shop.out_of_order = set()
    result = shop.flow("quote -> pay -> report", rate=2, fee=1).resume("x", stored["store"])
    assert (result.output, result.kept, shop.paid) == ("paid 10!", ["pay", "quote"], [10])


def test_an_answer_keeps_what_the_person_saw_and_the_edit_applies_from_there_on(shop, stored):
    text = "quote -> review -> pay"
    shop.flow(text).run(10, **stored)
    result = shop.flow(text, rate=2, fee=1).resume("x", stored["store"], {"review": True})
    assert (result.output, result.kept) == ("paid 11", ["quote"])


def test_a_prompt_that_is_edited_during_a_pause_does_not_refund_twice(shop, stored):
    Flow("clerk -> review", [shop.clerk(), Approval("review")]).run("Refund it.", **stored)
    edited = Flow("clerk -> review", [shop.clerk("Be kind."), Approval("review")])
    result = edited.resume("x", stored["store"], {"review": True})
    assert (result.output, result.kept, shop.paid, len(shop.model.requests)) == ("paid 1", ["clerk"], [1], 2)


def test_a_function_that_finished_on_kept_work_is_named_from_then_on(shop, stored):
    def flow(fee):
        inner = shop.flow("pay -> review", fee=fee)
        return Flow("settle", {"settle": lambda order: inner.run(order).output})

    flow(0).run(10, **stored)
    assert flow(1).run(10, answers={"review": True}, **stored).kept == ["pay"]
    assert (flow(1).run(10, **stored).kept, shop.paid) == (["settle"], [10])


def test_mending_a_step_for_one_item_does_not_repeat_the_others(shop, stored):
    shop.out_of_order = {20}
    with pytest.raises(RunError, match="closed"):
        shop.flow("each(task) { pay }").run([10, 20], concurrency=1, **stored)
    shop.out_of_order = set()
    result = shop.flow("each(task) { pay }", fee=1).resume("x", stored["store"])
    assert (result.output, result.kept, shop.paid) == (["paid 10", "paid 21"], ["pay"], [10, 21])


# In any other call, whatever reaches or moves a finished effect stops it.


def test_retry_failed_stops_at_an_effect_that_was_built_on_the_failure(shop, stored):
    flow = shop.flow("try { report } else { pass } -> pay")
    shop.out_of_order = {"report"}
    flow.run(10, **stored)
    assert "redo=['pay']" in refusal(flow.run, 10, retry_failed=True, **stored)
    assert (flow.run(10, retry_failed=True, keep=True, **stored).kept, shop.paid) == (["report"], [10])


@pytest.mark.parametrize("moved", ["quote -> try { pay } else { pass }", "quote -> settle: pay", "loop(max=1) { pay }"])
def test_an_effect_that_has_moved_stops_the_call_and_can_be_kept(shop, stored, moved):
    shop.flow().run(10, **stored)
    assert "keep=True" in refusal(shop.flow(moved).run, 10, **stored)
    result = shop.flow(moved).run(10, keep=True, **stored)
    assert (result.output, len(result.kept), shop.paid) == ("paid 10", 1, [10])


def test_an_effect_that_was_deleted_is_still_known_when_it_comes_back_elsewhere(shop, stored):
    shop.flow().run(10, **stored)
    shop.flow("quote").run(10, **stored)
    refusal(shop.flow("quote -> settle: pay").run, 10, **stored)
    assert shop.paid == [10]


def test_a_renamed_agent_keeps_its_replies_with_its_tool_calls(shop, stored):
    Flow("clerk", [shop.clerk()]).run("Refund it.", **stored)
    renamed = Flow("teller", [shop.clerk(name="teller")])
    refusal(renamed.run, "Refund it.", **stored)
    assert renamed.run("Refund it.", keep=True, **stored).output == "paid 1"
    assert (shop.paid, len(shop.model.requests)) == ([1], 2)


@pytest.mark.parametrize("version", [None, 2])
def test_a_renamed_tool_is_still_a_finished_effect(shop, stored, version):
    def flow(name):
        return Flow("clerk", [shop.clerk().replace(tools=[tool(shop.pay(version=version), name=name)])])

    flow("pay").run("Refund it.", **stored)
    assert "redo=['pay']" in refusal(flow("refund").run, "Refund it.", **stored)
    assert shop.paid == [1]


# Context.key, and what counts as an edit.


def test_the_key_is_the_same_after_an_edit_and_new_after_a_redo(shop, stored):
    shop.out_of_order = {10}
    with pytest.raises(RunError, match="closed"):
        shop.flow().run(10, **stored)
    shop.flow("quote -> try { pay } else { pass }", rate=2, fee=1).run(10, **stored)
    shop.flow(rate=3).run(10, redo=["pay"], **stored)
    failed, edited, redone = shop.keys
    assert failed == edited != redone


def test_a_tool_call_that_is_redone_in_other_words_has_a_new_key(shop, stored):
    for prompt in ("Be fair.", "Be kind.", "Be quick."):
        Flow("clerk", [shop.clerk(prompt)]).run("Refund it.", redo=["pay"], **stored)
    assert (shop.paid, len(set(shop.keys))) == ([1, 2, 3], 3)


def test_a_constant_is_an_edit_to_a_pure_step_and_is_only_reported_for_an_effect(stored):
    def flow(limit):
        return Flow("look, act", {"look": step(lambda: limit, pure=True), "act": lambda: limit})

    flow(1).run(**stored)
    result = flow(2).run(**stored)
    assert (result.output, result.kept) == ([2, 1], ["act"])
    assert flow(2).run(redo=["act"], **stored).output == [2, 2]


def test_an_effect_that_is_redone_for_a_constant_needs_its_approval_again(stored):
    def flow(limit):
        return Flow("review -> act", {"review": Approval("review"), "act": lambda: limit})

    flow(1).run(**stored)
    flow(1).run(answers={"review": True}, **stored)
    assert flow(2).run(redo=["act"], **stored).status == "paused"
    assert flow(2).run(answers={"review": True}, **stored).output == 2


def test_a_constant_counts_inside_an_agent_that_is_a_tool(stored):
    def flow(limit):
        def reply(request):
            last = request.messages[-1]
            if last["role"] == "tool":
                return last["content"]
            return call_tool("helper", request="How much?") if request.agent == "boss" else call_tool("look")

        model = ScriptedModel(reply)
        helper = Agent(name="helper", model=model, tools=[tool(lambda: limit, name="look", pure=True)])
        return Flow("boss", [Agent(name="boss", model=model, tools=[helper])])

    assert [flow(limit).run(**stored).output for limit in (1, 2)] == ["1", "2"]


# An effect whose output cannot be stored.


@pytest.fixture
def locking(shop):
    def lock(order):
        shop.paid.append(order)
        return threading.Lock()

    return Flow("lock -> show", {"lock": lock, "show": step(lambda value: f"got {value}", pure=True)})


def test_the_store_knows_of_an_effect_whose_output_it_cannot_hold(shop, locking, stored):
    with pytest.raises(RunError, match="will not repeat it") as failed:
        locking.run(1, **stored)
    assert isinstance(failed.value.cause, StoreError)
    assert "could not be stored" in refusal(locking.run, 1, **stored)
    assert (locking.run(1, keep=True, **stored).output, shop.paid) == ("got None", [1])


def test_such_an_effect_can_be_mended_and_redone(shop, locking, stored):
    with pytest.raises(RunError):
        locking.run(1, **stored)
    mended = Flow("lock", {"lock": lambda order: "locked"})
    assert mended.run(1, redo=["lock"], **stored).output == "locked"


def test_a_batch_stops_at_the_first_output_that_cannot_be_stored(shop, locking, stored):
    with pytest.raises(RunError, match="The batch has stopped"):
        locking.map(range(200), concurrency=1, **stored)
    assert shop.paid == [0]


# Batches.


def test_a_batch_is_refused_as_a_whole_and_new_rows_are_not_something_to_finish(shop, stored):
    shop.flow().map([10, 20], **stored)
    refusal(shop.flow(rate=2).map, [5, 10, 20], **stored)
    assert (sorted(shop.quoted), sorted(shop.paid)) == ([10, 20], [10, 20])
    results = shop.flow(rate=2).map([5, 10, 20], keep=True, **stored)
    assert [(r.output, r.kept) for r in results] == [("paid 10", []), ("paid 10", ["quote"]), ("paid 20", ["quote"])]


def test_one_failed_row_gives_the_whole_batch_something_to_finish(shop, stored):
    shop.out_of_order = {20}
    assert [result.status for result in shop.flow().map([10, 20], **stored)] == ["completed", "failed"]
    shop.out_of_order = set()
    results = shop.flow(fee=1).map([10, 20], **stored)
    assert ([(r.output, r.kept) for r in results], shop.paid) == ([("paid 10", ["pay"]), ("paid 21", [])], [10, 21])


def test_with_a_key_a_changed_row_is_an_edit_and_not_a_new_row(shop, stored):
    def rows(amount, day):
        return [{"id": 7, "amount": amount, "updated_at": day}]

    flow = shop.flow()
    flow.map(rows(10, "Monday"), key="id", **stored)
    refusal(flow.map, rows(10, "Tuesday"), key="id", **stored)
    flow.map(rows(10, "Tuesday"), key="id", redo=["pay"], **stored)
    assert shop.paid == [10], "the amount is the same, so the payment is not stale"
    flow.map(rows(15, "Friday"), key="id", redo=["pay"], **stored)
    assert shop.paid == [10, 15]


# Streams and patterns.


def test_a_stream_is_refused_before_its_first_event(shop, stored):
    shop.flow().run(10, **stored)
    refusal(next, shop.flow(rate=2).stream(10, **stored))
    *_, end = shop.flow(rate=2).stream(10, keep=True, **stored)
    assert (end.result.kept, shop.paid) == (["quote"], [10])


def rearrange(shop, clerk):
    return AgentRearrange([clerk], "clerk", output_type="final", verbose=False)


def swarm(shop, clerk):
    return Swarm([Agent(name="desk", model=shop.model), clerk])


def phased(shop, clerk):
    return PhasedFanOutWorkflow(lead_agent=Agent(name="lead", model=shop.model), agents=[clerk])


@pytest.mark.parametrize("pattern", [rearrange, swarm, phased])
def test_patterns_keep_the_same_rules(shop, stored, pattern):
    pattern(shop, shop.clerk()).run("Refund it.", **stored)
    asked = len(shop.model.requests)
    edited = pattern(shop, shop.clerk("Be kind."))
    with pytest.raises(RunError, match=r"redo=\['pay'\]"):
        edited.run("Refund it.", **stored)
    edited.resume("x", stored["store"], keep=True)
    assert (shop.paid, len(shop.model.requests)) == ([1], asked + 1), (
        "only the reply after the payment is asked for again"
    )
    edited.run("Refund it.", redo=["pay"], **stored)
    assert shop.paid == [1, 2]


# Workflow files and the command line.

TILL = """
    def quote(order):
        return int(order["amount"] if isinstance(order, dict) else order) * {rate}

    def pay(amount):
        {remark}
        with open("paid.txt", "a") as file:
            print(amount, file=file)
        return f"paid {{amount}}"
"""


@pytest.fixture
def till(write, monkeypatch):
    """Writes the workflow and its code, as it is after an edit."""
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # an edit within one second may leave the file's size the same

    def till(rate=1, remark="", flow="quote -> pay", pay=""):
        write("till.py", TILL.format(rate=rate, remark=remark))
        steps = f"{{quote: {{use: 'till:quote', pure: true}}, pay: {{use: 'till:pay', {pay}}}, review: approval}}"
        return write("till.yaml", f"flow: {flow}\nsteps: {steps}")

    return till


@pytest.fixture
def command(spawn):
    """Each in a process of its own, which imports the code as it is now."""

    def command(*arguments):
        process = spawn(*arguments)
        out, err = process.communicate(timeout=120)
        return process.returncode, out.strip(), err

    return command


def paid():
    return Path("paid.txt").read_text().split()


def hint_in(said):
    (line,) = (line for line in said.splitlines() if line.strip().startswith("flowgraph ") and "--redo" in line)
    return shlex.split(line)[1:]


def test_a_workflow_file_can_mark_a_step_pure_or_give_it_a_version(till, stored):
    Flow.load(till()).run(10, **stored)
    wrapped = "quote -> try { pay } else { pass }"
    refusal(Flow.load(till(flow=wrapped)).run, 10, **stored)
    Flow.load(till(flow=wrapped, pay="pure: true")).run(10, **stored)
    assert paid() == ["10"]
    Flow.load(till(pay="version: 2")).run(10, **stored)
    assert paid() == ["10", "10"]


def test_the_command_line_names_its_own_flags_and_its_hint_works_as_pasted(till, command):
    assert command("run", till(), "10", "--run-id", "x")[:2] == (0, "paid 10")
    till(remark="# A comment is no edit.")
    assert command("resume", "x")[:2] == (0, "paid 10")
    till(rate=2)
    status, _, said = command("resume", "x")
    assert status != 0
    assert all(offer in said for offer in ("--redo pay", "--keep", "pure: true")), said
    status, out, said = command("resume", "x", "--keep")
    assert (status, out, paid(), "'quote'" in said) == (0, "paid 10", ["10"], True)
    assert (command(*hint_in(said))[:2], paid()) == ((0, "paid 20"), ["10", "20"])


def test_the_hint_also_names_an_effect_that_the_call_itself_built_on_what_it_kept(till, command):
    command("run", till(flow="quote -> review -> pay"), "10", "--run-id", "x", "--no-ask")
    till(rate=2, flow="quote -> review -> pay")
    _, out, said = command("resume", "x", "--approve", "review")
    assert out == "paid 10"
    command(*hint_in(said), "--no-ask")
    assert command("resume", "x", "--approve", "review")[:2] == (0, "paid 20")


def test_a_batch_with_a_key_on_the_command_line(till, write, cli):
    def run(rows, *flags):
        tasks = write("orders.csv", f"id,amount\n{rows}")
        return cli("run", "till.yaml", "--tasks", tasks, "--key", "id", "--run-id", "b", "-o", "out.jsonl", *flags)

    till()
    assert run("1,10").status == 0
    refused = run("1,15\n2,20")
    assert (refused.status != 0, "--redo pay" in refused.err, paid()) == (True, True, ["10"])
    kept = run("1,15\n2,20", "--keep")
    rows = map(json.loads, Path("out.jsonl").read_text().splitlines())
    assert {(row["task"]["id"], row["output"]) for row in rows} >= {("1", "paid 10"), ("2", "paid 20")}
    assert (cli(*hint_in(kept.err)).status, paid()) == (0, ["10", "20", "15"])


# New names.


def test_an_effect_with_a_new_name_and_new_code_is_not_repeated_unless_redo_names_it(shop, stored):
    def settle(amount):
        shop.paid.append(amount)

    shop.flow().run(10, **stored)
    edited = Flow("quote -> settle", [shop.quote(), settle])
    assert "'pay'" in refusal(edited.run, 10, **stored)
    for options in ({"keep": True}, {}):
        with pytest.raises(RunError, match=r"redo=\['pay'\]"):
            edited.run(10, **options, **stored)
    assert shop.paid == [10]
    edited.run(10, redo=["pay"], **stored)
    edited.run(10, **stored)
    assert shop.paid == [10, 10]


@pytest.mark.parametrize("kind", ["agent", "function"])
def test_a_renamed_step_that_an_effect_was_built_on_keeps_its_output(kind, stored):
    drafts, sent = (f"draft {number}" for number in count(1)), []

    def write():
        return next(drafts)

    def send(text):
        sent.append(text)

    def mailing(name):
        writer = Agent(name=name, model=ScriptedModel(lambda _: write())) if kind == "agent" else step(write, pure=True)
        return Flow(f"{name} -> send", {name: writer, "send": send})

    mailing("writer").run("news", **stored)
    result = mailing("author").run("news", keep=True, **stored)
    assert (result.outputs["author"], sent, next(drafts)) == ("draft 1", ["draft 1"], "draft 2")
    assert "author" in result.kept
