"""HTML building blocks. Every string that is not `Markup` is escaped."""

import io
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from markupsafe import Markup, escape
from matplotlib.axes import Axes

from nntrain.formatting import escape_control_characters, format_number, truncate_text
from nntrain.report.plots.style import HALF_WIDTH_SIZE, create_axes

MAX_TOOLTIP_WIDTH = 300
VOID_ELEMENTS = ("img", "meta", "link")

type GridLayout = Literal["single", "two-columns", "three-columns"]


@dataclass(frozen=True)
class Section:
    """A page section with a navigation link. `subtitle` identifies the rows that `content` is based on."""

    title: str
    subtitle: str
    content: Any

    @property
    def anchor(self) -> str:
        return self.title.lower().replace(" ", "-")

    def __html__(self) -> Markup:
        subtitle = render_tag("p", self.subtitle) if self.subtitle else None
        header = render_tag("header", render_tag("h2", self.title), subtitle)
        return render_tag("section", header, self.content, id=self.anchor)


def render_tag(name: str, /, *children: Any, **attributes: str | None) -> Markup:
    """Render the element `name`. `children` may be nested iterables; a child or an attribute that is None is omitted.

    In the name of an attribute, a trailing underscore is dropped (`class_`) and any other becomes a hyphen.
    """
    attribute_text = "".join(
        f' {key.removesuffix("_").replace("_", "-")}="{_escape_text(value)}"'
        for key, value in attributes.items()
        if value
    )
    if name in VOID_ELEMENTS:
        return Markup(f"<{name}{attribute_text}>")
    return Markup(f"<{name}{attribute_text}>{_render_children(children)}</{name}>")


def _render_children(children: Any) -> str:
    if children is None:
        return ""
    if isinstance(children, Markup | Section):
        return children.__html__()
    if isinstance(children, str):
        return _escape_text(children)
    return "".join(map(_render_children, children))


def _escape_text(text: str) -> Markup:
    return escape(escape_control_characters(text))


def render_user_text(text: str, max_width: int = 36) -> Markup:
    """Render `text` from the data with bidirectional isolation. Beyond `max_width`, it is truncated, with a tooltip."""
    truncated = truncate_text(text, max_width)
    tooltip = None if truncated == text else truncate_text(text, MAX_TOOLTIP_WIDTH)
    return render_tag("bdi", truncated, title=tooltip)


def render_grid(figures: Iterable[Markup | None], layout: GridLayout = "two-columns") -> Markup:
    """Render `figures` side by side on a wide screen, and stacked on a narrow one."""
    return render_tag("div", figures, class_=layout)


def render_figure(title: Any, caption: Any, content: Markup) -> Markup:
    heading = render_tag("h3", title) if title else None
    return render_tag("figure", heading, content, render_tag("figcaption", caption) if caption else None)


def render_chart(
    title: Any, caption: Any, plot: Callable[[Axes], None], size: tuple[float, float] = HALF_WIDTH_SIZE
) -> Markup:
    """Call `plot` on new axes of `size` inches, and render the result as a figure with an inline SVG."""
    buffer = io.StringIO()
    with create_axes(size=size) as (figure, axes):
        plot(axes)
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = buffer.getvalue()
    svg = svg[svg.index("<svg") :]
    svg = re.sub(r'<g id="[^"]*"', "<g", svg)  # Matplotlib reuses the same group ids in every chart
    svg = re.sub(r">\s*\n\s*<", "><", svg)
    return render_figure(title, caption, render_tag("div", Markup(svg), class_="chart"))


def render_table(
    header: Sequence[Any], rows: Iterable[Sequence[Any]], text_column_count: int = 1, css_class: str = ""
) -> Markup:
    """Render a table whose first `text_column_count` columns are left-aligned. Numeric cells are formatted."""

    def render_row(cells: Sequence[Any], cell_tag: str) -> Markup:
        contents = (cell if isinstance(cell, str | list) else format_number(cell) for cell in cells)
        elements = (
            render_tag(cell_tag, content, class_="text" if index < text_column_count else None)
            for index, content in enumerate(contents)
        )
        return render_tag("tr", elements)

    return render_scrollable_table(render_row(header, "th"), (render_row(cells, "td") for cells in rows), css_class)


def render_scrollable_table(header_row: Markup, rows: Iterable[Markup], css_class: str) -> Markup:
    """Wrap `header_row` and `rows` in a table that scrolls horizontally if it is wider than the page."""
    table = render_tag("table", render_tag("thead", header_row), render_tag("tbody", rows), class_=css_class)
    return render_tag("div", table, class_="scroll")


def render_bar(fraction: float, css_class: str = "") -> Markup:
    """Render a horizontal bar that fills `fraction` of the available width."""
    percent = 100 * min(max(fraction, 0), 1)
    return render_tag("span", render_tag("i", style=f"width:{percent:.1f}%"), class_=f"bar {css_class}".strip())


def render_notice(text: str) -> Markup:
    return render_tag("p", text, class_="notice")


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, in the plural unless `count` is 1."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
