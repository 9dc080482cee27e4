"""For agents and patterns, which return a bare answer and so cannot say that the run is paused or was refused."""

from flowgraph.runs.result import RunError, RunResult


def require_answer(result: RunResult) -> None:
    result.raise_for_status()
    if result.status == "paused":
        waiting = ", ".join(f"{request.tool or request.step} ({request.id})" for request in result.pending)
        answers = {request.id: True for request in result.pending[:1]}
        raise RunError(f"The run waits for approval of {waiting}.{result.hint(answers=answers)}", result)
    if result.status == "stopped":
        raise RunError(f"The run was stopped: {result.stop_reason}.", result)
