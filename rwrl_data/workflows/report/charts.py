"""Small charts as inline SVG: a thousand take no time, and their labels are ordinary text."""

import base64
from collections.abc import Iterable, Sequence

import numpy as np

from rwrl_data.core.display import number, text
from rwrl_data.files.frames.pictures import encode_png
from rwrl_data.support.arrays import Array
from rwrl_data.workflows.cameras import as_rgb
from rwrl_data.workflows.report.distributions import Histograms

COLOURS = ("#0072b2", "#009e73", "#d55e00", "#cc79a7", "#e69f00", "#56b4e9", "#000000", "#999999")
STYLE = """
figure { margin: 0; padding: 8px 10px; border: 1px solid #dde; border-radius: 6px; min-width: 0 }
figcaption { font-weight: 600; font-size: 13px; margin-bottom: 4px }
figure svg { display: block; width: 100%; height: 72px; overflow: visible; background: #f7f8fa }
figure path { vector-effect: non-scaling-stroke; stroke-linecap: round; stroke-linejoin: round }
figure small { display: flex; justify-content: space-between; color: #556; font-size: 12px }
figure small.warning { color: #b00020 }
figure img { width: 100%; image-rendering: pixelated }
.plot { display: grid; grid-template-columns: auto 1fr; column-gap: 4px }
.plot .y { flex-direction: column; text-align: right; white-space: nowrap }
"""
_SIDE = 1000


def histogram(title: str, histograms: Histograms, column: int = 0) -> str:
    counts, low, high = histograms.counts(column), histograms.low[column], histograms.high[column]
    if not counts.any():
        body = _note("no finite values")
    elif low == high:
        body = _note(f"always {number(low, 7)}")
    else:
        # A bin with one value in a million still shows.
        heights = np.where(counts, np.maximum(counts / counts.max() * _SIDE, 15), 0)
        width = _SIDE / len(counts)
        bars = "".join(
            f"M{i * width:.0f} {_SIDE}v-{height:.0f}h{0.92 * width:.0f}V{_SIDE}z"
            for i, height in enumerate(heights)
            if height
        )
        mean, deviation = histograms.mean_and_deviation(column)
        body = _svg(f'<path d="{bars}" fill="{COLOURS[0]}"/>') + _ends(low, high)
        body += _note(f"mean {number(mean)}, sd {number(deviation)}")
    odd = {"NaN": histograms.nans[column], "infinite": histograms.infinities[column]}
    if warning := ", ".join(f"{count:,} {kind}" for kind, count in odd.items() if count):
        body += f'<small class="warning">{warning}</small>'
    return _figure(title, body)


def overlaid(title: str, columns: Sequence[tuple[Histograms, int] | None]) -> str:
    """Several datasets' histograms on one axis, each as high as the chart. None is absent."""
    shown = [
        (colour, counts, np.linspace(each[0].low[each[1]], each[0].high[each[1]], len(counts) + 1))
        for colour, each in zip(COLOURS, columns, strict=False)
        if each and (counts := each[0].counts(each[1])).any()
    ]
    if not shown:
        return _figure(title, _note("no finite values"))
    among = np.concatenate([edges for *_, edges in shown])
    if among.min() == among.max():
        return _figure(title, _note(f"always {number(among[0], 7)}"))
    paths = []
    for colour, counts, edges in shown:
        left, *rights = _scaled(edges, among)
        tops = _SIDE - counts / counts.max() * _SIDE
        outline = "".join(f"V{y:.0f}H{x:.0f}" for x, y in zip(rights, tops, strict=True))
        paint = f'fill="{colour}" fill-opacity="0.15" stroke="{colour}" stroke-width="1.5"'
        paths.append(f'<path d="M{left:.0f} {_SIDE}{outline}V{_SIDE}" {paint}/>')
    return _figure(title, _svg("".join(paths)) + _ends(among.min(), among.max()))


def grid(figures: Iterable[str], kind: str = "") -> str:
    return f'<div class="grid {kind}">{"".join(figures)}</div>'


def curves(title: str, series: Sequence[tuple[Array, Array]], across: str) -> str:
    """A line for each pair of x and y, with gaps where y is not finite."""
    xs, ys = (np.concatenate(axis).astype(np.float64) for axis in zip(*series, strict=True))
    ys = ys[np.isfinite(ys)]
    if not len(ys):
        return _figure(title, _note("no finite values"))
    paths = []
    for (x, y), colour in zip(series, COLOURS, strict=False):
        points, pen_down = [], False
        for left, up in zip(_scaled(x, xs), _scaled(y, ys), strict=True):
            if finite := bool(np.isfinite(up)):
                point = f"{left:.0f} {_SIDE - up:.0f}"
                # "h0" makes a dot of a point that has no neighbour.
                points.append(f"L{point}" if pen_down else f"M{point}h0")
            pen_down = finite
        width = 1.2 if len(x) > 1 else 5
        paths.append(
            f'<path d="{"".join(points)}" fill="none" stroke="{colour}" stroke-width="{width}"/>'
        )
    plot = _ends(ys.max(), ys.min(), "y") + _svg("".join(paths))
    axis = _ends(xs.min(), xs.max(), middle=across)
    return _figure(title, f'<div class="plot">{plot}<span></span>{axis}</div>')


def picture(title: str, pixels: Array, low: float, high: float) -> str:
    """A frame with `low` as black and `high` as white. Of four channels, it shows three."""
    content = encode_png(as_rgb(pixels, low, high))
    source = "data:image/png;base64," + base64.b64encode(content).decode()
    return _figure(title, f'<img alt="{text(title)}" src="{source}">')


def quotation(title: str, words: object) -> str:
    return _figure(title, _note(text(words)))


def _scaled(values: Array, among: Array) -> Array:
    """0 for the least of `among`, and the chart's side for the greatest. Halves can't overflow."""
    low, high = among.min() / 2, among.max() / 2
    halves = values.astype(np.float64) / 2
    scaled: Array = (halves - low) / (high - low) if low < high else halves - low + 0.5
    return scaled * _SIDE


def _ends(first: float, last: float, kind: str = "x", middle: str = "") -> str:
    digits = next((n for n in range(3, 18) if number(first, n) != number(last, n)), 3)
    labels = number(first, digits), middle, number(last, digits)
    return f'<small class="{kind}">{"".join(f"<span>{x}</span>" for x in labels)}</small>'


def _svg(content: str) -> str:
    return f'<svg viewBox="0 0 {_SIDE} {_SIDE}" preserveAspectRatio="none">{content}</svg>'


def _note(words: str) -> str:
    return f"<small>{words}</small>"


def _figure(title: str, body: str) -> str:
    return f"<figure><figcaption>{text(title)}</figcaption>{body}</figure>"
