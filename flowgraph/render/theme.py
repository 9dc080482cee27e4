"""The look of diagrams and of the viewer, from viz/."""

import json
from functools import cache
from importlib.resources import files
from typing import Any


@cache
def asset(name: str) -> str:
    return files("flowgraph.viz").joinpath(name).read_text(encoding="utf-8")


@cache
def theme() -> dict[str, Any]:
    loaded: dict[str, Any] = json.loads(asset("theme.json"))
    return loaded


def palette(name: str) -> dict[str, str]:
    """Colours by role. `auto` is drawn light, and an SVG's own style sheet turns it dark."""
    colours: dict[str, str] = theme()["dark" if name == "dark" else "light"]
    return colours


def recolouring(scope: str, colours: dict[str, str]) -> str:
    """CSS that repaints a light diagram. Each role has a colour of its own, so the colour tells the role."""
    return "".join(
        f'{scope} [{paint}="{light}"]{{{paint}:{colours[role]}}}'
        for role, light in palette("light").items()
        for paint in ("fill", "stroke")
    )
