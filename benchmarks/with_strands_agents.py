"""The workloads in Strands. An agent holds one conversation, so each item of a fan-out needs an agent of its own."""

import asyncio
from functools import cache
from itertools import pairwise

import workloads as w
from openai import AsyncOpenAI
from strands import Agent
from strands.models.openai import OpenAIModel


@cache
def model(stream):
    # Given `client_args` in place of a client, Strands makes a new client for every call, which is much slower.
    return OpenAIModel(client=AsyncOpenAI(base_url=w.base_url(), api_key=w.API_KEY), model_id=w.MODEL, stream=stream)


def agent(name, system_prompt, stream=False, own_model=None, **options):
    return Agent(own_model or model(stream), name=name, system_prompt=system_prompt, callback_handler=None, **options)


def text(result):
    return str(result).strip()


def calls():
    slots = asyncio.Semaphore(w.CONCURRENCY)

    async def call(item):
        async with slots:
            return text(await agent("echo", w.ECHO_PROMPT).invoke_async(item))

    async def run():
        return await asyncio.gather(*map(call, w.ITEMS))

    return run


def streams():
    async def read():
        events = agent("writer", w.STREAM_PROMPT, stream=True).stream_async(w.TASK)
        return [event["data"] async for event in events if event.get("data")]

    async def run():
        return [token for tokens in await asyncio.gather(*(read() for _ in range(w.STREAMS))) for token in tokens]

    return run


def graph_of(sequences):
    from strands.multiagent import GraphBuilder

    builder = GraphBuilder()
    for sequence in sequences:
        for name, node in sequence.items():
            builder.add_node(node, name)
        for source, target in pairwise(sequence):
            builder.add_edge(source, target)
    return builder.build()


def lanes(nested=False):
    sequences = [{name: agent(name, prompt) for name, prompt in lane.items()} for lane in w.LANES]
    if nested:
        sequences = [{f"lane{lane}": graph_of([sequence])} for lane, sequence in enumerate(sequences)]
    graph = graph_of(sequences)

    async def run():
        results = (await graph.invoke_async(w.TASK)).results
        return [text(results[[*sequence][-1]].get_agent_results()[-1]) for sequence in sequences]

    return run


def nested_lanes():
    return lanes(nested=True)


def swarm(own_model=None):
    from strands.multiagent import Swarm

    team = Swarm(
        [agent(name, prompt, own_model=own_model, description=description) for name, description, prompt in w.MEMBERS]
    )

    async def run():
        result = await team.invoke_async(w.TASK)
        return text(result.results[result.node_history[-1].node_id].result)

    return run


def swarm_by_default():
    client_args = {"base_url": w.base_url(), "api_key": w.API_KEY}
    return swarm(OpenAIModel(client_args=client_args, model_id=w.MODEL, stream=False))


def first_answer():
    return text(agent("assistant", w.FIRST_PROMPT)(w.TASK))


if __name__ == "__main__":
    w.main(globals())
