"""How flows, results and runs under way look in a notebook."""

import base64
import html
from typing import Any

from flowgraph.compiler.graph import Body
from flowgraph.render import DrawError
from flowgraph.render.compose import compose
from flowgraph.render.diagram import Drawable
from flowgraph.render.images import to_svg
from flowgraph.render.outline import outline_of
from flowgraph.render.tally import Snapshot
from flowgraph.render.text import MARKS, duration, one_line, printable, shown, totals
from flowgraph.runs.result import RunResult

_MOST_CHARACTERS = 20_000
_MOST_LISTED = 10
# Text takes the notebook's own colour, so that it suits a light theme and a dark one.
_CARD = "border:1px solid #8884;border-radius:8px;padding:10px 14px;line-height:1.5"


def diagram_bundle(drawable: Drawable) -> dict[str, str]:
    try:
        return {"image/svg+xml": drawable.to_svg()}
    except DrawError as error:
        return {"text/plain": f"{printable(repr(drawable))}\n{error}"}


def _text(text: str, style: str = "") -> str:
    # MathJax passes over <pre>, so that "$5 to $9" stays text.
    wrapped = "white-space:pre-wrap;word-break:normal;overflow-wrap:anywhere"
    plain = "font:inherit;background:none;border:0;padding:0;margin:4px 0"
    return f'<pre dir="auto" style="{wrapped};{plain};{style}">{html.escape(printable(text))}</pre>'


def _image(svg: str) -> str:
    encoded = base64.b64encode(svg.encode()).decode()
    return f'<img alt="Diagram of the run" style="max-width:100%" src="data:image/svg+xml;base64,{encoded}">'


def result_html(result: RunResult, drawable: Drawable) -> str:
    facts = [f"{MARKS[result.status]} {result.status}", duration(result.seconds), *totals(result.usage)]
    facts += [result.stop_reason] if result.stop_reason else []
    parts = [_text(" · ".join(facts), "font-weight:600")]
    if result.output is not None:
        answer = shown(result.output, indent=2)
        if (more := len(answer) - _MOST_CHARACTERS) > 0:
            answer = f"{answer[:_MOST_CHARACTERS]}\n… and {more:,} more characters in result.output"
        parts.append(_text(answer, "max-height:24em;overflow:auto"))
    notes = [f"✗ {failure}" for failure in result.failures]
    notes += [f"‖ {request.tool or request.step} awaits approval ({request.id})" for request in result.pending]
    notes += [f"The output of '{name}' was cut at its max_tokens." for name in dict.fromkeys(result.truncated)]
    notes += [result.error] if result.error and not result.failure else []
    parts += [_text(one_line(note, 300), "opacity:.8") for note in notes[:_MOST_LISTED]]
    parts += [_text(f"and {len(notes) - _MOST_LISTED:,} more")] * (len(notes) > _MOST_LISTED)
    try:
        diagram = _image(drawable.to_svg())
    except DrawError as error:
        diagram = _text(str(error))
    return f'<div style="{_CARD}">{"".join(parts)}<details><summary>What ran</summary>{diagram}</details></div>'


class LiveDiagram:
    """One output, replaced as the run goes on."""

    def __init__(self, body: Body) -> None:
        from IPython.display import display

        self._body = body
        self._drawn: tuple[Any, str] = (None, "")
        self._output = display({"text/plain": "starting"}, raw=True, display_id=True)  # type: ignore[no-untyped-call]

    def show(self, snapshot: Snapshot, last: bool) -> None:
        if last or self._drawn[0] != snapshot.rows:
            try:
                parts = outline_of(self._body, counts=snapshot.rows, ended=last)
                self._drawn = snapshot.rows, _image(to_svg(compose(parts), "auto"))
            except DrawError:
                self._drawn = snapshot.rows, ""
        summary = str(snapshot)
        self._output.update({"text/html": self._drawn[1] + _text(summary), "text/plain": summary}, raw=True)
