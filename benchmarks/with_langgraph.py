"""The workloads in LangGraph. An agent is a node that calls the chat model, which is lighter than a prebuilt agent."""

import operator
from functools import cache
from typing import Annotated, Any, TypedDict
from uuid import uuid4

import workloads as w
from langgraph.graph import START, StateGraph
from langgraph.types import Send


class Number(TypedDict):
    value: int


class Items(TypedDict):
    items: list[Any]
    results: Annotated[list[Any], operator.add]


class Notes(TypedDict):
    notes: Annotated[dict[int, str], operator.or_]  # each lane's latest


@cache
def model():
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model=w.MODEL, base_url=w.base_url(), api_key=w.API_KEY)


async def ask(system_prompt, text):
    return (await model().ainvoke([("system", system_prompt), ("user", text)])).content


def add_sequence(builder, nodes):
    return builder.add_sequence(list(nodes.items())).add_edge(START, next(iter(nodes)))


def chain_graph(length):
    async def add_one(state: Number):
        return {"value": state["value"] + 1}

    return add_sequence(StateGraph(Number), {f"step{index}": add_one for index in range(length)}).compile()


def map_graph(node):
    builder = StateGraph(Items).add_node("work", node)
    builder.add_conditional_edges(START, lambda state: [Send("work", item) for item in state["items"]], ["work"])
    return builder.compile()


def chain(length):
    graph = chain_graph(length)

    async def run():
        return (await graph.ainvoke({"value": 0}))["value"]

    return run


def fanout(count):
    async def double(number):
        return {"results": [2 * number]}

    graph = map_graph(double)

    async def run():
        return (await graph.ainvoke({"items": list(range(count))}))["results"]

    return run


def store(length):
    from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver

    graph = chain_graph(length)

    async def run():
        path = f"{uuid4()}.db"
        async with AsyncSqliteSaver.from_conn_string(path) as graph.checkpointer:
            # "sync" is the mode that commits a step before the next one starts.
            state = await graph.ainvoke({"value": 0}, {"configurable": {"thread_id": "chain"}}, durability="sync")
        return state["value"], path

    return run


effects = store  # it flushes every commit, whatever the step


def asking_graph(system_prompt):
    async def node(item):
        return {"results": [await ask(system_prompt, item)]}

    return map_graph(node)


def calls():
    graph = asking_graph(w.ECHO_PROMPT)

    async def run():
        return (await graph.ainvoke({"items": w.ITEMS}, {"max_concurrency": w.CONCURRENCY}))["results"]

    return run


def streams():
    graph = asking_graph(w.STREAM_PROMPT)

    async def run():
        chunks = graph.astream({"items": [w.TASK] * w.STREAMS}, stream_mode="messages")
        return [chunk.content async for chunk, _ in chunks if chunk.content]

    return run


def lanes(nested=False):
    def agent(lane, system_prompt):
        async def node(state: Notes):
            return {"notes": {lane: await ask(system_prompt, f"{w.TASK}\n{state['notes'].get(lane, '')}")}}

        return node

    builder = StateGraph(Notes)
    for lane, prompts in enumerate(w.LANES):
        nodes = {name: agent(lane, prompt) for name, prompt in prompts.items()}
        add_sequence(builder, {f"lane{lane}": add_sequence(StateGraph(Notes), nodes).compile()} if nested else nodes)
    graph = builder.compile()

    async def run():
        notes = (await graph.ainvoke({"notes": {}}))["notes"]
        return [notes[lane] for lane in range(len(w.LANES))]

    return run


def nested_lanes():
    return lanes(nested=True)


def first_answer():
    def node(item):
        return {"results": [model().invoke([("system", w.FIRST_PROMPT), ("user", item)]).content]}

    return map_graph(node).invoke({"items": [w.TASK]})["results"][0]


if __name__ == "__main__":
    w.main(globals())
