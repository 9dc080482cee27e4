"""The workloads in pydantic-graph, which has neither agents nor a SQLite store."""

from itertools import pairwise

import workloads as w
from pydantic_graph import GraphBuilder, StepContext, reduce_list_append


async def add_one(ctx: StepContext[None, None, int]) -> int:
    return ctx.inputs + 1


async def double(ctx: StepContext[None, None, int]) -> int:
    return 2 * ctx.inputs


def chain(length):
    builder = GraphBuilder(input_type=int, output_type=int)
    steps = [builder.step(add_one, node_id=f"step{index}") for index in range(length)]
    for source, target in pairwise([builder.start_node, *steps, builder.end_node]):
        builder.add_edge(source, target)
    graph = builder.build()

    async def run():
        return await graph.run(inputs=0)

    return run


def fanout(count):
    builder = GraphBuilder(input_type=list[int], output_type=list[int])
    step = builder.step(double)
    collect = builder.join(reduce_list_append, initial_factory=list[int])
    builder.add(
        builder.edge_from(builder.start_node).map().to(step),
        builder.edge_from(step).to(collect),
        builder.edge_from(collect).to(builder.end_node),
    )
    graph = builder.build()

    async def run():
        return sorted(await graph.run(inputs=list(range(count))))  # a join collects in the order of finishing

    return run


if __name__ == "__main__":
    w.main(globals())
