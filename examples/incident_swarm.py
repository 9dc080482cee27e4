"""Specialists hand an incident to one another until one of them can name its cause.

FLOWGRAPH_MODEL=gpt-5.4-mini python examples/incident_swarm.py
"""

from typing import Literal

from flowgraph import Agent, Swarm

ALERT = "Since 14:05, one checkout request in five fails with a 503."
Service = Literal["checkout", "database"]


def read_logs(service: Service) -> list[str]:
    """The latest warnings and errors of a service."""
    return {
        "checkout": ["14:02 deployed build 418 (pool_size 50 -> 5)", "14:05 timed out waiting for a connection"],
        "database": [],
    }[service]


def read_metrics(service: Service) -> dict[str, float]:
    """A service's load now."""
    return {"checkout": {"cpu": 0.2, "requests_waiting": 140}, "database": {"cpu": 0.1, "connections": 5}}[service]


swarm = Swarm(
    [
        Agent(
            name="triage",
            description="Decides who looks next, and gives the conclusion.",
            system_prompt="Hand the incident to a specialist. Once the cause is known, state it and the fix.",
        ),
        Agent(name="logs", description="Reads logs.", system_prompt="Read the logs, then hand off.", tools=[read_logs]),
        Agent(
            name="metrics", description="Reads load.", system_prompt="Check load, then hand off.", tools=[read_metrics]
        ),
    ],
    max_handoffs=6,
)


def main(**options):
    result = swarm(ALERT, **options)
    for handoff in result.handoffs:
        print(f"{handoff.source} -> {handoff.target}: {handoff.message}")
    print(f"\n{result.stop_reason or result.status}: {result}")


if __name__ == "__main__":
    main()
