import networkx as nx
from hypothesis import given
from hypothesis import strategies as st

from flowgraph import Agent, Flow
from flowgraph.testing import ScriptedModel, run_in_virtual_time
from properties.effort import examples

WRAPPINGS = ["%", "each(1) { % }", "try { % } else { pass }", "loop(max=1) { each(1) { % } }", "in_%"]


@examples(100)
@given(st.lists(st.tuples(st.sets(st.integers(0, 6), max_size=2), st.sampled_from(WRAPPINGS)), min_size=2, max_size=8))
def test_the_ready_step_with_the_longest_remaining_path_gets_the_slot(nodes):
    dag, lines, steps = nx.DiGraph(), [], []
    for n, (parents, wrapping) in enumerate(nodes):
        agent = Agent(name=f"a{n}")
        steps += [agent, Flow(agent.name, [agent], name=f"in_a{n}")]
        lines += [f"n{n}: {wrapping.replace('%', agent.name)}", *(f"n{p} -> n{n}" for p in parents if p < n)]
        dag.add_node(agent.name)
        dag.add_edges_from((f"a{p}", agent.name) for p in parents if p < n)
    model = ScriptedModel(latency=1)
    run_in_virtual_time(Flow("\n".join(lines), steps).arun("go", model=model, concurrency=1))

    remaining = {name: nx.dag_longest_path_length(dag.subgraph({name, *nx.descendants(dag, name)})) for name in dag}
    for request in model.requests:
        assert remaining[request.agent] == max(remaining[name] for name in dag if not dag.in_degree(name))
        dag.remove_node(request.agent)
    assert not dag
