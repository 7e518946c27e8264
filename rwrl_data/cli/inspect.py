"""Show a dataset's format, episodes, spec, returns and warnings."""

import argparse
import json
from collections.abc import Iterator

from rwrl_data.cli import options
from rwrl_data.core.statistics import statistics
from rwrl_data.datasets.dataset import reader_of
from rwrl_data.support import nests
from rwrl_data.support.arrays import Array
from rwrl_data.support.errors import printable
from rwrl_data.support.nests import Nest
from rwrl_data.workflows.summary import summarize


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_dataset(parser)
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    summary = summarize(reader_of(options.dataset(arguments)))
    if arguments.json:
        options.print_json(summary.as_json())
        return
    endings = ", ".join(f"{n:,} {ending}" for ending, n in summary.ending_counts.items() if n)
    lines = {
        "format": summary.format,
        "shards": f"{summary.shards:,} ({summary.bytes / 1e6:,.2f} MB)",
        "episodes": f"{len(summary.lengths):,}" + (f" ({endings})" if endings else ""),
        "cut": summary.boundaries,
        "transitions": f"{summary.transitions:,}",
        "lengths": _spread(summary.lengths),
        "returns": _spread(summary.returns),
    }
    if summary.metadata:
        text = json.dumps(summary.as_json()["metadata"])
        lines["metadata"] = text if len(text) <= 300 else f"{text[:300]}… (whole with --json)"
    for name, value in [*lines.items(), *(("warning", text) for text in summary.warnings)]:
        print(f"{name:<13}{printable(value)}")
    spec = nests.unflatten((leaf.path, leaf.describe()) for leaf in summary.layout.leaves)
    print("spec", *_tree(spec, "  "), sep="\n")


def _spread(values: Array) -> str:
    return ", ".join(f"{name} {value:,.7g}" for name, value in statistics(values).items()) or "none"


def _tree(nest: Nest, indent: str) -> Iterator[str]:
    for key, child in nest.items():
        label = indent + (key if key.isprintable() else repr(key))
        if isinstance(child, dict):
            yield label
            yield from _tree(child, indent + "  ")
        else:
            yield f"{label:<28} {child}"
