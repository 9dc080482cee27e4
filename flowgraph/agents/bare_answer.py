"""For agents and patterns, which return a bare answer and so cannot say that the run is paused or was refused."""

from flowgraph.runs.result import RunError, RunResult


def require_answer(result: RunResult, resume: str = "resume") -> None:
    """`resume` is how the message spells the method that carries the run on."""
    result.raise_for_status()
    if result.status == "paused":
        waiting = ", ".join(f"{request.tool or request.step} ({request.id})" for request in result.pending)
        advice = result.frame.run.how_to_resume.replace("resume(", f"{resume}(", 1)
        raise RunError(f"The run waits for approval of {waiting}.{advice}, with answers={{id: True}}.", result)
    if result.status == "stopped":
        raise RunError(f"The run was stopped: {result.stop_reason}.", result)
