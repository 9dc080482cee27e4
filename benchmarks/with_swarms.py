"""The workloads in swarms. An agent holds one conversation, so each item of a fan-out needs an agent of its own."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import workloads as w
from swarms import Agent, GraphWorkflow


def agent(name, system_prompt):
    return Agent(
        agent_name=name,
        system_prompt=system_prompt,
        model_name=w.MODEL,
        llm_base_url=w.base_url(),
        llm_api_key=w.API_KEY,
        output_type="final",
        print_on=False,
    )


def calls():
    def run():
        # swarms' own helper for this works in batches, each of which waits for its slowest call.
        with ThreadPoolExecutor(w.CONCURRENCY) as pool:
            return list(pool.map(lambda item: agent("echo", w.ECHO_PROMPT).run(item), w.ITEMS))

    return run


def streams():
    def run():
        with ThreadPoolExecutor(w.STREAMS) as pool:
            read = pool.map(lambda task: list(agent("writer", w.STREAM_PROMPT).run_stream(task)), [w.TASK] * w.STREAMS)
            return [token for tokens in read for token in tokens]

    return run


def graph_of(name, sequences):
    # By default it runs fewer nodes at once than there are cores.
    graph = GraphWorkflow(name=name, max_parallel_nodes=w.CONCURRENCY)
    for sequence in sequences:
        for node in sequence:
            graph.add_node(node)
        for source, target in pairwise(sequence):
            graph.add_edge(source, target)
    graph.compile()
    return graph


def lane_agents():
    return [[agent(*member) for member in lane.items()] for lane in w.LANES]


def lanes():
    graph = graph_of("lanes", lane_agents())

    def run():
        outputs = graph.run(w.TASK)
        return [outputs[[*lane][-1]] for lane in w.LANES]

    return run


def nested_lanes():
    graph = graph_of("lanes", [[graph_of(f"lane{lane}", [agents])] for lane, agents in enumerate(lane_agents())])

    def run():
        outputs = graph.run(w.TASK)  # a subgraph gives one text, with "[name]: output" for each of its nodes
        return [outputs[f"lane{index}"].rpartition("]: ")[2] for index in range(len(w.LANES))]

    return run


def plan(seed):
    from swarms.structs.phased_fan_out_workflow import PhasedFanOutWorkflow

    lead, workers = w.plan_prompts(seed)
    workflow = PhasedFanOutWorkflow(
        lead_agent=agent("lead", lead), agents=[agent(*worker) for worker in workers.items()]
    )
    return lambda: workflow.run(w.TASK)


def first_answer():
    return agent("assistant", w.FIRST_PROMPT).run(w.TASK)


if __name__ == "__main__":
    w.main(globals())
