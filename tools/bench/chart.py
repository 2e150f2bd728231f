"""Figures as Markdown, and as an SVG bar chart whose background follows the reader's colour scheme."""

import math
import textwrap
from collections.abc import Iterable
from html import escape

_WIDTH, _LEFT, _RIGHT, _TOP, _PITCH, _BAR = 640, 156, 48, 58, 24, 9
_STYLE = """
text { font: 12px system-ui, sans-serif; fill: #1f2328; dominant-baseline: central }
.value { font-size: 10px } .title { font-weight: 600 }
.paper { fill: #fff } .forward { fill: #0969da } .both { fill: #e16f24 }
.grid { stroke: #e1e6eb } .par { stroke: #1f2328 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 } .paper { fill: #0d1117 } .forward { fill: #4493f8 } .both { fill: #ffa657 }
  .grid { stroke: #2a313c } .par { stroke: #e6edf3 }
}
"""


def markdown_table(columns: list[str], rows: Iterable[list[str]]) -> str:
    lines = ["|" + "".join(f" {cell} |" if cell else " |" for cell in cells) for cells in (columns, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(columns), *lines[1:]])


def paragraph(text: str) -> str:
    return textwrap.fill(text, 115, break_on_hyphens=False)


def times(ratio: float) -> str:
    return f"{ratio:.{0 if ratio >= 20 else 1 if ratio >= 1.2 else 2}f}\N{MULTIPLICATION SIGN}"


def _text(x: float, y: float, words: str, anchor: str = "start", style: str = "label") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" class="{style}">{escape(words)}</text>'


def _bar(x: float, y: float, width: float, style: str) -> str:
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{_BAR}" class="{style}"/>'


def chart(raced: dict[str, dict[str, float]], kinds: tuple[str, str], title: str) -> str:
    """Two kinds of speed-up. Bars start at parity on a logarithmic axis, so a loss points left."""
    styles = dict(zip(kinds, ("forward", "both"), strict=True))
    powers = [math.log2(ratio) for ratios in raced.values() for ratio in ratios.values()]
    low, high, bottom = min([0, *powers]), max([1, *powers]), _TOP + _PITCH * len(raced)

    def x_of(ratio: float) -> float:
        return _LEFT + (math.log2(ratio) - low) / (high - low) * (_WIDTH - _LEFT - _RIGHT)

    parts = [f'<rect width="{_WIDTH}" height="{bottom + 28}" rx="6" class="paper"/>']
    parts.append(_text(12, 18, title, style="title"))
    for x, kind in zip((_LEFT, _LEFT + 110), kinds, strict=True):
        parts += [_bar(x, 40 - _BAR / 2, 14, styles[kind]), _text(x + 20, 40, kind)]
    for power in range(math.ceil(low), math.floor(high) + 1):
        at, style = x_of(2.0**power), "grid" if power else "par"
        parts.append(f'<path d="M{at:.1f} {_TOP}V{bottom}" class="{style}"/>')
        parts.append(_text(at, bottom + 12, f"{2.0**power:g}\N{MULTIPLICATION SIGN}", "middle"))
    for place, (name, ratios) in enumerate(raced.items()):
        middle = _TOP + _PITCH * (place + 0.5)
        parts.append(_text(_LEFT - 8, middle, name, "end"))
        for lane, (kind, ratio) in enumerate(ratios.items()):
            y = middle + (_BAR + 1) * (lane - len(ratios) / 2)
            start, end = sorted((x_of(1), x_of(ratio)))
            parts += [
                _bar(start, y, end - start, styles[kind]),
                _text(end + 4, y + _BAR / 2, times(ratio), style="value"),
            ]
    size = f'width="{_WIDTH}" height="{bottom + 28}" viewBox="0 0 {_WIDTH} {bottom + 28}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img"><title>{escape(title)}</title>'
    return "\n".join([head, f"<style>{_STYLE}</style>", *parts, "</svg>\n"])
