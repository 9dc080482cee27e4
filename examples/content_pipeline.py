"""A release note, drafted once and then adapted for two channels at the same time.

FLOWGRAPH_MODEL=gpt-5.4-mini python examples/content_pipeline.py
"""

from flowgraph import Agent, AgentRearrange

CHANGES = """\
Version 2.3 of the Tidewatch app:
- tide tables work offline for up to 30 days
- alerts can be set for a water level, not only for high and low tide
- fixed: times were an hour off on the day the clocks changed"""

pipeline = AgentRearrange(
    agents=[
        Agent(name="Drafter", system_prompt="Turn the change list into one plain paragraph for customers."),
        Agent(name="Newsletter", system_prompt="Rewrite the draft as a short email, with a subject line."),
        Agent(name="App Store", system_prompt="Rewrite the draft as three bullet points."),
        Agent(name="Editor", system_prompt="Give the email and the bullets, with any claim not in the task removed."),
    ],
    flow="Drafter -> Newsletter, App Store -> Editor",
    output_type="final",
)


def main(**options):
    pipeline.explain()
    print(pipeline.run(CHANGES, **options))


if __name__ == "__main__":
    main()
