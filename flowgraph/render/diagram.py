"""What flows, plans and runs can all do: be drawn."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypedDict, Unpack, get_args

if TYPE_CHECKING:
    from flowgraph.render.picture import Picture

Theme = Literal["auto", "light", "dark"]
Direction = Literal["auto", "right", "down"]


class DrawOptions(TypedDict, total=False):
    theme: Theme
    direction: Direction
    fold: bool
    waits: bool


class Drawable:
    """docs/diagrams.md describes the options."""

    def _picture(self, fold: bool, direction: str, waits: bool) -> "Picture":
        raise NotImplementedError

    def _themed_picture(self, options: DrawOptions) -> tuple["Picture", str]:
        for name in options.keys() - DrawOptions.__optional_keys__:
            raise TypeError(f"'{name}' is not a drawing option. They are {', '.join(DrawOptions.__annotations__)}.")
        theme, direction = options.get("theme", "auto"), options.get("direction", "auto")
        for name, value, choices in (("theme", theme, get_args(Theme)), ("direction", direction, get_args(Direction))):
            if value not in choices:
                raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
        return self._picture(options.get("fold", True), direction, options.get("waits", False)), theme

    def to_dot(self, **options: Unpack[DrawOptions]) -> str:
        from flowgraph.render.dot import to_dot

        return to_dot(*self._themed_picture(options))

    def to_mermaid(self, **options: Unpack[DrawOptions]) -> str:
        from flowgraph.render.mermaid import to_mermaid

        return to_mermaid(*self._themed_picture(options))

    def to_svg(self, **options: Unpack[DrawOptions]) -> str:
        from flowgraph.render.images import to_svg

        return to_svg(*self._themed_picture(options))

    def draw(self, path: str | os.PathLike[str], **options: Unpack[DrawOptions]) -> Path:
        """Write a diagram. The name's ending picks the format: .svg, .png, .pdf, .dot, .gv or .mmd."""
        from flowgraph.render.images import to_image

        path = Path(path).expanduser()
        file_type = path.suffix.lower().removeprefix(".")
        texts = {"svg": self.to_svg, "dot": self.to_dot, "gv": self.to_dot, "mmd": self.to_mermaid}
        if file_type in texts:
            path.write_bytes(texts[file_type](**options).encode())
        elif file_type in ("png", "pdf"):
            path.write_bytes(to_image(*self._themed_picture(options), file_type))
        else:
            raise ValueError(f"Cannot tell the format of '{path}'. End it in .svg, .png, .pdf, .dot, .gv or .mmd.")
        return path
