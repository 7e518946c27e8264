"""Episodes as HTML tables, for notebooks and the report. Users' text stays text."""

import html
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rwrl_data.core.statistics import statistics
from rwrl_data.store.fixed import EpisodeStore
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import counted

_MOST_ROWS, _EPISODES_AT_EACH_END = 40, 5


def episodes_html(store: EpisodeStore, metadata: Mapping[str, Any]) -> str:
    """Sizes, returns, the spec, the first and last episodes and the metadata, at a bounded size."""
    with np.errstate(invalid="ignore"):
        returns, count = store.returns(1), len(store.catalog)
    sizes = (
        f"{counted(count, 'episode')}, {counted(store.num_transitions, 'transition')}, "
        f"{store.nbytes / 1e6:,.2f} MB"
    )
    leaves = [(leaf.name, leaf.describe()) for leaf in store.layout.leaves]
    parts = [f"<p><b>Episodes</b>: {sizes}</p>"]
    if count:
        parts.append(spread_table({"return": returns, "length": store.catalog.lengths}))
    parts.append(_folded("Spec", table(("leaf", "one step"), leaves, most=_MOST_ROWS), shown=True))
    if count:
        parts.append(_folded("Episodes", _episode_table(store, returns)))
    if metadata:
        items = list(metadata.items())
        parts.append(_folded("Metadata", table(("key", "value"), items, most=_MOST_ROWS)))
    # These classes keep MathJax 2 and 3 from typesetting what stands between dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def text(value: object, most: int = 200) -> str:
    """Any value as inert HTML: cut to `most` characters, with unprintable ones spelt out."""
    whole = str(value)
    shown = "".join(c if c.isprintable() else repr(c)[1:-1] for c in whole[:most])
    return html.escape(shown) + ("…" if len(whole) > most else "")


def number(value: float, digits: int = 4) -> str:
    """A figure to read, with all digits before the point unless it is huge."""
    if 10 ** (digits - 1) <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value + 0.0:,.{digits}g}"


def table(header: Sequence[str], rows: Sequence[Iterable[Any]], *, most: int) -> str:
    """The first `most` rows, and the number of the others. Every cell is escaped."""

    def line(tag: str, cells: Iterable[Any]) -> str:
        inner = "".join(f'<{tag} style="text-align:left">{text(x)}</{tag}>' for x in cells)
        return f"<tr>{inner}</tr>"

    body = "".join(line("td", row) for row in rows[:most])
    if len(rows) > most:
        body += line("td", [f"and {len(rows) - most:,} more"])
    return f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"


def spread_table(columns: Mapping[str, Array]) -> str:
    """A row of statistics for each array, of its finite values."""
    rows = []
    for name, values in columns.items():
        finite = values[np.isfinite(values)]
        figures = [number(float(x)) for x in statistics(finite).values()] or ["–"] * 4
        missing = len(values) - len(finite)
        rows.append([f"{name} (without {missing:,} not finite)" if missing else name, *figures])
    return table(("", "min", "median", "mean", "max"), rows, most=len(rows))


def _episode_table(store: EpisodeStore, returns: Array) -> str:
    def row(index: int) -> tuple[object, ...]:
        entry = store.catalog.entry(index)
        return index, entry.length, number(returns[index]), entry.ending.value, entry.info or ""

    count, end = len(store.catalog), _EPISODES_AT_EACH_END
    if count > 2 * end:
        rows = [*map(row, range(end)), ("…",) * 5, *map(row, range(count - end, count))]
    else:
        rows = list(map(row, range(count)))
    return table(("episode", "steps", "return", "ending", "info"), rows, most=len(rows))


def _folded(title: str, content: str, *, shown: bool = False) -> str:
    return f"<details{' open' if shown else ''}><summary>{title}</summary>{content}</details>"
