"""Loss curves as SVG: a panel for each model, with ours drawn thin over the peer's."""

import math

from chart import _STYLE, _bar, _text

_PANEL, _GAP, _TOP, _HEIGHT = 180, 32, 58, 150
_STYLES = {"FLA": ("both", "#e16f24", 3.5), "ours": ("forward", "#0969da", 1.2)}


def loss_chart(losses: dict[str, dict[str, list[float]]]) -> str:
    highest = math.ceil(max(max(curve) for sides in losses.values() for curve in sides.values()))
    width, bottom = _GAP + len(losses) * (_PANEL + _GAP), _TOP + _HEIGHT
    parts = [f'<rect width="{width}" height="{bottom + 28}" rx="6" class="paper"/>']
    parts.append(_text(12, 18, "Training loss, in nats for each byte", style="title"))
    for x, (side, (style, _, _)) in zip((width - 160, width - 90), _STYLES.items(), strict=True):
        parts += [_bar(x, 14, 14, style), _text(x + 20, 18, side)]
    for panel, (name, sides) in enumerate(losses.items()):
        left, steps = _GAP + panel * (_PANEL + _GAP), len(sides["ours"])
        parts += [_text(left, _TOP - 14, name), _text(left + _PANEL, bottom + 14, f"step {steps}", "end")]
        for loss in range(highest + 1):
            y = bottom - _HEIGHT * loss / highest
            parts += [
                f'<path d="M{left} {y:.1f}h{_PANEL}" class="grid"/>',
                _text(left - 6, y, str(loss), "end"),
            ]
        for side, (_, colour, thickness) in _STYLES.items():
            points = " ".join(
                f"{left + _PANEL * step / steps:.1f},{bottom - _HEIGHT * loss / highest:.1f}"
                for step, loss in enumerate(sides[side], 1)
            )
            line = f'fill="none" stroke="{colour}" stroke-width="{thickness}" stroke-linejoin="round"'
            parts.append(f'<polyline points="{points}" {line}/>')
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 28}" role="img">'
    return "\n".join([head, f"<style>{_STYLE}</style>", *parts, "</svg>", ""])
