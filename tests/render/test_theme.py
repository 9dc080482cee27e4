import json
import subprocess
import sys
from importlib.resources import files
from pathlib import Path

import pytest

from flowgraph import Flow
from helpers import agents

ROOT = Path(__file__).parents[2]
THEME = json.loads(files("flowgraph.viz").joinpath("theme.json").read_text())


def contrast(*colours):
    """The WCAG 2 contrast ratio."""

    def luminance(colour):
        channels = [byte / 255 for byte in bytes.fromhex(colour[1:])]
        red, green, blue = (c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels)
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue

    darker, lighter = sorted(map(luminance, colours))
    return (lighter + 0.05) / (darker + 0.05)


@pytest.mark.parametrize("name", ["light", "dark"])
def test_text_and_lines_stand_out_on_every_fill(name):
    colours = THEME[name]
    texts = ["text", "muted", "completed", "failed", "running", "halted", "decision", "critical"]
    least = dict.fromkeys(texts, 4.5) | dict.fromkeys(["arrow", "agent", "function", "approval"], 3)
    fills = [role for role in colours if role == "page" or role.endswith("_fill")]
    assert [(r, fill) for r in least for fill in fills if contrast(colours[r], colours[fill]) < least[r]] == []


def test_each_role_has_a_light_colour_of_its_own_and_a_dark_one():
    assert len(set(THEME["light"].values())) == len(THEME["light"])
    assert THEME["light"].keys() == THEME["dark"].keys()


@pytest.mark.parametrize(
    ("theme", "system", "seen"),
    [("auto", "light", "light"), ("auto", "dark", "dark"), ("light", "dark", "light"), ("dark", "light", "dark")],
)
def test_an_svg_follows_the_readers_scheme_unless_told_otherwise(open_page, tmp_path, theme, system, seen):
    page = open_page(Flow("a", agents("a")).draw(tmp_path / "a.svg", theme=theme), color_scheme=system)
    for selector, role in ((".graph > polygon", "page"), (".node text", "text"), (".node path", "agent_fill")):
        painted = page.locator(selector).first.evaluate("shape => getComputedStyle(shape).fill")
        assert painted == f"rgb{tuple(bytes.fromhex(THEME[seen][role][1:]))}"


def test_the_script_redraws_the_whole_gallery(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts" / "draw_gallery.py", tmp_path / "new"], check=True)
    drawn, kept = (
        {path.name for path in folder.glob("*.svg")} for folder in (tmp_path / "new", ROOT / "viz" / "gallery")
    )
    assert "readme.svg" in drawn
    assert drawn == kept
