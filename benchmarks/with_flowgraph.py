"""The workloads in flowgraph."""

from uuid import uuid4

import workloads as w

import flowgraph


def agent(name, system_prompt, **options):
    return flowgraph.Agent(
        name=name, system_prompt=system_prompt, model=w.MODEL, base_url=w.base_url(), api_key=w.API_KEY, **options
    )


def timed(flow, task, **options):
    async def run():
        return (await flow.arun(task, **options)).output

    return run


async def add_one(number: int) -> int:
    return number + 1


async def double(number: int) -> int:
    return 2 * number


def compile_nodes(length, function=add_one):
    steps = {f"step{index}": function for index in range(length)}
    source = " -> ".join(steps)
    return lambda: flowgraph.Flow(source, steps)


def chain(length):
    return timed(compile_nodes(length)(), 0)


def fanout(count):
    return timed(flowgraph.Flow("each(task) { double }", [double]), list(range(count)))


def run_items(count):
    return timed(flowgraph.Flow("each(task, max=100000) { double }", [double]), list(range(count)))


def store(length):
    return effects(length, flowgraph.step(pure=True)(add_one))


def effects(length, function=add_one):
    flow = compile_nodes(length, function)()

    async def run():
        path = f"{uuid4()}.db"
        return (await flow.arun(0, store=path, run_id="chain")).output, path

    return run


def calls():
    flow = flowgraph.Flow("each(task) { echo }", [agent("echo", w.ECHO_PROMPT)])
    return timed(flow, w.ITEMS, concurrency=w.CONCURRENCY)


def streams():
    flow = flowgraph.Flow(f"each({w.STREAMS}) {{ writer }}", [agent("writer", w.STREAM_PROMPT)])

    async def run():
        return [event.text async for event in flow.astream(w.TASK, concurrency=w.STREAMS) if event.type == "token"]

    return run


def lanes():
    source = ", ".join(f"({' -> '.join(lane)})" for lane in w.LANES)
    return timed(flowgraph.Flow(source, [agent(*member) for lane in w.LANES for member in lane.items()]), w.TASK)


def swarm():
    members = [agent(name, prompt, description=description) for name, description, prompt in w.MEMBERS]
    return timed(flowgraph.Swarm(members), w.TASK)


def plan(seed):
    lead, workers = w.plan_prompts(seed)
    workflow = flowgraph.PhasedFanOutWorkflow(
        lead_agent=agent("lead", lead), agents=[agent(*worker) for worker in workers.items()]
    )
    return lambda: workflow.run(w.TASK)


def first_answer():
    return agent("assistant", w.FIRST_PROMPT).run(w.TASK)


if __name__ == "__main__":
    w.main(globals())
