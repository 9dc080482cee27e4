"""One agent a source file, then one a finding. A finding is checked as soon as its file is done.

FLOWGRAPH_MODEL=gpt-5.4-mini python examples/bug_hunt.py FOLDER
"""

import sys
from pathlib import Path

from pydantic import BaseModel, Field

from flowgraph import Agent, Flow


class Finding(BaseModel):
    line: int
    claim: str


class Findings(BaseModel):
    bugs: list[Finding] = Field(max_length=5)


class Verdict(BaseModel):
    reason: str
    real: bool


def sources(folder: str) -> list[dict[str, str]]:
    return [{"path": str(path), "code": numbered(path)} for path in sorted(Path(folder).rglob("*.py"))]


def numbered(path: Path) -> str:
    return "\n".join(f"{number} {line}" for number, line in enumerate(path.read_text("utf-8").splitlines(), 1))


def report(*, sources: list[dict[str, str]], find: list[Findings | None], verify: list[Verdict | None]) -> str:
    # A step inside `each` is a list with an entry for each item, which is `None` if that item failed.
    files = [(file["path"], found) for file, found in zip(sources, find, strict=True)]
    claims = [(path, bug) for path, found in files if found for bug in found.bugs]
    confirmed = [
        f"{path}:{bug.line}: {bug.claim}"
        for (path, bug), verdict in zip(claims, verify, strict=True)
        if verdict and verdict.real
    ]
    return "\n".join([*confirmed, f"{len(confirmed)} of {len(claims)} findings confirmed, in {len(files)} files"])


find = Agent(
    name="find",
    system_prompt="List the bugs in this file: wrong results, crashes and leaks. Leave style alone.",
    prompt="{item.path}\n\n{item.code}",
    output=Findings,
)
# With no prompt, it sees the file that its finding came from, and no other file or finding.
verify = Agent(name="verify", system_prompt="Try to refute the finding. Is it a real bug?", output=Verdict)

hunt = Flow(
    """
    sources -> each(sources, on_error=skip) { find }
            -> each(find.bugs, on_error=skip, as=finding) { verify }
            -> report
    """,
    [sources, find, verify, report],
)


def main(folder=str(Path(__file__).parent), **options):
    result = hunt.run(folder, max_calls=500, **options)
    print(result)
    for failure in result.failures:
        print(failure, file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:], progress=True)
