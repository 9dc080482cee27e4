"""A real two-node cluster on loopback, and the same behaviour under both executors."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass

import psutil
import pytest
import ray
from pydantic import BaseModel, TypeAdapter
from ray.cluster_utils import Cluster

from flowgraph import Agent, Context, Flow, LimitError, RunError, ToolError, step, tool
from flowgraph.integrations.ray.cluster import on_loopback
from flowgraph.testing import ScriptedModel, call_tool
from provider import SMALL_MODEL


@pytest.fixture(scope="module")
def cluster():
    # Not pytest's folder, whose path is too long for Ray's sockets.
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch, on_loopback():
        patch.setenv("RAY_TMPDIR", folder)
        patch.setenv("RAY_AUTH_MODE", "disabled")  # or Ray would write a token to the home folder
        patch.setattr(sys, "excepthook", sys.excepthook)
        nodes = Cluster(enable_token_auth=False)
        ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # workers cannot import a test module
        try:
            nodes.add_node(node_ip_address="127.0.0.1", include_dashboard=False, num_cpus=1)
            nodes.add_node(node_ip_address="127.0.0.1", num_cpus=1, num_gpus=1)
            patch.setenv("RAY_ADDRESS", nodes.address)
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()


@pytest.fixture(params=["threads", "ray"])
def executor(request):
    if request.param == "ray":
        request.getfixturevalue("cluster")
    return request.param


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def record(log, line):
    with log.open("a") as file:
        print(line, file=file)


@dataclass
class Point:
    x: int


class Refused(Exception):
    def __init__(self, who, code):
        super().__init__(f"{who} said {code}")
        self.code = code
        self.connection = threading.Lock()


class Sold(Exception):
    def __init__(self, thing):
        super().__init__(f"{thing} is sold")
        self.thing = thing


def test_results(executor):
    async def point(number):
        return Point(number)

    def total(*, point, task, context: Context):
        return sum(p.x for p in point), task, context.deps, context.run_id

    result = Flow("each(task) { point } -> total", [point, total]).run([1, 2], executor=executor, deps="d", run_id="r")
    assert result.outputs["point"] == [Point(1), Point(2)]
    assert result.output == (3, [1, 2], "d", "r")


def test_a_scripts_own_classes_are_left_as_they_were(executor):
    class Report(BaseModel):
        point: Point

    def report(number):
        return Report(point=TypeAdapter(Point).validate_python({"x": number}))

    before = dict(vars(Point)), dict(vars(Report))
    assert Flow("report", [report]).run(1, executor=executor).output == Report(point=Point(1))
    assert (dict(vars(Point)), dict(vars(Report))) == before


def test_streams(executor):
    writer = Agent(name="writer", model=ScriptedModel("two words"))
    events = Flow("writer -> size", {"writer": writer, "size": len}).stream("go", executor=executor)
    assert [(event.type, event.text or event.output) for event in events] == [
        ("step_start", None), ("token", "two "), ("token", "words"), ("step_end", "two words"),
        ("step_start", None), ("step_end", 9), ("run_end", None),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (lambda: KeyError("k"), "KeyError: 'k'"),
        (lambda: Refused("bank", 7), "Refused: bank said 7"),
        (lambda: Sold("tea"), "Sold: tea is sold"),
        (lambda: SystemExit(3), "SystemExit: 3"),
    ],
)
def test_errors_keep_their_type(executor, error, text):
    def fail():
        raise error()

    with pytest.raises(RunError) as failed:
        Flow("fail", [fail]).run(executor=executor)
    assert str(failed.value) == f"Step 'fail' failed: {text}"
    assert type(failed.value.cause) is type(error())
    for field in ("thing", "code"):
        assert getattr(failed.value.cause, field, None) == getattr(error(), field, None)


def test_a_skipped_item(executor):
    result = Flow("each(task, on_error=skip) { int }", [int]).run(["1", "x", "3"], executor=executor)
    assert (result.output, [failure.item for failure in result.failures]) == ([1, None, 3], ["x"])


def test_tools(executor):
    driver = os.getpid()

    def where(kind: str):
        if kind != "fine":
            raise {"told": ToolError, "hidden": KeyError}[kind]("the reason")
        return "threads" if os.getpid() == driver else "ray"

    calls = call_tool("where", kind="fine") + call_tool("where", kind="told") + call_tool("where", kind="hidden")
    model = ScriptedModel([calls, "done"])
    Agent(name="a", model=model, tools=[where]).run("go", executor=executor)
    told = [message["content"] for message in model.requests[1].messages[-3:]]
    assert told == [executor, "Error: the reason", "Error: The tool raised KeyError."]


def test_an_agent_that_a_function_calls_is_under_the_limits(executor):
    agent = Agent(name="a", model=ScriptedModel())

    @step(driver=True)
    def twice(text):
        return agent.run(agent.run(text))

    with pytest.raises(RunError, match="max_calls=1"):
        Flow("twice", [twice]).run("go", executor=executor, max_calls=1)
    assert len(agent.model.requests) == 1


def test_concurrency(executor, tmp_path):
    log = tmp_path / "log"

    def work():
        record(log, "in")
        time.sleep(0.05)
        record(log, "out")

    Flow("each(3) { work }", [work]).run(executor=executor, concurrency=1)
    assert log.read_text().split() == ["in", "out"] * 3


def test_cancellation_reaches_the_function_and_nothing_follows(executor, tmp_path):
    async def linger():
        (tmp_path / "started").touch()
        try:
            await asyncio.sleep(600)
        finally:
            (tmp_path / "ended").touch()

    async def main():
        flow = Flow("linger -> after", {"linger": linger, "after": lambda: (tmp_path / "after").touch()})
        running = asyncio.create_task(flow.arun(executor=executor))
        await asyncio.to_thread(wait_until, (tmp_path / "started").exists)
        running.cancel()
        await asyncio.wait([running])

    asyncio.run(main())
    wait_until((tmp_path / "ended").exists)
    assert not (tmp_path / "after").exists()


def test_step_timeout(executor):
    # Under Ray, the later test that needs both nodes shows that the sleeper gave its CPU back.
    with pytest.raises(RunError, match="step_timeout"):
        Flow("sleep", {"sleep": lambda: time.sleep(600)}).run(executor=executor, step_timeout=0.5)


def test_resume(executor, tmp_path):
    log, broken = tmp_path / "log", tmp_path / "broken"

    def first(number) -> Point:
        record(log, "first")
        return Point(number)

    def second(point, context: Context):
        record(log, context.key)
        if broken.exists():
            raise OSError
        return point.x

    flow = Flow("first -> second", [first, second])
    broken.touch()
    with pytest.raises(RunError):
        flow.run(4, executor=executor, store=True, run_id="r")
    broken.unlink()
    assert flow.resume("r", executor=executor).output == 4
    _, key, key_again = log.read_text().split()
    assert key == key_again


def test_both_nodes_work_and_resources_choose_one(cluster, tmp_path):
    def meet(name):
        (tmp_path / name).touch()
        wait_until(lambda: len(list(tmp_path.glob("guest*"))) == 2)
        return ray.get_runtime_context().get_node_id()

    nodes = Flow("each(task) { meet }", [meet]).run(["guest1", "guest2"], executor="ray").output
    [second] = cluster.worker_nodes
    assert set(nodes) == {cluster.head_node.node_id, second.node_id}
    placed = step(gpus=1, cpus=0.5)(lambda: ray.get_runtime_context().get_assigned_resources())
    assert Flow("placed", {"placed": placed}).run(executor="ray").output == {"CPU": 0.5, "GPU": 1}


@pytest.mark.parametrize("retries", [0, 1])
def test_a_killed_worker_is_repeated_only_as_asked(cluster, tmp_path, retries):
    log = tmp_path / "log"

    @step(retries=retries)
    def work(number):
        record(log, number)
        if number == 1 and log.read_text().split().count("1") == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return number * 2

    flow = Flow("each(task) { work }", [work])
    if not retries:
        with pytest.raises(RunError, match="for the item 1: Its Ray worker was lost"):
            flow.run([0, 1, 2], executor="ray", store=True, run_id="r")
        assert log.read_text().split().count("1") == 1
    assert flow.run([0, 1, 2], executor="ray", store=True, run_id="r").output == [0, 2, 4]
    assert sorted(log.read_text().split()) == ["0", "1", "1", "2"]


def test_a_function_that_names_an_agent_is_not_kept_in_the_driver_unasked(cluster):
    agent = Agent(name="a", model=ScriptedModel("hi"))
    with pytest.raises(RunError, match=r"step\(driver=True\)"):
        Flow("ask", {"ask": lambda text: agent.run(text)}).run("go", executor="ray")
    assert agent.model.requests == []


def test_a_workflow_file_keeps_a_function_in_the_driver(cluster, write):
    write("places.py", "import os\ndef where(): return os.getpid()")
    file = write("flow.yaml", "flow: where\nsteps: {where: {use: 'places:where', driver: true}}")
    assert Flow.load(file).run(executor="ray").output == os.getpid()


def test_an_agent_made_on_a_worker_ends_the_run(cluster):
    def ask():
        return Agent(name="inner", model=ScriptedModel("hi")).run("go")

    def flow(function):
        return Flow("try { a } else { pass }", [Agent(name="a", tools=[function], model=ScriptedModel(script))])

    script = [call_tool("ask"), "done"]
    with pytest.raises(RunError, match=r"tool\(driver=True\)") as refused:
        flow(ask).run("go", executor="ray")
    assert isinstance(refused.value.cause, LimitError)
    assert flow(tool(driver=True)(ask)).run("go", executor="ray").usage.calls == 3


def test_what_cannot_travel(cluster):
    def use(context: Context):
        return context.deps.locked()

    with pytest.raises(RunError, match=r"cannot be sent to Ray.*lock.*driver=True"):
        Flow("use", [use]).run(executor="ray", deps=threading.Lock())
    with pytest.raises(RunError, match="output cannot be sent back"):
        Flow("make", {"make": lambda: threading.Lock()}).run(executor="ray")
    assert Flow("use", [step(driver=True)(use)]).run(executor="ray", deps=threading.Lock()).output is False


def test_a_local_model_streams_from_an_actor_that_is_replaced_if_it_dies(cluster):
    def residents():
        children = psutil.Process().children(recursive=True)
        return [p for p in children if p.status() != "zombie" and "ray::Resident" in "".join(p.cmdline())]

    flow = Flow("a", [Agent(name="a", model=f"local/{SMALL_MODEL}", max_tokens=4, temperature=0)])
    stream = flow.stream("Say hello.", executor="ray")
    next(stream)
    wait_until(residents)
    residents()[0].kill()
    *events, last = stream
    assert [event.type for event in events[:2]] == ["retry", "token"]
    assert "".join(event.text for event in events if event.type == "token") == last.result.output
    [resident] = residents()
    assert flow.run("Say hello.", executor="ray").output == last.result.output
    assert residents() == [resident]


def test_a_killed_node_costs_only_its_calls(cluster, tmp_path):
    [second] = cluster.worker_nodes
    doomed = second.node_id

    @step(retries=1)
    def work(number):
        if ray.get_runtime_context().get_node_id() == doomed:
            (tmp_path / "caught").touch()
            time.sleep(600)
        wait_until((tmp_path / "caught").exists)
        return number

    async def main():
        running = asyncio.create_task(Flow("each(task) { work }", [work]).arun([0, 1, 2], executor="ray", timeout=90))
        await asyncio.to_thread(wait_until, (tmp_path / "caught").exists)
        cluster.remove_node(second)
        return await running

    assert asyncio.run(main()).output == [0, 1, 2]


OWN_CLUSTER = """
import psutil
from flowgraph import Flow, RunError, step
from beside import double

print(Flow("each(task) { double }", [double]).run([1, 2], executor="ray").output)
try:
    Flow("double", [step(cpus=9999)(double)]).run(1, executor="ray")
except RunError as error:
    print(error)
processes = [p for p in (psutil.Process(), *psutil.Process().children(recursive=True)) if p.status() != "zombie"]
sockets = [socket for process in processes for socket in process.net_connections()]
print(*{address.ip for socket in sockets for address in (socket.laddr, socket.raddr) if address})
print(any("dashboard.py" in " ".join(process.cmdline()) for process in processes))
print(*(process.pid for process in processes))
"""


def test_a_cluster_of_its_own_keeps_to_loopback_and_ends_with_the_program(tmp_path):
    (tmp_path / "beside.py").write_text("def double(number): return print('noise') or number * 2")
    (tmp_path / "main.py").write_text(OWN_CLUSTER)
    with tempfile.TemporaryDirectory() as folder:
        env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        env |= {"HOME": folder, "RAY_TMPDIR": folder}
        ran = subprocess.run([sys.executable, tmp_path / "main.py"], env=env, capture_output=True, text=True)
        assert ran.returncode == 0 and "Traceback" not in ran.stderr, ran.stderr
        output, refusal, addresses, dashboard, pids = ran.stdout.splitlines()
        wait_until(lambda: not any(is_alive(int(pid)) for pid in pids.split()))
    assert (output, dashboard) == ("[2, 4]", "False")
    assert "asks for cpus=9999" in refusal
    assert {address.removeprefix("::ffff:") for address in addresses.split()} <= {"127.0.0.1", "::1"}


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != "zombie"
    except psutil.NoSuchProcess:
        return False


def test_a_large_value_that_items_share_reaches_a_worker_as_its_own_copy(cluster):
    def drop(item, *, task):
        task["rows"][0].clear()
        return type(task["rows"]), task["rows"][:2]

    task = {"items": [1, 2, 3], "rows": [{"n": n} for n in range(1500)]}
    output = Flow("each(task.items) { drop }", [drop]).run(task, executor="ray").output
    assert output == [(list, [{}, {"n": 1}])] * 3
