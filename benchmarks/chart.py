"""Draws speed-ups as an SVG bar chart."""

from __future__ import annotations

import math
from collections.abc import Mapping
from html import escape

_LABELS, _BARS, _VALUES, _ROW, _TOP = 110, 230, 50, 24, 56
_PANEL = _LABELS + _BARS + _VALUES


def bar_chart(title: str, panels: Mapping[str, Mapping[str, float]]) -> str:
    """Panels lie side by side. Bars start from 1x, on a logarithmic scale that all share."""
    ratios = [ratio for bars in panels.values() for ratio in bars.values()]
    low, high = math.floor(math.log2(min(1, *ratios))), math.ceil(math.log2(max(2, *ratios)))
    bottom = _TOP + _ROW * max(map(len, panels.values()))
    width, height = _PANEL * len(panels), bottom + 28
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" role="img"'
        ' font-family="sans-serif" font-size="13" fill="#222">',
        f"<title>{escape(title)}</title>",
        '<rect width="100%" height="100%" fill="#fff"/>',
        _text(width / 2, 20, title, 'text-anchor="middle" font-size="15" font-weight="bold"'),
    ]
    for index, (heading, bars) in enumerate(panels.items()):
        left = index * _PANEL + _LABELS

        def place(ratio: float, left: int = left) -> float:
            return round(left + _BARS * (math.log2(ratio) - low) / (high - low), 1)

        parts.append(_text(left, _TOP - 10, heading, 'font-weight="bold"'))
        for tick in (2.0**power for power in range(low, high + 1)):
            colour = "#222" if tick == 1 else "#ddd"
            parts.append(f'<path d="M{place(tick)} {_TOP}V{bottom}" stroke="{colour}"/>')
            parts.append(_text(place(tick), bottom + 16, f"{tick:g}x", 'text-anchor="middle"'))
        for row, (name, ratio) in enumerate(bars.items()):
            (start, end), top = sorted((place(1), place(ratio))), _TOP + row * _ROW
            colour = "#2a6fb0" if ratio >= 1 else "#c8642b"
            parts.append(f'<path d="M{start} {top + 4}H{end}v16H{start}z" fill="{colour}"/>')
            parts.append(_text(left - 8, top + 16, name, 'text-anchor="end"'))
            parts.append(_text(end + 5, top + 16, f"{ratio:.2f}x"))
    return "\n".join([*parts, "</svg>\n"])


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {style}>{escape(words)}</text>'
