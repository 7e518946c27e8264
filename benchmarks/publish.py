"""Puts a run's tables and its chart into docs/."""

import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"
LEAD, REST = DOCS / "reference/performance.md", DOCS / "reference/benchmarks.md"
CHARTED_LEAD = re.compile(r"\| `(rd.batches|view.sample|rd.tf_dataset|rwrl.dataset)")
CHARTED = ("loaders", "views")
UNCHARTED = re.compile("copy|`.prefetch`|iterator|The same|n_step")


def publish(section: str, rows: list[str]) -> None:
    """A row goes to the lead table if that has it, and otherwise to its section's.

    Targets stay in the benchmark's own output.
    """
    lead, others = LEAD.read_text(), ""
    for row in (x.rstrip().removesuffix("|").rpartition("|")[0] + "|\n" for x in rows):
        name, _, baseline = row[2:].split(" | ")[:3]
        same = rf"^\| {re.escape(name)} \| [^|]+ \| {re.escape(baseline.rpartition(': ')[0])}: .*\n"
        found = re.search(same, lead, re.MULTILINE)
        lead, others = (lead.replace(found[0], row), others) if found else (lead, others + row)
    LEAD.write_text(lead)
    table = f"| | Measured | Baseline | Ratio |\n{'|---' * 4}|\n{others}"
    marked = re.compile(rf"(<!-- {section} -->\n).*?(<!-- end -->)", re.DOTALL)
    REST.write_text(marked.sub(lambda found: f"{found[1]}{table}{found[2]}", REST.read_text()))
    if section in CHARTED:
        tables = (
            re.search(rf"<!-- {x} -->.*?<!-- end", REST.read_text(), re.DOTALL) for x in CHARTED
        )
        leading = [row for row in lead.splitlines(True) if CHARTED_LEAD.match(row)]
        chart("".join([*(found[0] + "\n" for found in tables if found), *leading]))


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
