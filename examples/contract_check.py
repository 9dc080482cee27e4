"""A lead plans how to check a contract, using only the specialists that it is given.

FLOWGRAPH_MODEL=gpt-5.4-mini python examples/contract_check.py
"""

from flowgraph import Agent, PhasedFanOutWorkflow

CONTRACT = """\
Check this made-up hosting contract for the customer, clause by clause.
1. The term is 36 months, and renews for 36 more unless cancelled 180 days before its end.
2. The provider may change its fees with 7 days' notice.
3. Customer data may be processed in any country, and is deleted on the day the contract ends.
4. The provider's liability is limited to one month's fees. The customer's is unlimited."""

workflow = PhasedFanOutWorkflow(
    agents=[
        Agent(name="clerk", description="Splits a contract into its clauses.", system_prompt="Quote clauses exactly."),
        Agent(name="counsel", description="Judges legal risk.", system_prompt="Name the risk, and propose a wording."),
        Agent(name="privacy", description="Judges data protection.", system_prompt="Name each data protection gap."),
    ],
    allow_inline_agents=False,
    size_guideline="medium",
    max_agents=20,
)


def main(**options):
    answer = workflow.run(CONTRACT, **options)
    for phase in workflow.last_plan.phases:
        print(f"{phase.title}: {', '.join(step.id for step in phase.steps)}")
    print(f"{workflow.last_run['agent_count']} workers, {workflow.usage['total_tokens']} tokens\n\n{answer}")


if __name__ == "__main__":
    main()
