"""Puts a run's tables and its chart into docs/."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"
CHARTED = ("loaders", "views")
UNCHARTED = re.compile("copy|`.prefetch`|iterator|The same|n_step")


def publish(section: str, rows: list[str]) -> None:
    """Targets stay in the benchmark's own output."""
    page = DOCS / "reference/performance.md"
    figures = (row.rstrip().removesuffix("|").rpartition("|")[0] + "|\n" for row in rows)
    table = f"| | Measured | Baseline | Ratio |\n{'|---' * 4}|\n{''.join(figures)}"
    marked = re.compile(rf"(<!-- {section} -->\n).*?(<!-- end -->)", re.DOTALL)
    page.write_text(marked.sub(lambda found: f"{found[1]}{table}{found[2]}", page.read_text()))
    if section in CHARTED:
        tables = (
            re.search(rf"<!-- {x} -->.*?<!-- end", page.read_text(), re.DOTALL) for x in CHARTED
        )
        chart("".join(found[0] for found in tables if found))


def chart(table: str) -> None:
    rates: dict[str, float] = {}
    for ours, value, theirs, baseline in re.findall(
        r"\| (.+) \| ([\d,]+)/s \| (.+): ([\d,]+)/s",
        "\n".join(row for row in table.splitlines() if not UNCHARTED.search(row)),
    ):
        rates[ours], rates[theirs] = (float(x.replace(",", "")) for x in (value, baseline))
    names = sorted(rates, key=rates.__getitem__)
    figure = Figure(figsize=(9, 4.8), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:blue" if name.startswith("`") else "silver" for name in names]
    bars = axes.barh(
        [name.replace("`", "") for name in names], [rates[n] for n in names], color=colours
    )
    axes.bar_label(bars, [f"{rates[name]:,.0f}" for name in names], padding=3)
    axes.set(xscale="log", xlim=(1e3, 6e7), xlabel="transitions a second (logarithmic)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(DOCS / "images/performance.png", dpi=110)
