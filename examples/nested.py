"""A swarm is a step in a flow, one of its members has a flow as a tool, and that flow holds a plan.

All of it runs under the outer run's limits, and counts in its usage.

    FLOWGRAPH_MODEL=gpt-5.4-mini python examples/nested.py
"""

from flowgraph import Agent, Flow

QUESTION = "Should our bakery of six people open on Sundays?"

study = Flow(
    "plan(lead, analyst, max_agents=8, allow_inline_agents=false)",
    [
        Agent(name="lead", system_prompt="Split the question into angles, and weigh what comes back."),
        Agent(name="analyst", description="Looks into one angle.", system_prompt="Give the facts, briefly."),
    ],
    name="study",
    description="Looks into a question from several angles.",
)

advice = Flow(
    "clarify -> swarm(adviser, sceptic, max_handoffs=4, on_limit=continue) -> memo",
    [
        Agent(name="clarify", system_prompt="Restate the question, and say what a good answer must cover."),
        Agent(
            name="adviser",
            description="Studies the question and proposes an answer.",
            system_prompt="Have the question studied, then hand your proposal to the sceptic.",
            tools=[study],
        ),
        Agent(name="sceptic", description="Tests a proposal.", system_prompt="Find its weak point, then conclude."),
        Agent(name="memo", system_prompt="Write the decision as a memo of five lines."),
    ],
)


def main(**options):
    result = advice.run(QUESTION, max_calls=40, **options)
    print(f"{result}\n\n{result.usage.calls} calls in {len(result.graph)} steps")


if __name__ == "__main__":
    main(progress=True)
