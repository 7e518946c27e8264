"""The part of a report that sets several datasets side by side."""

from collections.abc import Iterator, Mapping

import numpy as np

from rwrl_data.core.display import number, text
from rwrl_data.support.arrays import Array
from rwrl_data.workflows.report import charts
from rwrl_data.workflows.report.distributions import Histograms
from rwrl_data.workflows.report.survey import Survey, in_reading_order

_HEADINGS = "dataset", "episodes", "transitions", "mean return", "sd", "lowest", "highest"


def comparison(surveys: Mapping[str, Survey]) -> Iterator[str]:
    heading = "".join(f'<th align="left">{name}</th>' for name in _HEADINGS)
    rows = "".join(map(_row, surveys, surveys.values(), charts.COLOURS))
    yield f'<div class="scrolls"><table><tr>{heading}</tr>{rows}</table></div>'
    yield "<h2>Returns and lengths</h2><p>Each histogram is scaled to the chart's height.</p>"
    returns = _in_common_bins([found.returns for found in surveys.values()])
    lengths = _in_common_bins([found.lengths for found in surveys.values()])
    figures = charts.overlaid("return", returns), charts.overlaid("length", lengths)
    yield charts.grid(figures, "large")
    yield "<h2>Distributions</h2><p>Over every step of every episode.</p>"
    dimensions = [found.dimensions() for found in surveys.values()]
    leaves = {
        title: leaf
        for found in surveys.values()
        for leaf in found.histograms
        for title in found.dimensions([leaf])
    }
    order = {leaf: n for n, leaf in enumerate(in_reading_order(dict.fromkeys(leaves.values())))}
    titles = sorted(leaves, key=lambda title: order[leaves[title]])
    yield charts.grid(charts.overlaid(x, [own.get(x) for own in dimensions]) for x in titles)


def _in_common_bins(vectors: list[Array]) -> list[tuple[Histograms, int]]:
    every = np.concatenate(vectors)
    return [(Histograms.of(values, among=every), 0) for values in vectors]


def _row(title: str, found: Survey, colour: str) -> str:
    returns = found.returns[np.isfinite(found.returns)]
    figures = [""] * 4
    if len(returns):
        figures = list(map(number, (returns.mean(), returns.std(), returns.min(), returns.max())))
    cells = f"{len(found.returns):,}", f"{found.transitions:,}", *figures
    name = f'<td><b style="color:{colour}">━</b> {text(title, 1000)}</td>'
    return f"<tr>{name}{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"
